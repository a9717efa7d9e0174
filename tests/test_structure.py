"""Rules about the source that import-linter cannot state."""

import ast
import re

from tests.support.process import ROOT

SOURCE = ROOT / "src" / "retry_proxy"


def attributes():
    """Each `owner.name` in the source, with its file."""
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                yield str(path.relative_to(SOURCE)), ast.unparse(node.value), node


def test_the_core_names_no_feature():
    feature = re.compile(
        r"(?i)dedupe|fallback|fall.back|last.good|fleet|inject|tracing|operator.s override"
    )
    core = [
        path for name in ("proxy", "retry", "protection") for path in (SOURCE / name).glob("*.py")
    ]
    assert len(core) > 20
    assert [path.name for path in core if feature.search(path.read_text())] == []


def test_no_private_name_of_aiohttp_is_used():
    files = [path for path in SOURCE.rglob("*.py") if "from aiohttp" in path.read_text()]
    users = {str(path.relative_to(SOURCE)) for path in files}
    private = {
        file
        for file, owner, node in attributes()
        if file in users
        and node.attr.startswith("_")
        and owner not in ("self", "super()")
        and node.attr[1] != "_"
    }
    assert private == set()
