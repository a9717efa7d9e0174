"""Compiles a route's `fallback`: its static response, and what its upstream may be sent."""

from collections.abc import Callable, Container
from math import inf

from retry_proxy.config.compiled import Fallback, RouteConfig, Upstream
from retry_proxy.config.schema import FallbackSection
from retry_proxy.http.forwarding import Edits, Withheld
from retry_proxy.http.heads import Field
from retry_proxy.http.identity import Identity
from retry_proxy.http.matching import parameters
from retry_proxy.http.messages import Request, Response
from retry_proxy.net.url import Url

_BODY_DIGESTS = ("content-md5", "content-digest", "repr-digest", "digest")


def compile_fallback(
    section: FallbackSection, own: Upstream, other: Upstream | None, refuse: Callable[[str], None]
) -> Fallback:
    if other is not None and _destinations(other) & _destinations(own):
        refuse("the fallback is the route's own upstream; name another")
    static = _static(section) if section.is_static else None
    max_age = section.last_good.max_age if section.last_good else None
    return Fallback(other, static, section.after or inf, section.request_json, max_age)


def edits_for(
    section: FallbackSection,
    own: Upstream,
    identity: Identity,
    urls: tuple[Url, ...],
    of_route: Edits,
    of_upstream: Edits,
) -> tuple[list[Edits], Withheld | None]:
    """The edits for the upstream at `urls`, in order, and what it does not get of the client's."""
    names = frozenset(map(str.lower, section.withhold))
    passed = frozenset(map(str.lower, section.pass_))
    is_same_origin = {url.origin for url in urls} <= {url.origin for url in own.urls}
    is_trusted = section.keep_credentials or is_same_origin

    def may_get(name: str) -> bool:
        return (is_trusted or name.lower() in passed) and name.lower() not in names

    kept = {name: value for name, value in of_route.set.items() if may_get(name)}
    edits = [Edits(kept, (*of_route.remove, *of_route.set)), of_upstream]
    if section.request_json:
        edits.append(Edits({}, _BODY_DIGESTS))
    if is_trusted and not names:
        return edits, None
    return edits, Withheld(names, lambda name: not may_get(name) and identity.is_credential(name))


def _destinations(upstream: Upstream) -> set[tuple[Url, frozenset[Field]]]:
    """One URL with two API keys is two destinations."""
    return {(each.url, frozenset(each.forwarding.added)) for each in upstream.entries}


def _static(section: FallbackSection) -> Response:
    """No cache may mistake a fallback for the real thing, unless it says so itself."""
    usual = {"Cache-Control": "no-store"}
    if section.body:
        usual["Content-Type"] = "text/plain; charset=utf-8"
    given = {name.lower() for name in section.headers}
    missing = {name: value for name, value in usual.items() if name.lower() not in given}
    return Response.of(section.status or 200, section.headers | missing, section.body or "")


def withheld(
    route: RouteConfig, request: Request, set_by_route: Container[str]
) -> tuple[object, str]:
    """For `explain`, as JSON and in words: what the fallback upstream does not get."""
    if len(upstreams := route.upstreams()) == 1:
        return None, ""
    own, other = (each.forwarding for each in upstreams)
    headers = [
        name.decode()
        for name, _ in request.fields
        if any(each.forwarding.passes(name) for each in route.upstream.entries)
        and not upstreams[1].passes(name)
    ]
    dropped = [each[0].decode() for each in own.added if each not in other.added]
    headers = list(dict.fromkeys(headers + [name for name in dropped if name in set_by_route]))
    target = other.withheld.from_target(request.target) if other.withheld else request.target
    names = sorted(parameters(request.target).keys() - parameters(target).keys())
    objection = other.objection_to(request)
    listed = ", ".join([*headers, *(f"?{name}" for name in names)]) or "nothing"
    words = f"cannot serve: {objection}" if objection else f"withheld from it: {listed}"
    return {"headers": headers, "parameters": names, "objection": objection}, words
