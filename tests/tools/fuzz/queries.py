"""A GraphQL request: its operation's name, a line break, and its document; and the same bytes as a
whole body. If it is called safe, a real server's parser selects no operation but a query.
"""

import json

from graphql import GraphQLError, get_operation_ast, parse

from retry_proxy.http.content import Content
from retry_proxy.http.messages import Request
from retry_proxy.retry.graphql import mismatch

SEEDS = [
    b"\n{a}",
    b"A\nquery A {a} mutation B {a}",
    b"B\nquery A {...F} # query\nmutation B {a} fragment F on Query {a}",
    b'\nmutation ($b: String = """query""") {a(b: $b)}',
    b'[{"query": "{a}", "extensions": {"persistedQuery": {}}}, {"query": "mutation {a}"}]',
]
WORDS = [b"query", b"mutation", b"fragment", b"{a}", b'"""', b"#", b"\r", b'"operationName":']

_REQUEST = Request("POST", "/")


def check(data):
    name, _, text = data.decode(errors="replace").partition("\n")
    for body in (json.dumps({"query": text, "operationName": name}).encode(), data):
        content = Content(body, strict=True)
        if mismatch(_REQUEST, content) is None:
            items = json.loads(body.decode("utf-8-sig"))
            for item in items if isinstance(items, list) else [items]:
                assert _selected(item) in (None, "query")


def _selected(item):
    try:
        operation = get_operation_ast(parse(item["query"]), item.get("operationName") or None)
    except (GraphQLError, RecursionError):
        return None
    return operation and operation.operation.value
