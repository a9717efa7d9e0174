"""What `explain` says of a route's fallback upstream, as a `--json` value and in words."""

from collections.abc import Container

from retry_proxy.config.compiled import RouteConfig
from retry_proxy.http.matching import parameters
from retry_proxy.http.messages import Request


def withheld(
    route: RouteConfig, request: Request, set_by_route: Container[str]
) -> tuple[object, str]:
    """The names of the headers and parameters that the fallback upstream does not get."""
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
