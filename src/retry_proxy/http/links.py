"""Making the URLs and cookies in headers lead back through the proxy, or on to the upstream."""

import re
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from retry_proxy.http.heads import Field
from retry_proxy.net.url import DEFAULT_PORTS, Url

NAMES = frozenset({b"location", b"content-location", b"link"})  # of responses

_REFERENCE = re.compile(rb"(?:(https?:)?//([^/?#]*))?(.*)", re.IGNORECASE | re.DOTALL)
# A quoted parameter may hold angle brackets of its own, so it is matched too, and left alone.
_LINK_PART = re.compile(rb'<([^<>]*)>|"(?:[^"\\]|\\.?)*+"?', re.DOTALL)
_PORT = re.compile(rb":[0-9]*\Z")
_AUTHORITY = re.compile(rb"[A-Za-z0-9._:\[\]-]+")


class Rewriter(NamedTuple):
    """Maps URLs between the upstream's view and the client's, for one request."""

    upstream: Url
    sent_host: bytes  # the Host that the upstream saw, and may have built its URLs from
    client_scheme: bytes
    client_host: bytes
    prefix: bytes  # what strip_prefix took off
    ends_tls: bool = False  # whether the client's TLS ends here, unknown to the upstream
    at_prefix: bool = False  # whether the client's path is the prefix, with no slash after it

    def fields(self, fields: list[Field]) -> list[Field]:
        return _rewritten(fields, self.url, plain=NAMES, bracketed=b"link")

    def url(self, url: bytes) -> bytes:
        found = _REFERENCE.fullmatch(url)
        assert found is not None
        scheme, host, path = found.groups()
        base = self.upstream.base.encode()
        rest = path[len(base) :]
        if not path.startswith(base) or rest[:1] not in (b"", b"/", b"?", b"#"):
            return url
        path = self.prefix + rest
        if base and not path.startswith(b"/"):
            path = b"/" + path
        if host is None:
            front = b"" if url.startswith(b"/") else None
        elif self._is_proxy(scheme, host.lower()):
            front = b"https://" + host if self.ends_tls and scheme else url[: found.start(3)]
        elif self._is_upstream(scheme, host.lower()):
            named = _AUTHORITY.fullmatch(self.client_host)
            usual_port = b":%d" % DEFAULT_PORTS[self.client_scheme.decode()]
            ours = self.client_host.removesuffix(usual_port)  # RFC 9110, 4.2.3
            front = b"%b://%b" % (self.client_scheme, ours) if named else b""
        else:
            front = None
        if front is None or (not front and path[1:].lstrip(b"\t")[:1] in (b"/", b"\\")):
            return url  # not ours; or a path that a browser, dropping tabs, takes for another host
        return front + path or b"/"

    def request_fields(self, fields: Iterable[Field]) -> list[Field]:
        """WebDAV's headers name further resources, as the client knows them: RFC 4918, 10."""
        return _rewritten(fields, self.upstream_url, plain={b"destination"}, bracketed=b"if")

    def upstream_url(self, url: bytes) -> bytes:
        """The reverse of `url`."""
        found = _REFERENCE.fullmatch(url)
        assert found is not None
        scheme, host, path = found.groups()
        rest = path[len(self.prefix) :]
        if not path.startswith(self.prefix) or rest[:1] not in (b"", b"/", b"?"):
            return url
        path = self.upstream.base.encode() + rest
        path = path if path.startswith(b"/") else b"/" + path
        if host is None:
            return path if url.startswith(b"/") and not path.startswith(b"//") else url
        usual_port = b":443" if (scheme or b"").lower() == b"https:" else b":80"
        ours = self.client_host.lower().removesuffix(usual_port)
        if host.lower().removesuffix(usual_port) != ours:
            return url
        if self.sent_host == self.client_host and self.upstream.scheme != "https":
            if self.ends_tls:
                return b"http://" + host + path
            return url[: found.start(3)] + path
        own = b"https" if self.upstream.scheme == "https" else b"http"
        return b"%b://%b%b" % (own, self.sent_host, path)

    def _is_proxy(self, scheme: bytes | None, host: bytes) -> bool:
        """The scheme is the upstream's word, unless that may only describe our own hop to it."""
        echoes_tls = self.upstream.scheme == "https" and (scheme or b"").lower() == b"https:"
        return host == self.sent_host.lower() == self.client_host.lower() and not echoes_tls

    def _is_upstream(self, scheme: bytes | None, host: bytes) -> bool:
        own = "https" if self.upstream.scheme == "https" else "http"
        if scheme is not None and scheme.lower() != f"{own}:".encode():
            return False
        sent, usual_port = self.sent_host.lower(), b":%d" % DEFAULT_PORTS[own]
        # nginx joins the name that it was sent to the port that it listens on.
        joined = b"%b:%d" % (_PORT.sub(b"", sent), self.upstream.port)
        names = (self.upstream.authority.encode(), sent, joined)
        return host.removesuffix(usual_port) in (name.removesuffix(usual_port) for name in names)


def _rewritten(
    fields: Iterable[Field], url: Callable[[bytes], bytes], plain: Set[bytes], bracketed: bytes
) -> list[Field]:
    """A `plain` field is one URL, and the `bracketed` one has each in angle brackets."""

    def value_of(name: bytes, value: bytes) -> bytes:
        if name == bracketed:
            return _LINK_PART.sub(lambda m: m[0] if m[1] is None else b"<%b>" % url(m[1]), value)
        return url(value.rstrip(b" \t")) if name in plain else value

    return [(name, value_of(name.lower(), value)) for name, value in fields]


def rewrite_cookies(fields: list[Field], links: Rewriter) -> list[Field]:
    return [
        (name, _cookie(value, links) if name.lower() == b"set-cookie" else value)
        for name, value in fields
    ]


def _cookie(cookie: bytes, links: Rewriter) -> bytes:
    pair, *attributes = cookie.split(b";")  # RFC 6265, 5.2: quotes do not protect a semicolon
    kept, has_path = [pair], False
    is_fixed = pair.lower().startswith(b"__host-")  # a browser refuses it with any path but `/`
    for attribute in attributes:
        spelt, _, value = attribute.partition(b"=")
        name, value = spelt.strip().lower(), value.strip()
        has_path = value.startswith(b"/") if name == b"path" else has_path
        if name == b"path" and has_path and not is_fixed:
            path = _cookie_path(value, links)
            kept.append(attribute if path == value else b"%b=%b" % (spelt, path))
        elif name != b"domain" or not _is_upstreams_alone(value, links):
            kept.append(attribute)  # without a Domain, a cookie is for the host that was asked
    if links.at_prefix and not has_path:  # it would be for the folder above (RFC 6265, 5.1.4)
        kept.append(b" Path=" + _cookie_path(b"/", links))
    return b";".join(kept)


def _cookie_path(path: bytes, links: Rewriter) -> bytes:
    base, prefix = links.upstream.base.encode(), links.prefix.replace(b";", b"%3B")
    if (base + b"/").startswith(path.removesuffix(b"/") + b"/"):  # it covers the whole upstream
        return prefix or b"/"
    return prefix + path[len(base) :] if path.startswith(base + b"/") else path


def _is_upstreams_alone(domain: bytes, links: Rewriter) -> bool:
    def covers(host: bytes) -> bool:
        return (b"." + _PORT.sub(b"", host).lower()).endswith(b"." + domain.lstrip(b".").lower())

    upstreams = covers(links.sent_host) or covers(links.upstream.authority.encode())
    return upstreams and not covers(links.client_host)
