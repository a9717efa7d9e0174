"""A route's `regex`, a line break, and a path. The index of routes reads the pattern's text, and
must offer the route for every path in which the pattern is found.
"""

import re

from retry_proxy.http.matching import Match, Pattern
from retry_proxy.http.messages import Request
from retry_proxy.routing.matcher import Matcher

SEEDS = [
    rb"^/api/v[0-9]+/items?$" + b"\n/api/v1/item",
    rb"/a\.b(/c|/d)*/e{0,2}" + b"\n/x/a.b/",
    b"(?i)/api|/b\n/API",
    b"/a(?=/b)[]/]c?\n/a/b",
]
WORDS = [b"/ab", b"(?:", b"(?!", b"(?i)", b")", b"[^", b"]", b"{0}", b"{e<=1}", b"\\b", b"|", b"?"]


def check(data):
    text, _, path = data[:100].decode(errors="replace").partition("\n")
    if re.search(r"\d{3}", text) or text.count("{") > 2:  # large repeats take long to compile
        return
    try:
        match = Match(regex=Pattern(text))
    except ValueError:
        return
    matcher, plain = Matcher([match]), re.sub(r"[^\w/.-]", "", text)
    for each in (path, plain, "/", *(plain[:at] + plain[at + 1 :] for at in range(len(plain)))):
        request, each = Request("GET", "/"), "/" + each.removeprefix("/")
        if match.accepts(request, each):
            assert matcher.find(request, each) == 0, each
