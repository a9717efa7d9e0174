"""The index over routes gives the route that trying each in turn would, and tries only a few."""

from random import Random

import pytest

from retry_proxy.http.matching import Match, Pattern
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Abort
from retry_proxy.routing.matcher import Matcher

PATHS = ["/a", "/ab", "/a/b", "/a/b/c", "/a//b", "//a", "/b"]
PATTERNS = ["x.test", "y.x.test", "x.test:81", "*.test", "*.x.test:81", "*", "*:81", "[::1]"]
HOSTS = ["x.test", "X.test.", "y.x.test:81", "x.test:", ".test", "[::1]", "[::1]:81", "other", ""]


def request_to(host="", headers=(), absolute=False):
    fields = [(name.encode(), value.encode()) for name, value in [("Host", host), *headers]]
    return Request("GET", "/?t=1999", fields, host if absolute else None)


def fits(match, request, path):
    return match.accepts(request, path)


def test_it_agrees_with_trying_each_route_in_turn():
    random, found = Random(1), set()

    def some(choices):
        return tuple(random.sample(choices, random.choice([0, 0, 1, 2])))

    def match():
        where = {random.choice(["prefix", "path"]): path for path in some(PATHS)[:1]}
        headers = tuple((name, random.choice("12*")) for name in some("klm"))
        return Match(**where, hosts=some(PATTERNS), headers=headers)

    for _ in range(300):
        matches = [match() for _ in range(random.randint(1, 12))]
        matcher = Matcher(matches)
        for _ in range(50):
            headers = [(random.choice("KkLm"), random.choice(["1", "2", "1 "])) for _ in range(3)]
            request = request_to(random.choice(HOSTS), headers, random.random() < 0.2)
            path = random.choice([*PATHS, "/", "/a/", "*"])
            first = next((n for n, each in enumerate(matches) if fits(each, request, path)), None)
            assert matcher.find(request, path) == first
            found.add(first)
    assert found >= {None, *range(8)}


def test_a_regex_route_is_found_for_every_path_that_it_matches():
    random, found = Random(1), 0
    parts = ["/a", "/ab", "/b", "/", "a", "b", ".", r"\.", r"\/", r"\w", r"\x61", "^", "$", "|"]
    parts += ["?", "*", "+", "{0}", "{e<=1}", "(", ")", "(?:", "(?!", "(?i)", "(?x)", " ", "#"]
    parts += ["[/a]", "[]/a]", "[^/]", "[[:alpha:]/a]", "[(]", r"\(", "(/a)", "(?#/a)", "(*ACCEPT)"]
    paths = [f"/{a}{b}" for a in ("", "a", "b", "A", "ab", "a.") for b in ("", "/a", "/b", "/ab")]
    for _ in range(4000):
        try:
            regex = Pattern("".join(random.choices(parts, k=random.randint(1, 5))))
        except ValueError:
            continue
        matcher = Matcher([Match(regex=regex)])
        for path in filter(regex.search, paths):
            assert matcher.find(request_to(), path) == 0, (regex, path)
            found += bool(regex.segment_starts())
    assert found > 300


def test_many_searches_that_are_each_in_time_are_refused_together():
    matcher = Matcher([*[Match(regex=Pattern(r"a\d*b\d"))] * 2000, Match()])
    assert matcher.find(request_to(), "/ab") == 2000
    with pytest.raises(Abort, match="too long"):
        matcher.find(request_to(), "/" + "a1b" * 10_000)


@pytest.mark.parametrize(
    "match",
    [
        lambda n: Match(prefix=f"/{n}"),
        lambda n: Match(regex=Pattern(rf"/{n}/x(/\d+)?$")),
        lambda n: Match(hosts=(f"www.{n}.test",)),
        lambda n: Match(hosts=(f"*.{n}.test",)),
        lambda n: Match(headers=(("tenant", str(n)),)),
        lambda n: Match(headers=((f"x-{n}", "*"),)),
        lambda n: Match(headers=(("version", "2"), ("tenant", str(n)))),
        lambda n: Match(query=(("t", str(n)),)),
        lambda n: Match(hosts=(f"*.{1950 + n % 50}.test",), headers=(("zone", str(n // 50)),)),
    ],
    ids=[
        "prefix",
        "regex",
        "host",
        "wildcard",
        "value",
        "name",
        "second header",
        "query",
        "host and header",
    ],
)
def test_of_two_thousand_routes_at_most_one_is_tried(match, monkeypatch):
    matcher, tried, mismatch = Matcher([match(n) for n in range(2000)]), [], Match.mismatch
    monkeypatch.setattr(Match, "mismatch", lambda *given: tried.append(1) or mismatch(*given))
    headers = [("Tenant", "1999"), ("X-1999", ""), ("Version", "2"), ("Zone", "39")]
    assert matcher.find(request_to("www.1999.test", headers), "/1999/x") == 1999
    assert len(tried) <= 1
