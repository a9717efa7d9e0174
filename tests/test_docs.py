"""The manual and the shipped files say what the code does."""

import re
from urllib.parse import unquote

import pytest

from retry_proxy.cli import COMMANDS, main
from retry_proxy.config.settings import Settings, flag_of
from tests.config import reference
from tests.config.json_schema import json_schema
from tests.support.compiled import table
from tests.support.process import ROOT, cli, until
from tests.support.upstream import reply

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r'\]\(([^)\s]+)|^\[[^\]]+\]: (\S+)|(?:src|href)="([^"]+)"', re.MULTILINE)


def relative(path):
    return str(path.relative_to(ROOT))


def prose(page):
    return FENCE.sub("", page.read_text())


def dummy_variables(text):
    """Stand-ins for what a shipped file asks its user to set."""
    names = re.findall(r"(?<!\$)\$\{(\w+)\}", text)
    return {
        name: f"https://{n}.invalid" if "URL" in name else "dummy" for n, name in enumerate(names)
    }


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(block[3], id=f"{relative(page)}-{number}")
        for page in PAGES
        for number, block in enumerate(FENCE.finditer(page.read_text()), start=1)
        if block[2] == "yaml"
    ],
)
def test_every_yaml_block_is_a_whole_file(text):
    assert table(text, dummy_variables(text)).routes


@pytest.mark.parametrize("page", PAGES, ids=relative)
def test_every_relative_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in map("".join, LINK.findall(re.sub("`[^`\n]*`", "", prose(page)))):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target)
        ):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("path", sorted((ROOT / "config").rglob("*.y*ml")), ids=relative)
def test_every_shipped_file_passes_a_strict_check(path, monkeypatch, capsys):
    for name, value in dummy_variables(path.read_text()).items():
        monkeypatch.setenv(name, value)
    assert main(["check", "--strict", str(path)]) == 0, capsys.readouterr().err


def test_no_example_gives_a_variable_an_empty_default():
    """It would send an empty credential where the variable is unset."""
    files = [*PAGES, *ROOT.glob("config/**/*.yaml"), *ROOT.glob("deploy/**/*.yaml")]
    assert [relative(path) for path in files if ":-}" in path.read_text()] == []


def test_the_generated_schema_and_tables_are_current():
    stale = [
        relative(path) for path, text in reference.current().items() if path.read_text() != text
    ]
    assert stale == [], "run: python -m tests.config.reference"


@pytest.mark.parametrize(("section", "page"), reference.PAGES.items())
def test_a_key_that_the_reference_leaves_to_a_page_is_there_with_its_default(section, page):
    text = (ROOT / "docs" / page).read_text()
    for name, key in json_schema()["definitions"][section]["properties"].items():
        assert re.search(rf"\b{name}[`:]", text), name
        if (default := key.get("default")) and default not in ("off", "false"):
            assert str(default) in text, name


def test_the_manual_has_every_top_level_key_and_command():
    keys, commands = (
        (ROOT / "docs" / f"{page}.md").read_text() for page in ("configuration", "commands")
    )
    assert [name for name in json_schema()["properties"] if f"`{name}`" not in keys] == []
    assert [name for name in COMMANDS if f"`{name}`" not in commands] == []


def test_the_help_of_run_has_every_process_setting_with_its_default():
    """The manual leaves them to it."""
    options = re.findall(r"^  (--[\w-]+)(.*(?:\n   .*)*)", cli("run", "--help").stdout, re.M)
    for name, field in Settings.model_fields.items():
        assert (field.default or "") in dict(options)[flag_of(name)]


def test_the_readmes_policy_retries_and_moves_the_readmes_metrics(upstream, proxy):
    readme = (ROOT / "README.md").read_text()
    app = upstream(reply(503), reply(200), reply(503))
    running = proxy(FENCE.search(readme)[3].replace("http://127.0.0.1:8000", app.url))
    responses = [running.request(), running.request(), running.request("POST", body=b"once")]
    assert [(each.status, each.header("x-retry-attempts")) for each in responses] == [
        (200, "2"),
        (503, "3"),
        (503, "1"),
    ]
    names = re.findall(r"^\| `retry_proxy_(\w+)`", readme, re.MULTILINE)
    counts = {"attempts_total": 6, "successes_total": 1, "final_failures_total": 2}
    until(lambda: {name: running.metric(name) for name in names} == counts)
