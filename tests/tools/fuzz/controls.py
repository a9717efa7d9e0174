"""A control call: its Authorization, a line break, and its body. It is obeyed only with the token,
and then just as it reads. Any other gets a 4xx that does not quote the token, and changes nothing.
"""

import json
from types import SimpleNamespace

from retry_proxy.features.control.api import ControlCalls, Refusal
from tests.tools.fuzz.steered import Steered, run

TOKEN = "hunter2"
_BEARER = f"Bearer {TOKEN}\n".encode()
SEEDS = [
    _BEARER + b'{"retries": "off", "for": "10m"}',
    _BEARER + b'{"breaker": "open", "for": "7d", "retries": "off"}',
    _BEARER + b'{"attempt_timeout": "1.5s", "concurrency": 20}',
    _BEARER + b'{"breaker": ["closed"], "for": 1e999}',
    _BEARER + b'{"hunter2": "\\ud800"}',
    _BEARER + '{"breaker": "closed"}'.encode("utf-16"),
    b'Basic hunter2\n{"retries": "off"}',
    b'bearer hunter\xff\n{"retries": "off"}',
]
WORDS = [
    b'"for":',
    b'"breaker":',
    b'"retries":',
    b'"open"',
    b"null",
    b"{}",
    b"1ms",
    b"8d",
    b"\\u0000",
]


def check(data):
    header, _, body = data.partition(b"\n")
    run(_call(header.decode(errors="surrogateescape"), body))


async def _call(header, body):
    async def read():
        return body

    steered = Steered()
    request = SimpleNamespace(method="PUT", headers={"Authorization": header}, read=read)
    request.query, request.match_info, request.clone = {}, {}, lambda **_: request
    try:
        response = await ControlCalls(steered.control, lambda: TOKEN)._handle(request)
    except Refusal as refusal:  # aiohttp sends it as the response
        response = refusal
    overrides = steered.overrides()
    assert TOKEN not in response.text
    if response.status == 200:
        scheme, token = header.split()
        assert (scheme.lower(), token) == ("bearer", TOKEN)
        asked = json.loads(body).keys() - {"for"}
        assert asked
        assert overrides.keys() in (asked, set())  # one of a millisecond may be over
    else:
        assert response.status in (400, 401)
        assert overrides == {}
