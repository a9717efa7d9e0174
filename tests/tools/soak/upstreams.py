"""Upstreams of HTTP/1, HTTP/2 and gRPC that fail at random, and note all they see in the ledger.

They run in the soak's own process, so that nothing they saw is lost when they are killed. To kill
one is to close its listener and all its connections at once, with their unsent bytes.
"""

import asyncio
import contextlib
import random
import ssl
import time
from collections import deque
from math import inf

import httptools
import ngh2
import trustme

from tests.support.process import free_port
from tests.tools.soak.config import SECRET
from tests.tools.soak.ledger import Sighting
from tests.tools.soak.messages import STATUSES, Stamp, request_body, response_body

DRAIN = 0.3
FORGOTTEN_WITHIN = 15  # an address that has left the name's answers: three look-ups
_FAULTS = {
    "ok": 8884,
    "busy": 400,
    "failed": 50,
    "peculiar": 400,  # the route's own fault, if it has one
    "slow": 100,
    "drop": 60,  # reads the whole request, then hangs up or resets the stream
    "cut": 75,  # in the middle of the response
    "garbage": 30,  # in place of a response; in HTTP/2, one with no valid status
    "hang": 1,
}
_DRAWS = [fault for fault, weight in _FAULTS.items() for _ in range(weight)]
_PECULIAR = {"graphql": "throttled", "quota": "limited", "last-good": "busy", "fallback": "busy"}
# These routes are rare, so they meet their fault in a third of all attempts.
_FREQUENT = {"download": "cut", "upload": "busy"}
_PECULIAR |= dict.fromkeys(("stream", "stream-http2"), "throttled")


def server_tls(ca_file):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(ca_file)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


class Upstream:
    """One address, through all its restarts."""

    def __init__(self, ledger, seed, tls=None, host="127.0.0.1", port=None):
        self.host, self._port, self._tls = host, port or free_port(), tls
        self.url = f"{'https' if tls else 'http'}://{host}:{self._port}"
        self.ledger, self.dice = ledger, random.Random(seed)
        self.connections = set()
        self.visits = 0
        self.unlisted = inf  # when a replica's address left the name's answers

    async def start(self):
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(
            lambda: Connection(self), self.host, self._port, backlog=1024, ssl=self._tls
        )

    async def stop(self):
        self._server.close()
        for each in list(self.connections):
            each.drain()
        await asyncio.sleep(DRAIN)
        self.kill()

    def kill(self):
        self._server.close()
        for each in list(self.connections):
            each.kill()


