"""The sixth promise: what one caller sent or received reaches no other caller, no other origin
and none of our output. Callers differ in one secret, under random faults and overlaps."""

import asyncio
from collections import Counter
from random import Random

import pytest

from retry_proxy.admin.app import route_status
from retry_proxy.features.control.overrides import Control
from retry_proxy.features.tracing import spans as attributes
from retry_proxy.http.messages import Request, Response
from retry_proxy.http.outcome import Abort, Failure, Fault
from retry_proxy.retry.route import Result
from retry_proxy.telemetry.log import Log
from retry_proxy.telemetry.recorder import Recorder
from tests.support import rig

SECRET = "hunter2hunter2hunter2"
# A header, or None for the target; and whether it is a credential, or only names somebody.
PLACES = [
    ("Authorization", "Bearer {}", True),
    ("Authorization", "AWS4-HMAC-SHA256 Credential={}/s3, Signature=1", True),
    ("Cookie", "_ga=1; sid={}", True),
    ("X-Vault-Token", "{}", True),
    ("apikey", "{}", True),
    ("X-Shop", "{}", True),
    ("X-Forwarded-User", "{}", False),
    ("X-Tenant-Id", "{}", False),
    (None, "/?key={}", True),
    (None, "/?a=1&sig={}", True),
    (None, "/?access_token={}", True),
    (None, "/cart;jsessionid={}", True),
    (None, "/bot{}/send", False),
]


async def run(seed, path):
    """Returns how requests were served."""
    random, served, elsewhere = Random(seed), Counter(), []
    header, form, is_credential = PLACES[seed % len(PLACES)]

    async def send(transport, message):
        await asyncio.sleep(random.choice([0.01, 0.3]))
        if transport.host == "z":
            elsewhere.append(repr((message.target, [*message.fields])))
        if random.random() < (0.8 if transport.host == "z" else 0.5):
            return random.choice([Response(503, []), Failure(Fault.RESET), Failure(Fault.CONNECT)])
        return Response.of(200, {}, message.client.sender)

    async def ask(number):
        await asyncio.sleep(random.uniform(0, 10))
        sender, method = random.choice("abc"), random.choice(["GET", "GET", "POST"])
        value, fields = form.format(SECRET + sender), [(b"X-Request-Id", b"%d" % number)]
        if header:
            fields.append((random.choice([header, header.lower()]).encode(), value.encode()))
        if method == "POST":
            fields.append((b"Idempotency-Key", b"%d" % random.randrange(6)))
        request = Request(method, "/" if header else value, fields)
        request.sender = sender
        state = route.begin(request, recorder)
        try:
            result = await route.serve(state)
        except Abort as abort:
            result = Result.interrupted(state, abort)
        if result.response is not None and result.response.status == 200:
            assert result.response.body == sender.encode()
            served[result.served_by or result.via] += 1
        recorder.finished(request, 200, result.abort, result)
        assert SECRET not in str(attributes.of_server(request))
        result.close()
        state.close()

    policy = {
        "caller_headers": "X-Shop",
        "dedupe": "on",
        "retry": {"max_attempts": random.choice([1, 2])},
        "breaker": "off",
        "hedge": random.choice(["off", {"after": "50ms"}]),
    }
    fallback = {"upstream": "http://z", "last_good": {"max_age": "1m"}}
    fallback |= random.choice([{}, {"withhold": ["key", "sig"]}, {"after": "100ms"}])
    with path.open("w") as output, pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.Transport, "send", send)
        built = rig.Rig(None, policy, random.choice(["a", "ab"]), fallback)
        route = built.route
        route.quotas.responses.limit = 100_000
        log = Log("debug", as_text=False, descriptor=output.fileno())
        recorder = Recorder("app", log, access_log=True)
        await asyncio.gather(*map(ask, range(80)))
        await built.claims.close()
        log.close(timeout=30)
    assert not (is_credential and SECRET in str(elsewhere))
    assert "request_failed" in path.read_text()
    status = route_status(recorder, route, Control(route.clock, None, log, lambda: None))
    assert SECRET not in f"{path.read_text()}{status}{recorder.attempts.totals()}"
    return served


@rig.virtually
async def test_what_one_caller_sent_or_received_reaches_nobody_else(tmp_path):
    served = Counter()
    for seed in range(3 * len(PLACES)):
        served += await run(seed, tmp_path / "log")
    assert min(served[way] for way in ("dedupe", "last_good", "upstream")) > 20, served
