"""Several servers behind one name, for the real process and the real `getaddrinfo`."""

import threading
from collections import Counter
from random import Random

import pytest

from tests.http2 import grpc_server
from tests.support.process import free_port, one_route, until
from tests.support.upstream import hang_up, reply
from tests.support.wire import request_bytes
from tests.tools.peers.names import NAME, HostsFile, loopback, needs_hosts_file

pytestmark = needs_hosts_file


@pytest.fixture
def start(upstream, proxy, tmp_path):
    """One replica for each step. One whose step is None refuses connections."""

    def start(*steps, tls=None, keys=(), others=()):
        port, hosts = free_port(), [*map(loopback, range(len(steps)))]
        pairs = zip(hosts, steps, strict=True)
        apps = [step and upstream(step, host=host, port=port, tls=tls) for host, step in pairs]
        url, names = (
            f"http{'s' * bool(tls)}://{NAME}:{port}",
            HostsFile(tmp_path, [*others, *hosts]),
        )
        file = one_route("app", preserve_host=False) | {
            "upstreams": {"app": {"urls": url, **dict(keys)}}
        }
        running = proxy(file, env=names.env, fresh=True)
        running.config, running.names = file, names
        return running, apps

    return start


def statuses(running, count, method="GET", body=None):
    client = running.connect()
    return Counter(client.request(method, body=body).status for _ in range(count))


def addresses(running):
    (url,) = running.admin("/status").json()["routes"][0]["urls"]
    return {each["address"]: each["breaker"] for each in url["addresses"]}


def test_each_address_gets_a_share_under_the_names_host_and_certificate(start, authority):
    trust = {"tls": {"ca_file": authority.file}}
    running, apps = start(reply(), reply(), reply(), tls=authority.server(NAME), keys=trust)
    assert statuses(running, 300) == {200: 300}
    assert min(len(app.requests) for app in apps) > 10  # a busy machine makes some look slow
    assert {each.header("host") for app in apps for each in app.requests} == {
        f"{NAME}:{apps[0].port}"
    }


def test_with_first_one_address_gets_everything(start):
    running, apps = start(reply(), reply(), keys={"addresses": "first"})
    assert statuses(running, 20) == {200: 20}
    assert (sorted(len(app.requests) for app in apps), addresses(running)) == ([0, 20], {})


def test_a_retry_goes_to_another_address(start):
    running, (sick, _) = start(reply(503), reply())
    assert statuses(running, 100) == {200: 100}
    assert 0 < len(sick.requests) == running.metric("attempts_total", kind="retry")


def test_a_post_passes_dead_addresses_whole_and_runs_once(start):
    running, (*_, app) = start(*[None] * 9, hang_up())
    body = Random(1).randbytes(300_000)
    assert running.request("POST", body=body).verdict == (502, 1, "not_idempotent")
    assert [each.body for each in app.requests] == [body]


def test_a_dead_address_shows_in_the_log_the_status_and_the_gauge_and_across_a_reload(start):
    running, (_, app) = start(None, reply())
    assert statuses(running, 30) == {200: 30}
    assert until(lambda: running.events("breaker_changed"))[0]["address"] == loopback(0)
    running.config["routes"][0]["policy"] = "interactive"
    assert running.reload(running.config)["result"] == "success"
    assert [state == "closed" for state in addresses(running).values()] == [False, True]
    assert (running.metric("endpoints", state="closed"), running.metric("endpoints")) == (1, 2)
    assert (statuses(running, 5), app.connections) == ({200: 5}, 1)


def test_an_address_that_has_gone_finishes_its_request_and_loses_its_connection(start, upstream):
    has_gone = threading.Event()
    running, (old,) = start(lambda *request: has_gone.wait(30) and reply()(*request))
    new = upstream(host=loopback(1), port=old.port)
    (client := running.connect()).send(request_bytes("POST"))
    until(lambda: old.requests)
    running.names.publish([loopback(1)])
    until(lambda: [*addresses(running)] == [loopback(1)])
    has_gone.set()
    assert (statuses(running, 5), client.read_response().status) == ({200: 5}, 200)
    assert (len(old.requests), len(new.requests)) == (1, 5)
    until(lambda: not old.open, timeout=10)


def test_the_family_that_refuses_is_left_out(start):
    running, _ = start(reply(), reply(), others=["::1"])
    assert statuses(running, 3) == {200: 3}
    assert [*addresses(running)] == [loopback(0), loopback(1)]


def test_probe_every_takes_out_an_address_that_no_request_has_met(start):
    keys = {"probe_path": "/ready", "probe_every": "100ms"}
    running, (sick, _) = start(reply(503), reply(), keys=keys)
    until(lambda: addresses(running).get(loopback(0)) in ("holding", "open"))
    assert statuses(running, 20, "POST") == {200: 20}
    assert {each.target for each in sick.requests} == {"/ready"}


def test_grpc_calls_are_shared_among_addresses_and_pass_a_dead_one(start, cleanup):
    running, _ = start(None, None, None)
    port, served = int(running.config["upstreams"]["app"]["urls"].rpartition(":")[2]), Counter()
    for host in map(loopback, range(2)):
        server = grpc_server.Server(port, lambda _, host=host: served.update([host]), host=host)
        cleanup.enter_context(server)
    work = cleanup.enter_context(grpc_server.channel(running.port)).unary_unary("/t.T/Work")
    for _ in range(100):
        work(b"", timeout=20)
    assert (served.total(), len(served), running.metric("attempts_total")) == (100, 2, 100)


# libnss-wrapper cannot hold so many.
LISTING = """
from retry_proxy.net import dialer
async def look_up(_): return {}
dialer._look_up = look_up
"""


def test_a_thousand_addresses_add_no_series(upstream, proxy):
    app, series = upstream(host=loopback(0), port=free_port()), set()
    for count in (3, 1000):
        listing = LISTING.format([*map(loopback, range(count))])
        running = proxy(one_route(f"http://{NAME}:{app.port}"), prelude=listing)
        assert (statuses(running, 3), running.metric("endpoints")) == ({200: 3}, count)
        series.add(len(running.samples()))
    assert len(series) == 1


def test_slow_uploads_do_not_look_like_a_hang(upstream, proxy):
    first, second = upstream(), upstream()
    file = one_route("app")
    file["upstreams"] = {"app": {"urls": [first.url, second.url], "balance": "failover"}}
    quick = "from retry_proxy.protection import latency; latency.HUNG_AFTER = 0"
    running = proxy(file, prelude=quick)
    for _ in range(6):
        running.connect().send(request_bytes("POST", body=bytes(200_000))[:1000])
    until(lambda: len(first.requests) == 6)
    assert (running.request().status, second.requests) == (200, [])
