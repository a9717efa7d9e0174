"""A GraphQL request: its operation's name, a line break, and its document; and the same bytes as a
whole body. If it is called safe, a real server runs no mutation for it.
"""

import json

from graphql import build_schema, graphql_sync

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

_SCHEMA = build_schema("type Query { a(b: String): Int } type Mutation { a(b: String): Int }")
_REQUEST = Request("POST", "/")


def check(data):
    name, _, text = data.decode(errors="replace").partition("\n")
    for body in (json.dumps({"query": text, "operationName": name}).encode(), data):
        content = Content(body, strict=True)
        if mismatch(_REQUEST, content) is None:
            items = content.json()
            for item in items if isinstance(items, list) else [items]:
                assert "Mutation" not in _run(item)


def _run(item):
    ran = []
    root = {"a": lambda info, **_: ran.append(info.parent_type.name)}
    graphql_sync(_SCHEMA, item["query"], root, operation_name=item.get("operationName") or None)
    return ran
