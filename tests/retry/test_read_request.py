"""How long a request's body is waited for, in virtual time."""

import asyncio

import pytest

from retry_proxy.http.messages import Body, End, Request
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.retry.reading import REQUEST_BODY_WAIT, read_request
from tests.support.compiled import table
from tests.support.rig import now, virtually


def begun(fields=()):
    """A route that reads requests, and a request of which a whole JSON value has come."""
    route = {"name": "a", "upstream": "http://a", "policy": {"pause": {"json": "model"}}}
    request = Request("POST", "/", fields)
    request.body = Body()
    request.body.put(b"{}")
    return table({"routes": [route]}).routes[0].policy, request


@pytest.mark.parametrize(
    ("end", "after", "read"),
    [(End(), 1, True), (End(), 60, False), (End(abort=Abort(Reason.CLIENT_LEFT)), 1, False)],
    ids=["whole", "late", "cut"],
)
@virtually
async def test_only_a_body_that_ends_whole_in_time_is_read_and_none_is_used_up(end, after, read):
    config, request = begun()
    asyncio.get_running_loop().call_later(after, request.body.finish, end)
    assert (await read_request(config, request) is not None) is read
    assert now() == pytest.approx(min(after, REQUEST_BODY_WAIT), abs=0.01)
    assert request.body.take() == b"{}"


@pytest.mark.parametrize(
    "field", [(b"Expect", b"100-continue"), (b"Content-Type", b"application/grpc+json")]
)
@virtually
async def test_a_client_that_waits_for_the_upstream_is_not_waited_for(field):
    policy, request = begun([field])
    request.forwards_expect = field[0] == b"Expect"
    assert (await read_request(policy, request), now()) == (None, 0)
