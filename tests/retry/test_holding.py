"""For how long a response's head is held back, in virtual time."""

import asyncio

import pytest

from retry_proxy.http.messages import Body, Response
from tests.support.rig import Rig, Transport, script, virtually

RULES = {"rules": [{"when": {"statuses": [200], "json": "error"}}]}


@pytest.mark.parametrize(
    ("kind", "retry", "held"),
    [
        ("text/event-stream", RULES, 10),
        ("text/event-stream", {}, 0),
        ("application/grpc", {"methods": ["POST"]}, 0.2),
        ("application/grpc", {}, 0),
    ],
)
@virtually
async def test_a_head_without_output_is_held_only_so_long(monkeypatch, kind, retry, held):
    async def send(*_):
        body, is_call = Body(), "grpc" in kind
        for second in () if is_call else range(30):
            asyncio.get_running_loop().call_later(second, body.put, b": ping\n\n")
        return Response(200, [(b"content-type", kind.encode())], body)

    monkeypatch.setattr(Transport, "send", send)
    monkeypatch.setattr("retry_proxy.http.messages.Request.is_grpc", "grpc" in kind)
    request = await Rig(script(200), {"retry": retry}).request("POST")
    assert (request.reason, request.attempts) == (None, 1)
    assert request.took == pytest.approx(held, abs=0.01)
