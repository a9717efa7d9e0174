"""Inputs that once broke an invariant of a fuzz target."""

import pytest

from retry_proxy.config import units
from retry_proxy.http.matching import Match
from retry_proxy.net.url import parse_url
from retry_proxy.retry.resume import resumable
from tests.support.process import one_route
from tests.support.upstream import raw, reply, response_bytes
from tests.support.wire import head
from tests.tools.fuzz import links
from tests.tools.fuzz.ranges import Head


def test_the_body_of_an_interim_response_is_never_relayed(upstream, proxy):
    wire = head("HTTP/1.1 199 Odd", {"Content-Length": 4}) + b"junk" + response_bytes()
    app = upstream(raw(wire, keep=False), reply())
    client = proxy(one_route(app)).connect()
    client.send(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
    assert client.read_head().header("content-length") is None
    assert client.read_response().verdict == (502, 1, "not_transient")
    assert len(app.requests) == 1


@pytest.mark.parametrize("url", [b"/v1/\t/other.test", b"/v1/\t\t\\other.test"])
def test_a_path_is_not_rewritten_to_what_a_browser_takes_for_another_host(url):
    stripping = next(each for each in links.REWRITERS if each.upstream.base and not each.prefix)
    assert stripping.url(url) == url


def test_a_host_that_a_server_would_cut_at_its_colon_matches_no_wildcard():
    match = Match(hosts=("*.app.test",))
    assert match.has_host("a.app.test:1")
    assert not match.has_host("evil.test:1.app.test")


@pytest.mark.parametrize("span", ["9-4/5", "9-8/9"])
def test_a_range_that_runs_backwards_continues_no_download(span):
    download = resumable(Head(200, {"etag": '"a"'}))
    rest = Head(206, {"etag": '"a"', "content-range": f"bytes {span}"})
    assert not download.continued_by(rest, received=9)


def test_a_range_that_ends_beyond_its_size_is_not_resumed():
    assert resumable(Head(206, {"etag": '"a"', "content-range": "bytes 2-5/5"})) is None


@pytest.mark.parametrize("zone", ["a b", "lo\0", "lo\x7f"])
def test_an_ipv6_zone_that_could_not_stand_in_a_host_header_is_refused(zone):
    with pytest.raises(ValueError, match="no valid host"):
        parse_url(f"http://[fe80::1%{zone}]")


@pytest.mark.parametrize(("text", "size"), [("4.1MB", 4_100_000), ("1.001kB", 1001)])
def test_a_size_with_a_fraction_loses_no_byte(text, size):
    assert units.size(text) == size
