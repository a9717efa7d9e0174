"""A target is a module with `check(data)`, its `SEEDS`, and `WORDS` for the fuzzer to splice in."""

import importlib

NAMES = (
    "units",
    "retry_after",
    "ranges",
    "links",
    "paths",
    "urls",
    "loader",
    "bodies",
    "queries",
    "heads",
    "request_lines",
    "pipelines",
    "responses",
    "translation",
    "records",
    "notices",
    "controls",
    "calls",
    "cookies",
    "destinations",
    "callers",
    "members",
    "expressions",
    "traces",
    "variables",
    "streams",
    "tunnels",
    "egress",
    "references",
    "forms",
    "freshness",
    "signatures",
    "hosts",
    "patterns",
    "health",
)


def load(name):
    return importlib.import_module(f"tests.tools.fuzz.{name}")
