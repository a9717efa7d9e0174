"""Requests and responses, as they stand between the adapters."""

from collections.abc import Iterable, Mapping, Sequence
from http.client import responses
from typing import Protocol, Self

from retry_proxy.http import heads
from retry_proxy.http.body import Body, Sink
from retry_proxy.http.heads import Field
from retry_proxy.http.outcome import GrpcStatus, Outcome

BUFFERED = 64 * 1024  # a response that declares no more than this is read whole before its relay

NEVER_FORWARDED = heads.HOP_BY_HOP | {b"host", b"transfer-encoding"}
DEADLINES = frozenset({b"x-request-timeout-ms", b"grpc-timeout"})
# After these, the upstream may take whatever follows on the connection for the same caller's.
_CONNECTION_AUTH = rb"authorization(?=:[ \t]*+(?:ntlm|negotiate)\b)"
split_request = heads.splitter(
    NEVER_FORWARDED, b"content-length", b"expect", *DEADLINES, _CONNECTION_AUTH
)


class Message:
    """Has header fields, which are parsed when they are asked for."""

    lines: bytes  # see `heads`
    version = "1.1"  # of HTTP, as the message came
    never_indexed = heads.NO_NAMES  # fields that HPACK must go on protecting: RFC 7541, 7.1.3

    @property
    def fields(self) -> list[Field]:
        return heads.to_fields(self.lines)

    def header(self, name: str) -> str | None:
        """The first value of the field with this lower-case name."""
        return heads.first_value(self.lines, name)


class Request(Message):
    """What a client asks for. An adapter's subclass adds the way to respond."""

    listener: tuple[str, int] | None = None  # that it came to, unless that is the main one
    body: Body | None = None
    length: int | None = None  # of the body, if the client declared it
    min_body_rate: float | None = None  # the bytes a second that the client must keep up
    forwards_expect = False  # whether its client is to send no body until the upstream says so
    awaits_continue = False  # whether the client may hold its body back until it gets a 100
    accepts_trailers = False  # whether it said `TE: trailers`
    upgrade = b""  # the protocols that it offers to switch to, of those that may be tunnelled
    hop_by_hop = heads.NO_NAMES  # further headers that are meant for the proxy alone
    trace_id: str | None = None  # of its spans, if it has any
    secure = False  # whether it came under TLS
    certificate: bytes | None = None  # the SHA-256 digest of the client's, if TLS verified one
    is_grpc = False  # whether it came over HTTP/2 as `application/grpc` or `application/grpc+...`
    grpc_status: GrpcStatus | None = None  # that the client of such a call was given
    reset_code: int | None = None  # with which an HTTP/2 upstream cut its response, to pass on

    is_waiting = False  # whether it is in one of our queues, or between two attempts
    may_have_left = False  # whether its client has shut its sending half, and so gets one attempt

    def __init__(
        self, method: str, target: str, fields: Iterable[Field] = (), authority: str | None = None
    ) -> None:
        """`authority` is the host within the target, if that was a whole URL."""
        self.method = method
        self.target = target  # the path and query, not decoded
        self.lines = heads.to_lines(fields)
        self.passing, self.noted = split_request(self.lines)
        self.absolute = authority is not None
        self.host = (self.header("host") or "") if authority is None else authority

    def peer(self) -> bytes:
        """The client's address."""
        return b"unknown"

    def has_left(self) -> bool:
        """Whether the client has gone, though its request has not been cancelled."""
        return False

    def inform(self, interim: "Response") -> None:
        """Give the client an interim response, if it can take one now. Never raises."""


class Tunnel(Sink, Protocol):
    """The way to the upstream after it has switched protocols."""

    async def finish_request(self) -> None:
        """Wait until the request's own body, if it has one, has been sent."""

    def write_eof(self) -> None: ...


class Response(Message, Outcome):
    """Owns its connection until the body has all arrived. Whoever holds it must `close` it."""

    chunked = False  # whether the upstream announced chunks; a response to HEAD may do that too
    upgrade = b""  # its Upgrade, which says what a 101 switches to or a 426 asks for
    tunnel: Tunnel | None = None
    trailers: Sequence[Field] = ()  # after plain bytes, which only a call that has succeeded has

    def __init__(
        self,
        status: int,
        fields: bytes | Iterable[Field],
        body: bytes | Body = b"",
        length: int | None = None,
        phrase: bytes = b"",
    ) -> None:
        self.status = status
        # Without the hop-by-hop ones.
        self.lines = fields if isinstance(fields, bytes) else heads.to_lines(fields)
        self.body: bytes | Body = body  # plain bytes if all of it came at once
        self.length = length  # of the body, if it is declared
        self.phrase = phrase
        self.has_links = False  # whether it has a header in `links.NAMES`
        self.grpc_status, self.synthetic = None, False

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str], text: str = "") -> Self:
        """A response that the proxy makes itself."""
        body = heads.encode(text)
        fields = [(name.encode(), heads.encode(value)) for name, value in headers.items()]
        if status not in (204, 304):
            fields.append((b"Content-Length", b"%d" % len(body)))
        return cls(status, fields, body, len(body), responses.get(status, "").encode())

    def has_arrived(self) -> bool:
        return isinstance(self.body, bytes) or self.body.has_arrived()

    def is_small(self) -> bool:
        return self.length is not None and self.length <= BUFFERED

    async def buffer_body(self) -> Outcome:
        """Wait for all of a small body. Returns the response, or the failure that cut it."""
        body = self.body
        assert isinstance(body, Body)
        await body.peek(BUFFERED + 1)
        assert body.end is not None
        if body.end.abort is not None:
            raise body.end.abort
        if not body.end.trailers:
            self.body = body.take()
        return body.end.failure or self

    def close(self) -> None:
        if not isinstance(self.body, bytes):
            self.body.close()


CONTINUE = Response(100, b"", phrase=b"Continue")
