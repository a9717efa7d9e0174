"""A JMESPath expression, a line break, and a body. An expression is refused at load, or its search
never raises. Though it parses only some members, it finds what the library does in the whole body.
"""

import json

import jmespath

from retry_proxy.http.content import Content
from retry_proxy.retry.expression import Expression

SEEDS = [
    b'errors[?code==\'busy\'].a | [0]\n{"errors": [{"code": "busy", "a": 0}]}',
    b'a.b || c > `1`\n{"\\u0063": 2}',
    b'!ok\n{"other": 1}',
    b'*.a[::-1]\n{"b": {"a": [1, 2]}}',
    b'max_by(a, &b) && {c: to_number(d)}\n{"a": [{"b": 1}], "d": "1e999"}',
    b'contains("a/b", \'x\')\n{"a\\/b": "x"}',
    b"a == `null`\n[]",
    b'[keys(@), @.a, *]\n{"a": 1, "b": [NaN, 12345678901234567890123], "a": "\\ud800"}',
    b'[a, b] | {c: @}\n{"a": -0.0, "b": 1E2}',
    b"length(a, b)\n{}",
]
WORDS = [
    *(
        b"||",
        b"&&",
        b"[?",
        b"[*]",
        b"[]",
        b"`1`",
        b"`null`",
        b"'a'",
        b"==",
        b"!=",
        b"<",
        b"@",
        b"&",
    ),
    *(b"not_null(", b"sort_by(", b"merge(", b"to_string(", b"ceil(", b"avg(", b"map(", b"type("),
    *(b'"a":', b"\\u0061", b"1e999", b"NaN"),
]


def check(data):
    text, _, body = data.partition(b"\n")
    try:
        expression = Expression(text.decode(errors="replace"))
    except ValueError as error:
        message = str(error)
    else:
        found = expression.search(Content(body))
        is_true = not (found is None or found is False or found in ("", [], {}))
        assert expression.holds(Content(body)) == is_true
        _agrees_with_the_library(expression, body, found)
        return
    assert message.isprintable()


def _agrees_with_the_library(expression, body, found):
    try:
        expected = json.dumps(jmespath.search(expression.text, json.loads(body.decode())))
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return
    assert json.dumps(found) == expected or (found is None and len(expected) > 10_000), found