class Visit:
    """One attempt, from its head to its response."""

    def __init__(self, connection, stream, method, target, headers):
        self._connection, self._stream, self.body = connection, stream, b""
        ledger = connection.upstream.ledger
        self._request = request = ledger.find(headers[b"x-request-id"].decode(), "at an upstream")
        self._headers = headers
        self._seen = Sighting(int(headers.get(b"x-retry-attempt", 1)), resumes=b"range" in headers)
        if request is not None:
            job, asked = request.job, (method, target, headers.get(b"authorization", b""))
            sent = job.route.method, job.target, request.caller
            self._seen.intact = tuple(each.decode() for each in asked) == sent
            self._seen.is_stray = request.began > connection.upstream.unlisted + FORGOTTEN_WITHIN
            if secret := headers.get(b"x-partner-key"):
                self._seen.secret = int(secret.removeprefix(SECRET.encode()))
                request.life.secret = max(request.life.secret, self._seen.secret)
            connection.upstream.visits += 1
            request.sightings.append(self._seen)
            request.life.seen[job.route.name] += 1
            connection.sightings.append(self._seen)

    def answer(self):
        if self._request is None:
            return
        dice = self._connection.upstream.dice
        self._seen.intact &= self.body == request_body(self._request.job)
        fault = dice.choice(_DRAWS)
        if dice.random() < 1 / 3:
            fault = _FREQUENT.get(self._request.job.route.name, fault)
        if fault == "slow":
            asyncio.get_running_loop().call_later(dice.uniform(0.02, 0.3), self._respond, "ok")
        elif fault == "drop":
            self._connection.wire.drop(self._stream)
        elif fault == "garbage":
            self._connection.wire.garble(self._stream)
        elif fault == "peculiar":
            self._respond(_PECULIAR.get(self._request.job.route.name, "ok"))
        elif fault == "cut":
            self._seen.cut = time.monotonic()
            self._respond("ok", cut=True)
        elif fault != "hang":
            self._respond(fault)

    def _respond(self, word, cut=False):
        request, route = self._request, self._request.job.route
        stamp = Stamp(request.caller, request.job.target, request.id, str(self._seen.attempt), word)
        if word == "ok" and route.name == "tunnel":
            stamp = stamp._replace(word="switched")
        elif word == "ok" and self._seen.resumes:  # the ETag is the stamp of the first part
            stamp = Stamp.decode(bytes.fromhex(self._headers[b"if-range"].decode().strip('"')))
        (status, grpc_status), body = STATUSES[stamp.word], response_body(route, stamp)
        headers, trailers = [(b"x-stamp", stamp.encode())], []
        if word == "ok" and route.name == "download":
            if self._seen.resumes:
                first, size = int(self._headers[b"range"].strip(b"bytes=-")), len(body)
                headers.append((b"content-range", b"bytes %d-%d/%d" % (first, size - 1, size)))
                status, body = 206, body[first:]
            headers.append((b"etag", b'"%b"' % stamp.encode().hex().encode()))
            headers.append((b"content-length", b"%d" % len(body)))
        elif status == 101:
            headers += [(b"connection", b"upgrade"), (b"upgrade", b"websocket")]
        elif route.is_grpc:
            status = 200
            headers.append((b"content-type", b"application/grpc"))
            (trailers if body else headers).append((b"grpc-status", grpc_status))
        elif route.streams:
            headers.append((b"content-type", b"text/event-stream"))
            self._seen.refused = word == "throttled"
        elif route.method == "HEAD":
            headers.append((b"content-length", b"1000"))
        elif request.job.number % 4:
            headers.append((b"content-length", b"%d" % len(body)))
        if word == "limited":
            headers.append((b"retry-after", b"0.1"))
        if not self._connection.transport.is_closing():
            self._connection.wire.respond(self._stream, status, headers, body, trailers, cut)


class Connection(asyncio.Protocol):
    def __init__(self, upstream):
        self.upstream, self.wire = upstream, None
        self.sightings = deque(maxlen=2000)  # more than can be under way

    def connection_made(self, transport):
        self.transport = transport
        self.upstream.connections.add(self)

    def data_received(self, data):
        self.wire = self.wire or (Http2 if data.startswith(b"PRI ") else Http1)(self)
        self.wire.feed(data)

    def connection_lost(self, _):
        self.upstream.connections.discard(self)

    def drain(self):
        if self.wire is not None:
            self.wire.drain()

    def kill(self):
        now = time.monotonic()
        for each in self.sightings:
            each.cut = min(each.cut, now)
        self.transport.abort()


