"""What a rule sees of a body, and what it makes of that."""

import gzip
import json
import tracemalloc
import zlib
from random import Random

import brotli
import jmespath
import pytest

from retry_proxy.http.content import Content, response_reader
from retry_proxy.http.messages import Response
from retry_proxy.retry.expression import Expression
from tests.support.codings import PACK
from tests.support.compiled import table

NOW = 1_800_000_000
SSE = {"Content-Type": "Text/Event-Stream; charset=utf-8"}
NDJSON = {"Content-Type": "application/x-ndjson"}


def classifier(policy):
    route = {"name": "a", "upstream": "http://a", "policy": policy}
    return table({"routes": [route]}).routes[0].classifier


def response(body=b"", headers=None, status=200):
    fields = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
    return Response(status, fields, body)


def seen(body, headers, limit=1000, step=None):
    """The content, and how many bytes had arrived by then."""
    reader = response_reader(response(headers=headers), limit)
    for end in [*range(0, len(body), step or len(body) or 1), len(body)]:
        reader.show(body[:end], is_whole=end == len(body))
        if reader.done:
            return reader.content and reader.content.data, end
    raise AssertionError("the reader wants more than the whole body")


def verdict(rule, body, headers=None, status=200):
    rule = rule | {"when": {"statuses": "2xx"} | rule.get("when", {})}
    judge = classifier({"retry": {"rules": [rule]}}).classify_outcome
    return judge(response(body, headers, status), lambda: NOW)


@pytest.mark.parametrize("step", [1, None])
@pytest.mark.parametrize("coding", PACK)
def test_a_compressed_body_is_read_up_to_the_limit_and_only_if_it_is_sound(coding, step):
    pack, headers = PACK[coding], {"Content-Encoding": coding.split()[0].upper()}
    assert seen(pack(b"a" * 1000), headers, step=step)[0] == b"a" * 1000
    for unread in (pack(b"a" * 1001), pack(b"abc")[:-1], pack(b"a") + pack(b"b"), b"plain text"):
        assert seen(unread, headers, step=step)[0] is None


@pytest.mark.parametrize("coding", ["gzip, gzip", "compress"])
def test_other_codings_are_not_read(coding):
    assert seen(gzip.compress(b"a"), {"Content-Encoding": coding}) == (None, 0)


@pytest.mark.parametrize("coding", PACK)
def test_a_bomb_is_not_unpacked(coding):
    bomb = PACK[coding](bytes(20_000_000))
    tracemalloc.start()
    try:
        content, _ = seen(bomb, {"Content-Encoding": coding.split()[0]}, limit=65_536)
        assert (content, tracemalloc.get_traced_memory()[1] < 1_000_000) == (None, True)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("start", "headers", "event"),
    [
        (b"data: a\n\n", SSE, b"a"),
        (b"data:a\r\ndata:  b\r\n\r", SSE, b"a\n b"),
        (b"data: a\r\r", SSE, b"a"),
        (b"\xef\xbb\xbfdata: a\n\n", SSE, b"a"),
        (b": ping\n\nretry: 5\n\ndata:\n\nevent: error\ndatum: b\ndata: a\nid: 1\n\n", SSE, b"a"),
        (b'\n \r\n{"a": 1}\r\n', NDJSON, b'{"a": 1}'),
    ],
)
def test_a_stream_is_judged_at_the_very_byte_that_ends_its_first_event(start, headers, event):
    stream = start + b"data: later\n\n" * 200
    assert seen(stream, headers, step=1) == (event, len(start))
    assert seen(stream, headers)[0] == event


def test_the_end_of_a_stream_ends_an_event_and_a_late_one_is_not_seen():
    assert seen(b"data: a", SSE)[0] == seen(b"a", NDJSON)[0] == b"a"
    assert seen(b": ping\n\n", SSE)[0] is None
    assert seen(b": ping\n\n" * 200 + b"data: a\n\n", SSE, step=100) == (None, 1100)


def test_a_compressed_stream_is_judged_when_its_first_event_is_flushed():
    zipper, brotler = zlib.compressobj(wbits=31), brotli.Compressor()
    starts = {
        "gzip": zipper.compress(b"data: a\n\n") + zipper.flush(zlib.Z_SYNC_FLUSH),
        "br": brotler.process(b"data: a\n\n") + brotler.flush(),
    }
    for coding, start in starts.items():
        reader = response_reader(response(headers=SSE | {"Content-Encoding": coding}), 1000)
        reader.show(start, is_whole=False)
        assert reader.content.data == b"a"


