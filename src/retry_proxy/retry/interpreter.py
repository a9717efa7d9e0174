"""The JMESPath library, with its mistakes found at load and a limit on the work of a search."""

from typing import Any

import jmespath
from jmespath.functions import Functions
from jmespath.visitor import TreeInterpreter

from retry_proxy.http.lazy_json import JsonObject

Node = Any  # a dict with `type`, `children` and perhaps `value`

LONGEST = 4096  # characters
DEEPEST = 200  # levels of the tree, each of which is two frames of the stack
MOST_STEPS = 20_000  # a filter over a long list would otherwise hold up the loop

_TEXT_TESTS = ("contains", "starts_with", "ends_with")


class Interpreter(TreeInterpreter):
    """Evaluates one expression, and counts its steps."""

    def __init__(self, text: str) -> None:
        """Raises ValueError. The message never quotes the text, which may come from a variable."""
        super().__init__()
        self._tree = _parse(text)
        self._steps = 0
        self._visitors = {kind: getattr(self, f"visit_{kind}") for kind in _kinds(self._tree)}

    def search(self, value: Any) -> Any:
        """None if it takes too long, or meets a type that a function or `<` cannot take."""
        self._steps = 0
        try:
            return self.visit(self._tree, value)
        except (ValueError, TypeError, ArithmeticError, RecursionError):
            return None

    def visit(self, node: Node, value: Any) -> Any:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise OverflowError
        return self._visitors[node["type"]](node, value)

    def visit_current(self, node: Node, value: Any) -> Any:
        """The library takes a field of any mapping, but for all else it needs a real dict."""
        return dict(value) if type(value) is JsonObject else value

    visit_identity = visit_current


def _parse(text: str) -> Node:
    if len(text) > LONGEST:
        raise ValueError(f"this is longer than {LONGEST} characters; split it over several rules")
    try:
        return jmespath.compile(text).parsed
    except (ValueError, RecursionError) as error:
        at = getattr(error, "lex_position", None)
        place = "" if at is None else f" (at character {min(at + 1, len(text))})"
        raise ValueError(
            f"this is not a JMESPath expression{place}; "
            "write text in single quotes and numbers in backticks, as in a=='x' || b==`429`"
        ) from None


def _kinds(node: Node, depth: int = 1) -> set[str]:
    """The types of the nodes in a tree, each of which is validated."""
    if depth > DEEPEST:
        raise ValueError("this expression is nested too deeply; split it over several rules")
    _validate(node)
    below = [_kinds(each, depth + 1) for each in node["children"] if isinstance(each, dict)]
    return {node["type"]}.union(*below)


def _validate(node: Node) -> None:
    """The library finds these mistakes only when it meets them in a search, or never."""
    if node["type"] == "comparator" or (
        node["type"] == "function_expression" and node["value"] in _TEXT_TESTS
    ):
        types = [each["type"] for each in node["children"]]
        if types[1:] == ["field"] and types[0] not in ("literal", "multi_select_list"):
            raise ValueError(
                "a bare or double-quoted word is a field's name; write 'text' in single quotes, "
                "`true` or `null` in backticks, or @.name if you do mean a field"
            )
    if node["type"] == "slice" and node["children"][2] == 0:
        raise ValueError("a slice's step cannot be 0; leave it out")
    if node["type"] != "function_expression":
        return
    name, given = node["value"], len(node["children"])
    if (function := Functions.FUNCTION_TABLE.get(name)) is None:
        known = ", ".join(sorted(Functions.FUNCTION_TABLE))
        raise ValueError(f"this calls a function that JMESPath lacks; it has {known}")
    signature: Any = function["signature"]
    takes = len(signature)
    if given < takes or (given > takes and not signature[-1].get("variadic")):
        raise ValueError(f"{name}() takes {takes} argument{'s' * (takes != 1)}, not {given}")