class Http1:
    def __init__(self, connection):
        self._connection, self._transport = connection, connection.transport
        self._parser = httptools.HttpRequestParser(self)
        self._is_busy = self._is_draining = False
        self._through_tunnel = None  # what to send once the client has spoken there

    def feed(self, data):
        if self._through_tunnel is not None:
            self._transport.write(self._through_tunnel)
            self._transport.close()
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._parser = httptools.HttpRequestParser(self)  # in case the upgrade is refused

    def on_message_begin(self):
        self._target, self._headers, self._is_busy = b"", {}, True

    def on_url(self, part):
        self._target += part

    def on_header(self, name, value):
        self._headers[name.lower()] = value

    def on_headers_complete(self):
        method = self._parser.get_method()
        self._visit = Visit(self._connection, None, method, self._target, self._headers)

    def on_body(self, data):
        self._visit.body += data

    def on_message_complete(self):
        self._visit.answer()

    def respond(self, _, status, headers, body, _trailers, cut):
        if status == 101:
            lines = b"".join([b"%b: %b\r\n" % field for field in headers])
            self._through_tunnel = body[: len(body) // 2] if cut else body
            self._transport.write(b"HTTP/1.1 101 Soak\r\n%b\r\n" % lines)
            return
        if b"content-length" not in dict(headers):
            headers.append((b"transfer-encoding", b"chunked"))
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        if self._is_draining:
            headers.append((b"connection", b"close"))
        lines = b"".join([b"%b: %b\r\n" % field for field in headers])
        body = body[: len(body) // 2] if cut else body
        head, closes = b"HTTP/1.1 %d Soak\r\n%b\r\n" % (status, lines), cut or self._is_draining
        if b"text/event-stream" not in lines:
            self._finish(head + body, closes)
            return
        first = self._connection.upstream.dice.randrange(min(150, len(body)))  # near the preamble
        self._transport.write(head + body[:first])
        asyncio.get_running_loop().call_later(0.003, self._finish, body[first:], closes)

    def _finish(self, data, closes):
        if not self._transport.is_closing():
            self._transport.write(data)
        self._is_busy = False
        if closes:
            self._transport.close()

    def garble(self, _):
        self._transport.write(b"\x00\xffnot HTTP\r\n\r\n")
        self._is_busy = False

    def drop(self, _):
        self._transport.abort()

    def drain(self):
        self._is_draining = True
        if not self._is_busy:
            self._transport.close()


class Http2:
    def __init__(self, connection):
        self._connection, self._visits = connection, {}
        self._codec = ngh2.Connection(ngh2.Role.SERVER)
        self._codec.initiate_connection({ngh2.Setting.MAX_CONCURRENT_STREAMS: 100})
        self._is_feeding = False

    def feed(self, data):
        with contextlib.suppress(ngh2.ConnectionStateError):  # after GOAWAY and the last stream
            self._codec.receive_data(data)
        self._is_feeding = True  # so that all the responses go in one write
        for event in self._codec.events():
            self._handle(event)
        self._is_feeding = False
        self._flush()

    def respond(self, stream, status, headers, body, trailers, cut):
        codec = self._codec
        with contextlib.suppress(ngh2.NGH2Error):  # the proxy has reset the stream
            codec.send_response(
                stream, [(b":status", b"%d" % status), *headers], end_stream=not body
            )
            if cut:
                codec.send_data(stream, body[: len(body) // 2])
                asyncio.get_running_loop().call_later(0.005, self.drop, stream)
            elif body:
                codec.send_data(stream, body, end_stream=not trailers)
                if trailers:
                    codec.send_trailers(stream, trailers)
        self._flush()

    def garble(self, stream):
        self.respond(stream, 7, [], b"", [], cut=False)

    def drop(self, stream, code=ngh2.ErrorCode.INTERNAL_ERROR):
        with contextlib.suppress(ngh2.NGH2Error):
            self._codec.reset_stream(stream, code)
        self._flush()

    def drain(self):
        with contextlib.suppress(ngh2.NGH2Error):  # the proxy has ended the connection
            self._codec.send_goaway()
        self._flush()

    def _handle(self, event):
        kind, stream = type(event), getattr(event, "stream_id", 0)
        if kind is ngh2.RequestReceived:
            if self._connection.upstream.dice.random() < 0.005:
                self.drop(stream, ngh2.ErrorCode.REFUSED_STREAM)  # so it has not been seen
                return
            headers = dict(event.headers)
            asked = headers[b":method"], headers[b":path"], headers
            self._visits[stream] = Visit(self._connection, stream, *asked)
        if stream not in self._visits:
            return
        if kind is ngh2.DataReceived:
            self._visits[stream].body += event.data
        if kind is ngh2.StreamClosed:
            del self._visits[stream]
        elif getattr(event, "end_stream", False):
            self._visits.pop(stream).answer()

    def _flush(self):
        transport = self._connection.transport
        if not (self._is_feeding or transport.is_closing()):
            transport.write(self._codec.data_to_send())
