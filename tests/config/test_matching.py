"""Which route a request gets."""

from itertools import product
from random import Random

import pytest

from retry_proxy.advice.check import shadowed
from retry_proxy.http.messages import Request
from retry_proxy.http.paths import decoded_path
from tests.support.compiled import table

PATHS = ["/", "/a", "/a/", "/ab", "/a/b", "/a/b/", "/a/b/c", "/a//b", "//a", "/b", "/b/a"]
HOSTS = ["x.test", "y.x.test", "x.test:81", "other"]
REQUESTS = list(
    product(
        ["GET", "PUT"],
        [*PATHS, "*", "/a?q=1", "/a/b?q=2", "/b?q"],
        HOSTS,
        [False],
        [{}, {"k": "1"}, {"k": "2"}],
    )
)
VALUE_TESTS = ["1", "2", "*", {"regex": "1"}, {"regex": "^[12]"}]


def request_of(method, target, host, absolute, headers):
    fields = [(name.encode(), value.encode()) for name, value in ({"host": host} | headers).items()]
    return Request(method, target, fields, host if absolute else None), decoded_path(target)


def finder(compiled):
    return lambda *request: compiled.matcher.find(*request_of(*request))


def routes(*matches):
    listed = [
        {"name": f"r{index}", "upstream": "http://app", "match": match}
        for index, match in enumerate(matches)
    ]
    return table({"routes": listed})


def random_table(random):
    def match():
        keys = {
            random.choice(["prefix", "prefix", "path"]): random.choice(PATHS),
            "regex": random.choice(["b$", "^/a"]),
            "hosts": random.sample([*HOSTS, "*.test", "*.x.test", "*"], random.randint(1, 2)),
            "methods": random.sample(["GET", "PUT"], random.randint(1, 2)),
            "headers": {"K": random.choice(VALUE_TESTS)},
            "query": {"q": random.choice(VALUE_TESTS)},
        }
        chances = zip(keys.items(), (0.9, 0.2, 0.3, 0.3, 0.3, 0.2), strict=True)
        chosen = dict(item for item, chance in chances if random.random() < chance)
        return chosen | {"regex": None} if "path" in chosen else chosen

    return routes(*(match() for _ in range(random.randint(1, 12))))


@pytest.mark.parametrize(
    ("match", "yes", "no"),
    [
        ({"prefix": "/api"}, ["/api", "/api/", "/api/x?q", "/%61pi/x"], ["/apiary", "/API", "/"]),
        ({"prefix": "/api/"}, ["/api", "/api/x"], ["/apiary"]),
        ({"prefix": "/"}, ["/", "/x", "*"], []),
        ({"prefix": "/caf%C3%A9"}, ["/caf%c3%a9/x"], ["/cafe"]),
        ({"path": "/a b"}, ["/a%20b", "/a%20b?q"], ["/a%20b/", "/a"]),
        ({"regex": r"\.png$"}, ["/x/y.png", "/y.png?q"], ["/y.png/x", "/?y.png"]),
        ({"prefix": "/a", "regex": "z"}, ["/a/z"], ["/a/y", "/z"]),
    ],
)
def test_paths_match_decoded_and_prefixes_by_whole_segments(match, yes, no):
    find = finder(routes(match))
    assert [each for each in yes + no if find("GET", each, "", False, {}) == 0] == yes


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("App.test", ["app.test", "APP.test:8080", "app.test."], ["xapp.test", "app.test.x", ""]),
        ("*.test", ["a.test", "a.b.test:1"], ["test", "atest"]),
        ("app:81", ["app:81"], ["app", "app:810"]),
        ("[::1]", ["[::1]", "[::1]:80"], ["[::2]"]),
    ],
)
def test_hosts_match_in_any_case_and_on_any_port_unless_one_is_given(pattern, yes, no):
    find = finder(routes({"hosts": [pattern]}))
    assert [host for host in yes + no if find("GET", "/", host, False, {}) == 0] == yes


def test_every_condition_must_hold():
    find = finder(routes({"methods": "put", "headers": {"A": "x", "B": "*"}}))
    assert find("PUT", "/", "", False, {"a": "x", "b": ""}) == 0
    assert find("GET", "/", "", False, {"a": "x", "b": ""}) is None
    assert find("PUT", "/", "", False, {"a": "X", "b": ""}) is None
    assert find("PUT", "/", "", False, {"a": "x"}) is None


def test_a_whole_url_matches_only_a_route_that_lists_its_host():
    find = finder(routes({}, {"hosts": "app"}))
    assert [find("GET", "/", host, True, {}) for host in ("app", "other")] == [1, None]


@pytest.mark.parametrize(
    ("query", "yes", "no"),
    [
        ({"uploads": "*"}, ["/?uploads", "/?a=1&uploads=", "/?upl%6Fads=x"], ["/", "/?Uploads"]),
        ({"uploads": ""}, ["/?uploads", "/?uploads="], ["/?uploads=1", "/?a=uploads"]),
        ({"q": "a b"}, ["/?q=a+b", "/?q=a%20b&q=c"], ["/?q=c&q=a+b", "/?x=1;q=a+b", "/?q=%ff"]),
        ({"a": "1", "b": "*"}, ["/?b&a=1"], ["/?a=1", "/?b"]),
        ({"n": {"regex": "^[0-9]+$"}}, ["/?n=12"], ["/?n=1x", "/?n", "/"]),
    ],
)
def test_a_parameter_matches_decoded_and_by_its_first_value(query, yes, no):
    find = finder(routes({"query": query}))
    assert [each for each in yes + no if find("GET", each, "", False, {}) == 0] == yes


def test_a_regex_is_searched_for_in_a_header_and_a_plain_value_is_never_a_pattern():
    find = finder(routes({"headers": {"A": "Get*"}}, {"headers": {"A": {"regex": r"\.Get"}}}))
    values = ["Get*", "DB.GetItem", "GetItem"]
    assert [find("GET", "/", "", False, {"a": each}) for each in values] == [0, 1, None]
    assert find("GET", "/", "", False, {}) is None


def test_any_token_is_a_method():
    find = finder(routes({"methods": ["list", "VERSION-CONTROL"]}))
    methods = ["LIST", "VERSION-CONTROL", "GET"]
    assert [find(method, "/", "", False, {}) for method in methods] == [0, 0, None]


def test_the_matcher_agrees_with_trying_each_route_in_turn():
    random = Random(1)
    for _ in range(100):
        compiled = random_table(random)
        for method, target, host, _, headers in random.sample(REQUESTS, 100):
            request = request_of(method, target, host, random.random() < 0.2, headers)
            fitting = (n for n, each in enumerate(compiled.routes) if each.match.accepts(*request))
            assert compiled.matcher.find(*request) == next(fitting, None)


def test_no_request_reaches_a_route_that_is_called_shadowed():
    random, found = Random(2), 0
    for _ in range(150):
        compiled = random_table(random)
        hidden = dict(shadowed([route.match for route in compiled.routes]))
        assert not hidden.keys() & {finder(compiled)(*request) for request in REQUESTS}
        found += len(hidden)
    assert found > 50
