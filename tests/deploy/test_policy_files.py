"""The policy files of Compose and Kubernetes, and the runbook's advice, in the real process."""

import asyncio
import queue
import subprocess
import time

import pytest
import yaml

from retry_proxy.config.schema import LimitsSection
from tests.deploy.files import DEPLOY, POLICY, read_yaml
from tests.support.process import ROOT, cli, free_port, until
from tests.support.upstream import hang_up, reply
from tests.support.wire import Client, request_bytes

WORKERS, WORK, PATIENCE = 4, 0.2, 1.0
TOKEN = {"RETRY_PROXY_ADMIN_TOKEN": "an-admin-token-of-some-length"}


@pytest.fixture
def sidecar(proxy):
    """Runs the sidecar's policy on loopback. `.inbound` is the port for calls to the app."""

    def start(app, orders=None):
        port = free_port()
        text = POLICY.read_text().replace("*:7080", str(port))
        file = yaml.safe_load(text.replace("http://orders:8080", (orders or app).url))
        running = proxy(file, env={"APP_URL": app.url} | TOKEN)
        running.inbound = port
        return running

    return start


def call(port, target="/", headers=()):
    with Client(port) as client:
        return client.request("GET", target, headers)


def calling_out(port):
    """An app whose response is what `orders` told it."""
    return lambda peer, request: reply(body=call(port, "/orders/7").body)(peer, request)


def test_one_proxy_serves_both_directions_and_keeps_them_apart(upstream, sidecar):
    assert cli("check", "--strict", POLICY).returncode == 0
    app, orders = upstream(), upstream(reply(503), reply(body=b"seven"))
    running = sidecar(app, orders)
    app.script = [calling_out(running.port)]
    claims = {"Host": "shop.example", "X-Forwarded-For": "10.0.0.1"}
    assert call(running.inbound, "/orders/mine", claims).body == b"seven"
    (received,) = app.requests
    assert (received.target, received.header("host")) == ("/orders/mine", "shop.example")
    assert received.header("x-forwarded-for") == "127.0.0.1"
    assert [each.target for each in orders.requests] == ["/7", "/7"]
    assert call(running.port).verdict == (404, 0, "no_route")
    until(lambda: running.metric("successes_total") == 2)
    assert running.metric("successes_total", route="inbound", via="first") == 1
    assert running.metric("successes_total", route="orders", via="retry") == 1


def test_after_the_pre_stop_hook_callers_must_reconnect_and_the_app_can_call_out(upstream, sidecar):
    app = upstream()
    running = sidecar(app, upstream(reply(body=b"seven")))
    app.script = [calling_out(running.port)]
    pod = read_yaml(DEPLOY / "kubernetes" / "sidecar" / "sidecar.yaml")["spec"]["template"]["spec"]
    *shell, command = pod["initContainers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    with Client(running.inbound) as idle:
        assert idle.request("GET", "/").header("connection") is None
        subprocess.run([*shell, f"{command.removesuffix(' 1')} {running.process.pid}"], check=True)
        assert idle.is_closed()
    assert running.admin("/readyz").status == 503
    late = call(running.inbound)
    assert (late.body, late.header("connection")) == (b"seven", "close")


def test_composes_fallback_answers_a_read_but_no_write(proxy):
    file = read_yaml(DEPLOY / "compose" / "retry-proxy.yaml")
    file["upstreams"]["app"]["urls"] = f"http://127.0.0.1:{free_port()}"
    running = proxy(
        file | {"policies": {"default": {"retry": {"max_attempts": 1}, "breaker": "off"}}}
    )
    assert running.request("GET", "/catalog").json() == {"items": []}
    for method in "POST", "PUT", "DELETE":
        assert running.request(method, "/catalog", body=b"x").status == 502


@pytest.mark.parametrize(
    ("step", "status", "attempts"),
    [(reply(502), 502, 1), (reply(503), 503, 1), (hang_up(), 502, 2)],
)
def test_the_inbound_proxy_relays_the_apps_errors_and_retries_a_dead_worker_once(
    upstream, sidecar, step, status, attempts
):
    app = upstream(step)
    assert (call(sidecar(app).inbound).status, len(app.requests)) == (status, attempts)


def test_the_inbound_proxy_outwaits_an_ingress_that_keeps_idle_connections_for_ten_minutes():
    file = read_yaml(POLICY)
    assert LimitsSection(client_idle=file["limits"]["client_idle"]).client_idle > 600


def busy_app():
    """A few workers, who take requests in order and finish each even if its client has left."""
    free = queue.SimpleQueue()
    free.put([0.0] * WORKERS)

    def step(peer, request):
        times, now = sorted(free.get()), time.monotonic()
        done = max(now, times[0]) + WORK
        free.put([done, *times[1:]])
        return reply(after=done - now)(peer, request)

    return step


async def overload(port, seconds=5):
    """Offers twice what the app can do, and counts the successes."""

    async def call(delay):
        await asyncio.sleep(delay)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(request_bytes("GET", "/"))
            return b" 200 " in await asyncio.wait_for(reader.readline(), PATIENCE)
        except TimeoutError:
            return False
        finally:
            writer.close()

    rate = 2 * WORKERS / WORK
    return sum(await asyncio.gather(*(call(n / rate) for n in range(int(rate * seconds)))))


def test_the_runbooks_limit_on_concurrency_helps_an_overloaded_app(upstream, sidecar):
    assert "`--concurrency N`" in (ROOT / "docs" / "alerts.md").read_text()
    plain, advised = (sidecar(upstream(busy_app())) for _ in range(2))
    cure = "inbound", "--concurrency", WORKERS, "--admin-listen", advised.admin_port
    assert cli("control", *cure, env=TOKEN).returncode == 0
    ports = plain.inbound, advised.inbound

    async def both():
        return await asyncio.gather(*map(overload, ports))

    before, after = asyncio.run(both())
    print(f"successes: {before} without the limit, {after} with it")
    assert after > 1.5 * before
