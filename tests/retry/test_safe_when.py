"""Which requests are repeatable for what their bodies say. A mutation never is."""

import contextlib
import hashlib
import json
import re
from random import Random

import pytest
from graphql import (
    GraphQLError,
    OperationType,
    build_schema,
    get_operation_ast,
    graphql_sync,
    parse,
)

from retry_proxy.http.content import request_reader
from retry_proxy.http.messages import Request
from tests.support.compiled import table

JSON = [("Content-Type", "application/json")]
BOTH = "query A { a } mutation B { a }"
HASH = hashlib.sha256(b"{a}").hexdigest()


def judge(*safe_when):
    route = {"name": "a", "upstream": "http://a", "policy": {"retry": {"safe_when": safe_when}}}
    classifier = table({"routes": [route]}).routes[0].classifier

    def is_safe(body, headers=JSON, target="/"):
        request = Request("POST", target, [(n.encode(), v.encode()) for n, v in headers])
        reader = request_reader(request, 65_536)
        reader.show(body if isinstance(body, bytes) else json.dumps(body).encode(), is_whole=True)
        return classifier.classify_request(request, reader.content) == "body"

    return is_safe


is_safe = judge({"graphql": "query"})


@pytest.mark.parametrize(
    "body",
    [
        {"query": "{a}"},
        {"query": "query mutation { mutation }", "operationName": None, "variables": {"a": 1}},
        {"query": '# mutation\r\nquery { a(b: "mutation {", c: """} mutation {""") }'},
        {"query": "fragment F on Q { a } query { ...F }", "operationName": ""},
        {"query": '\ufeffquery,A($b: In = {c: [-1.5e+3]}) @d(e: "") @f { a(b: """\\""" }""") }'},
        {"query": "{a" * 5000 + "}" * 5000},
        {"query": BOTH, "operationName": "A"},
        [{"query": "{a}"}, {"query": BOTH, "operationName": "A"}],
        {"query": "{a}", "extensions": {"persistedQuery": {"version": 1, "sha256Hash": HASH}}},
    ],
)
def test_a_query_is_safe(body):
    assert is_safe(body)


@pytest.mark.parametrize(
    "body",
    [
        {"query": "mutation { a }"},
        {"query": "subscription { a }"},
        {"query": "# query\n, mutation query { a }", "operationName": "query"},
        {"query": "fragment query on M { a } mutation { ...query }"},
        {"query": BOTH},
        {"query": BOTH, "operationName": "B"},
        {"query": BOTH, "operationName": "C"},
        {"query": BOTH, "operationName": ["A"]},
        {"query": "query A { a } mutation A { a }", "operationName": "A"},
        {"query": "{ a } mutation { a }"},
        {"query": "{ a } extend type Q { b: Int }"},
        {"query": "#\u2028mutation\n{ a }"},
        {"query": "{ a"},
        {"query": "} {a} {"},
        {"query": '{a} "\nmutation {a}'},
        {"query": '{a(b: """ ") } mutation { a(b: "\\""") }'},
        {"query": "query A { a(b: '{') } mutation B { a(b: '}') }"},
        {"query": "#\rmutation\n{ a }"},
        {"query": "{a} mutation"},
        [{"query": "{a}"}, {"query": "mutation { a }"}],
        [[{"query": "{a}"}]],
        [],
        "{a}",
        {"query": None},
        {"query": "{a}", "documentId": "7"},
        {"query": "{a}", "extensions": {"documentId": "7"}},
        {"query": "{a}", "extensions": {"persistedQuery": {"sha256Hash": "0" * 64}}},
        {"query": "{a}", "extensions": '{"persistedQuery": {}}'},
        b'{"query": "mutation { a }", "query": "{a}"}',
        b'{"query": "{a}"}\n{"query": "mutation { a }"}',
        b'{"query": "{a} #\xff"}',
        b'{"query": "{a}", "variables": {"a": "\xff"}}',
        b'{"query": "{a}", "extensions": {"a": 1, "A": 2}}',
    ],
    ids=lambda body: str(body)[:60],
)
def test_anything_else_is_not(body):
    assert not is_safe(body)


