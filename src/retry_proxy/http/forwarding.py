"""What is changed in a request's headers on its way to an upstream. All is prepared at load."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple
from urllib.parse import unquote_plus

from retry_proxy.http import heads, paths
from retry_proxy.http.links import Rewriter
from retry_proxy.http.messages import NEVER_FORWARDED, Request
from retry_proxy.net.url import Url, encode_path

_FORWARDED = (b"x-forwarded-for", b"x-forwarded-proto", b"x-forwarded-host")
# What else a client could say of where a request came from.
_CLAIMS = (
    *(b"forwarded", b"x-real-ip", b"x-forwarded-port", b"x-forwarded-prefix"),
    *(b"x-forwarded-scheme", b"x-forwarded-server", b"x-forwarded-ssl"),
)
_REPLACED = {"keep": (), "append": _FORWARDED[:1], "replace": _FORWARDED + _CLAIMS}
# RFC 9110, 6.5.1
_ONLY_IN_THE_HEAD = heads.FRAMING | {b"expect", b"trailer", *_FORWARDED, *_CLAIMS}
# These are never data, so a request means the same without them.
_ONLY_CREDENTIALS = frozenset({"api_key", "api-key", "apikey", "access_token"})
_PARAMETER = re.compile(r"[?&;]([^?&;=]*)=")  # of the query, or of a segment of the path

HOP_LIMITED = frozenset({"OPTIONS", "TRACE"})  # by Max-Forwards: RFC 9110, 7.6.2

_COUNT = re.compile(r"[0-9]{1,18}")


class Edits(NamedTuple):
    set: Mapping[str, str]
    remove: Sequence[str]


class Withheld(NamedTuple):
    """What is kept from a fallback upstream, so that one service never sees another's secrets."""

    names: frozenset[str]  # of headers and query parameters, in lower case
    is_secret: Callable[[str], bool]  # by its name, whether anything else must not get there

    def has_header(self, name: bytes) -> bool:
        lower = name.decode("latin-1").lower()
        return lower in self.names or self.is_secret(lower)

    def from_target(self, target: str) -> str:
        """The other parameters stay as they were written."""
        path, _, query = target.partition("?")
        pairs = query.split("&")
        kept = [pair for pair in pairs if not self._has_parameter(pair)]
        if len(kept) == len(pairs):
            return target
        return f"{path}?{'&'.join(kept)}" if kept else path

    def secret_left_in(self, target: str) -> str | None:
        """The name of a parameter that can be neither sent nor, since it may be data, dropped."""
        names = map(unquote_plus, _PARAMETER.findall(self.from_target(target)))
        return next(filter(self.is_secret, names), None)

    def _has_parameter(self, pair: str) -> bool:
        name = unquote_plus(pair.partition("=")[0]).lower()
        return name in self.names or (name in _ONLY_CREDENTIALS and self.is_secret(name))