@pytest.mark.parametrize(
    ("expression", "yes", "no"),
    [
        ("a", ["0", "true", '"x"', "[0]", "NaN", '"\\ud83d"'], ["null", "false", '""', "[]", "{}"]),
        ("!a", ["false"], ["true", "nope", '"\\xff"']),
        ("contains(a, 'x')", ['"xy"'], ["null", "1"]),
        ("a > `1`", ["2"], ['"2"', "9" * 5000]),
        ("floor(a)", ["1.5"], ["1e999", "NaN"]),
        ("a", ["[" * 200 + "]" * 200], ["[" * 30_000]),
        ("a[?@ == `1`]", [json.dumps([0] * n + [1]) for n in (5, 5000)], [f"[{'0,' * 30_000}1]"]),
    ],
    ids=["truth", "malformed", "function", "order", "overflow", "depth", "steps"],
)
def test_an_expression_matches_if_it_is_true_and_not_if_it_cannot_be_worked_out(
    expression, yes, no
):
    rule = {"when": {"json": expression}}
    assert [each for each in yes + no if verdict(rule, b'{"a": %b}' % each.encode())] == yes


def test_an_expression_agrees_with_the_plain_library_though_it_may_not_parse_the_body():
    random = Random(1)
    forms = ["a", "b", "@", "*", "[0]", "[a]", '"a/"', "`1`", "`null`", "!(X)", "(X).a", "(X)[]"]
    forms += [
        "X || X",
        "X && X",
        "(X) == (@ | X)",
        "(X) != (@ | X)",
        "X | X",
        "(X)[?X]",
        "length(X)",
    ]
    bodies = ["{}", "null", "[1]", '{"a": 1}', '{"\\u0061": [{"a": 1}]}', '{"b": "x"}']
    bodies += ['{"c": {"a": 1}}', '{"c": 1}', '{"a\\/": 1}', '[{"a": 1}]']
    for _ in range(600):
        text = random.choice(forms[9:])
        while "X" in text:
            text = text.replace("X", f"({random.choice(forms[: 9 if text[40:] else None])})", 1)
        expression = Expression(text)
        for body in bodies:
            try:
                found = jmespath.search(f"!({text})", json.loads(body)) is False
            except jmespath.exceptions.JMESPathTypeError:
                found = False
            assert expression.holds(Content(body.encode())) is found, (text, body)


@pytest.mark.parametrize("strict", [False, True])
def test_only_the_members_that_a_rule_names_are_parsed_but_all_must_be_json(strict):
    def holds(text, other):
        return Expression(text).holds(Content(b'{"a": 1, "b": %b}' % other, strict))

    too_long = b"9" * 5000
    assert holds("a", too_long)
    assert not any([holds("a && b", too_long), holds("@", too_long), holds("a", b"[1,]")])


@pytest.mark.parametrize("strict", [False, True])
def test_no_depth_of_json_raises(strict):
    expression = Expression("[[[a]]]")
    for depth in [*range(700, 1100), *range(2000, 500_000, 20_000)]:
        content = Content(b'{"a": %b}' % (b"[" * depth + b"]" * depth), strict)
        assert expression.text_in(content) in (None, "[" * (depth + 3) + "]" * (depth + 3))


def test_body_and_json_must_both_hold_and_a_part_of_a_body_matches_neither():
    rule = {"when": {"body": ["x, y", "\N{SNOWMAN}"], "json": "a"}}
    bodies = ['{"a": "x, y"}', '\ufeff{"a": "\N{SNOWMAN}"}', '{"a": "x"}', '{"b": "x, y"}']
    assert [bool(verdict(rule, each.encode())) for each in bodies] == [True, True, False, False]
    assert verdict(rule, bodies[0].encode(), status=206) is None


@pytest.mark.parametrize(
    ("value", "form", "wait"),
    [
        *[("7", "seconds", 7), ('"1.5"', "seconds", 1.5), ('"30s"', "seconds", 30)],
        *[('"1m0.5s"', "unix", 60.5), ('"250ms"', "seconds", 0.25), (str(NOW + 9), "unix", 9)],
        *[(junk, "seconds", None) for junk in ("true", "-1", '"soon"', "[1]", "NaN", "9" * 400)],
        ("9", "unix", None),
    ],
)
def test_a_wait_is_read_from_the_body_in_each_of_its_forms(value, form, wait):
    rule = {"wait_json": {"path": "a", "format": form}}
    assert verdict(rule, b'{"a": %b}' % value.encode()).retry_after == wait


def test_the_longer_of_the_bodys_wait_and_the_headers_counts():
    rule, header = {"wait_json": {"path": "a"}}, {"Retry-After": "5"}
    bodies = [b'{"a": 2}', b'{"a": 9}', b"junk"]
    assert [verdict(rule, each, header).retry_after for each in bodies] == [5, 9, 5]


def test_a_body_is_not_waited_for_if_an_earlier_rule_settles_it_or_it_is_declared_too_large():
    settled = {"when": {"statuses": 200, "headers": {"A": "*"}}}
    rules = [settled, {"when": {"statuses": 200, "body": "x"}}]
    reader_for = classifier({"retry": {"rules": rules, "peek": 10}}).reader_for
    assert reader_for(Response(200, [], length=10)) is not None
    assert reader_for(Response(200, [], length=11)) is None
    assert reader_for(response(headers={"A": "1"})) is None
    assert reader_for(response(status=201)) is None