@pytest.mark.parametrize(
    ("headers", "target", "safe"),
    [
        ([], "/", True),
        ([("Content-Type", 'application/json; charset="UTF-8"')], "/?trace=1", True),
        ([("Content-Type", "application/x-www-form-urlencoded")], "/", False),
        ([("Content-Type", "application/json; charset=utf-7")], "/", False),
        ([("Content-Type", "application/json, application/x-www-form-urlencoded")], "/", False),
        ([("Content-Type", "application/x-amz-json-1.0")], "/", True),
        ([*JSON, ("Content-Type", "multipart/form-data")], "/", False),
        ([("Content-Type", 'application/json; a="charset=utf-8;"; charset=utf-7')], "/", False),
        ([("Content-Type", "application/json; charset=utf-8; charset=utf-7")], "/", False),
        (JSON, "/?a=1;query=mutation{a}", False),
        (JSON, "/?query=mutation{a}", False),
        (JSON, "/?operation%4Eame=B", False),
    ],
)
def test_a_query_is_safe_only_if_the_upstream_will_read_it_as_we_do(headers, target, safe):
    assert is_safe({"query": BOTH, "operationName": "A"}, headers, target) is safe


def test_a_bare_document_is_read_too():
    headers = [("Content-Type", "application/graphql")]
    assert [is_safe(each, headers) for each in (b"{a}", b"mutation {a}")] == [True, False]


def test_no_document_that_is_called_safe_makes_a_real_server_mutate():
    schema, random = build_schema("type Query { a: Int } type Mutation { a: Int }"), Random(1)
    pieces = ["query", "mutation", "A", "B", "{a}", "{a}", "#", "\n", '"""', ",", "{...A}"]
    pieces += ["query A {a}", "mutation A {a}", "mutation B {a}", "fragment A on Mutation {a}"]
    ran = []
    root = {"a": lambda info: ran.append((safe, info.parent_type.name))}
    for _ in range(1000):
        text = " ".join(random.choices(pieces, k=random.randint(1, 4)))
        name = random.choice([None, None, "A", "B"])
        safe = is_safe({"query": text, "operationName": name})
        graphql_sync(schema, text, root, operation_name=name)
    assert set(ran) == {(True, "Query"), (False, "Mutation")}


def test_a_document_that_graphql_core_parses_is_safe_exactly_if_it_selects_a_query():
    random, verdicts = Random(1), []
    headers = ["", "query", "query A", "query query($v: T = {a: X})", "mutation", "mutation B @d"]
    headers += ["subscription A", "fragment A on query", "query on @d(a: X)", "query A #X\n"]
    in_text = ['"', '""', '"""', "\\", '\\"', "#", "\n", "{", "}", ")", "} mutation {", " "]
    for _ in range(4000):
        text = " ".join(
            f"{random.choice(headers)} {{a(b: X)}}" for _ in range(random.randint(1, 2))
        )
        while "X" in text:
            quote, inside = random.choice(['"', '"""']), random.choices(in_text, k=2)
            text = text.replace("X", "".join([quote, *inside, quote]), 1)
        name = random.choice([None, "A", "B", "on"])
        with contextlib.suppress(GraphQLError):
            operation = get_operation_ast(parse(text), name)
            is_repeated = name == "A" and len(re.findall("(?:query|subscription) A", text)) > 1
            verdicts.append(is_safe({"query": text, "operationName": name}))
            is_query = operation is not None and operation.operation is OperationType.QUERY
            assert verdicts[-1] == (is_query and not is_repeated), (text, name)
    assert min(verdicts.count(True), verdicts.count(False)) > 100


def test_any_entry_will_do_but_all_of_an_entry_must_hold():
    either = judge({"json": "method=='get'"}, {"graphql": "query", "json": "variables.cheap"})
    assert either({"method": "get"})
    assert either({"query": "{a}", "variables": {"cheap": True}})
    assert not either({"query": "{a}"})
    assert not either([{"method": "get"}, {"method": "send"}])
    assert not either(b'{"method": "get", "Method": "send"}')
    assert not either(b'{"method": "send", "\\u006dethod": "get"}')
    assert not either(b'{"query": "{a}", "variables": {"cheap": false, "cheap": true}}')