class Forwarding:
    """How one route's requests are changed for one URL."""

    def __init__(
        self,
        edits: Iterable[Edits],
        preserve_host: bool | None,
        forwarded_headers: Literal["keep", "append", "replace"],
        stripped: str = "",
        withheld: Withheld | None = None,
        rewrite_urls: bool = False,
        forwards_expect: bool = False,
    ) -> None:
        """A later edit wins over an earlier one."""
        final: dict[bytes, heads.Field | None] = {}
        for edit in edits:
            final |= {name.lower().encode(): None for name in edit.remove}
            final |= {
                name.lower().encode(): (name.encode(), heads.encode(value))
                for name, value in edit.set.items()
            }
        host = final.pop(b"host", None)
        self._host = host and host[1].decode("utf-8", "surrogateescape")
        self._preserve_host = preserve_host
        self.mode = forwarded_headers
        self._edited = frozenset(final)
        self._stripped = stripped
        self.withheld = withheld
        self.rewrite_urls = rewrite_urls
        replaced = _REPLACED[forwarded_headers]
        self._dropped = NEVER_FORWARDED.union(final, replaced, [b"expect"] * (not forwards_expect))
        self._split = heads.splitter(self._dropped - NEVER_FORWARDED)
        self.edits_target = bool(stripped or withheld)
        self.edits_lines = bool(final or replaced or withheld)
        self.added = [field for field in final.values() if field]
        self._added_lines = heads.to_lines(self.added)

    def passes(self, name: bytes) -> bool:
        """Whether the client's header of this name reaches the upstream."""
        return name.lower() not in self._dropped and not (
            self.withheld and self.withheld.has_header(name)
        )

    def objection_to(self, request: Request) -> str | None:
        """Why the request may not be sent at all, in words for the log."""
        name = self.withheld.secret_left_in(request.target) if self.withheld else None
        return name and (
            f"the parameter {name[:64]!r} may be a credential; "
            "name it in fallback.withhold or fallback.pass"
        )

    def target(self, target: str, url: Url) -> str:
        if self._stripped:
            target = paths.strip_prefix(target, self._stripped)
        if self.withheld is not None:
            target = self.withheld.from_target(target)
        return paths.under(url.base, target)

    def fixed_host(self, url: Url) -> str | None:
        """The Host to send to a URL; None for the client's."""
        preserve = url.is_local if self._preserve_host is None else self._preserve_host
        return self._host or (None if preserve else url.authority)

    def lines(self, request: Request, overrides: Sequence[heads.Field] = ()) -> bytes:
        """The headers to send. The overrides replace any of the client's of the same names."""
        lines = self._split(request.passing)[0]
        if overrides or request.hop_by_hop:
            lines = heads.remove(lines, request.hop_by_hop | {n.lower() for n, _ in overrides})
        if (withheld := self.withheld) is not None:
            fields = heads.to_fields(lines)
            lines = heads.to_lines(each for each in fields if not withheld.has_header(each[0]))
        lines += self._added_lines
        if self.mode != "keep":
            lines += heads.to_lines(self._forwarded(request))
        return lines + heads.to_lines(overrides) if overrides else lines

    def trailers(self, request: Request, fields: Sequence[heads.Field]) -> list[heads.Field]:
        """What could not pass as a header cannot as a trailer, which an upstream may merge in."""
        passing = heads.without(fields, request.hop_by_hop | _ONLY_IN_THE_HEAD)
        return [field for field in passing if self.passes(field[0])]

    def rewriter(self, request: Request, url: Url, sent_host: str) -> Rewriter:
        proto = (request.header("x-forwarded-proto") or "").partition(",")[0].strip().lower()
        secure = request.secure or (self.mode != "replace" and proto == "https")
        return Rewriter(
            upstream=url,
            sent_host=heads.encode(sent_host),
            client_scheme=b"https" if secure else b"http",
            client_host=heads.encode(request.host),
            prefix=encode_path(self._stripped).encode(),
            ends_tls=request.secure,
            at_prefix=paths.decoded_path(request.target) == self._stripped,
        )

    def _forwarded(self, request: Request) -> list[heads.Field]:
        received = heads.without(request.fields, request.hop_by_hop)
        earlier = [(name.lower(), value) for name, value in received if self.mode == "append"]
        chain = [value for name, value in earlier if name == _FORWARDED[0] and value]
        ours = [
            (b"X-Forwarded-For", b", ".join([*chain, request.peer()])),
            (b"X-Forwarded-Proto", b"https" if request.secure else b"http"),
            (b"X-Forwarded-Host", heads.encode(request.host)),
        ]
        settled = self._edited | {name for name, _ in earlier if name in _FORWARDED[1:]}
        return [field for field in heads.without(ours, settled) if field[1]]


def hops_left(request: Request) -> int | None:
    """None if there is no Max-Forwards that we can read. At 0, the proxy must answer."""
    value = request.header("max-forwards") if request.method in HOP_LIMITED else None
    return int(value) if value and _COUNT.fullmatch(value) else None


def one_hop_fewer(fields: Iterable[heads.Field], hops: int) -> list[heads.Field]:
    fewer = b"%d" % max(0, hops - 1)
    return [(name, fewer if name.lower() == b"max-forwards" else value) for name, value in fields]
