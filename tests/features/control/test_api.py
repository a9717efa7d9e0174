"""The control calls, `control` and `status`, against a real proxy."""

import json
import signal
import threading

import pytest

from tests.support.launch import launch
from tests.support.process import Proxy, cli, free_port, one_route, until
from tests.support.store import Server
from tests.support.upstream import hang, reply
from tests.support.wire import Client, request_bytes

TOKEN = "s3cret-t0ken"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
ODD = "a/b c%é"
OFF = {"retries": "off"}


def routes(app, *names, **keys):
    return {
        "routes": [
            {"name": n, "match": {"prefix": f"/{i}"}, "upstream": app, **keys}
            for i, n in enumerate(names)
        ]
    }


def call(running, method, target, body=None, headers=BEARER):
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    with Client(running.admin_port) as client:
        return client.request(method, target, headers, data)


def status(running):
    return {route["name"]: route for route in running.admin("/status").json()["routes"]}


def overrides(running):
    return {
        name: {control: each["value"] for control, each in route["overrides"].items()}
        for name, route in status(running).items()
    }


def command(running, *arguments, token=TOKEN):
    env = {"RETRY_PROXY_ADMIN_LISTEN": f"*:{running.admin_port}", "RETRY_PROXY_ADMIN_TOKEN": token}
    done = cli(*arguments, env=env)
    assert TOKEN not in done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def module_proxy(tmp_path_factory):
    file = routes("unix:/nonexistent", "orders", ODD)
    with Proxy(file, tmp_path_factory.mktemp("control"), "--admin-token", TOKEN) as running:
        yield running
    assert TOKEN not in json.dumps(running.logs)


@pytest.fixture
def steered(module_proxy):
    yield module_proxy
    call(module_proxy, "DELETE", "/control")


def test_without_a_token_the_listener_is_read_only(proxy):
    running = proxy(routes("unix:/nonexistent", "orders"))
    for method, target in [("PUT", "/control"), ("DELETE", "/control/x"), ("DELETE", "/pauses")]:
        refusal = call(running, method, target, OFF, {"Authorization": "Bearer "})
        assert (refusal.status, "read-only" in refusal.json()["error"]) == (403, True)
    assert overrides(running) == {"orders": {}}


@pytest.mark.parametrize("given", ["", "Bearer", "Bearer s3cret", f"Basic {TOKEN}", "Bearer é"])
def test_a_wrong_token_changes_nothing_and_learns_of_no_route(steered, given):
    for target in ("/control", "/control/nosuch"):
        refusal = call(steered, "PUT", target, OFF, {"Authorization": given})
        assert (refusal.status, refusal.header("www-authenticate")) == (401, "Bearer")
    assert not any(overrides(steered).values())


@pytest.mark.parametrize(
    ("target", "body", "code", "cause"),
    [
        ("/control/order", OFF, 404, "orders"),
        ("/control/", OFF, 404, "no such route"),
        ("/control?fleet=true", OFF, 409, "no store"),
        (f"/control?token={TOKEN}", OFF, 400, "only parameter"),
        ("/control", b"retries=off", 400, "not JSON"),
        ("/control", b"\xff", 400, "not JSON"),
        pytest.param("/control", b"[" * 4000, 400, "not JSON", id="deep"),
        pytest.param("/control", b" " * 5000, 413, "too large", id="large"),
        ("/control", [], 400, "not a JSON object"),
        ("/control", {"for": "1m"}, 400, "overrides nothing"),
        ("/control", OFF | {"braker": "open"}, 400, "breaker"),
        ("/control", OFF | {"breaker": ["open"]}, 400, '"open" or "closed"'),
        ("/control", {"retries": "on"}, 400, "use DELETE"),
        *(("/control", {"concurrency": each}, 400, "a number") for each in (0, False, 1.5, "x")),
        *(("/control", {"attempt_timeout": each}, 400, "a time") for each in (5, "0s", None)),
        *(("/control", OFF | {"for": each}, 400, "for is") for each in (10, "0s", "9999h", None)),
    ],
)
def test_a_bad_call_names_its_cause_and_changes_nothing(steered, target, body, code, cause):
    refusal = call(steered, "PUT", target, body)
    assert refusal.status == code
    assert cause in refusal.json()["error"]
    assert TOKEN.encode() not in refusal.body
    assert not any(overrides(steered).values())


def test_overrides_of_all_routes_and_of_one_add_up(steered):
    assert command(steered, "control", "--retries", "off").returncode == 0
    done = command(steered, "control", ODD, "--breaker", "open", "--for", "1h")
    assert done.stdout.startswith(f"{ODD}: retries off until 20")
    assert overrides(steered) == {"orders": OFF, ODD: OFF | {"breaker": "open"}}
    assert steered.metric("override_active", route=ODD) == 2
    assert steered.request("GET", "/1").verdict == (503, 0, "breaker_open")
    assert "forced" in command(steered, "status").stdout
    assert command(steered, "control", ODD, "--end").stdout == f"{ODD}: no overrides\n"
    assert overrides(steered) == {"orders": OFF, ODD: {}}
    call(steered, "DELETE", "/control")
    assert steered.metric("override_active") == 0


def test_a_short_override_of_all_routes_leaves_a_longer_one_of_one_route(steered):
    call(steered, "PUT", "/control/orders", {"breaker": "open", "for": "2h"})
    reply = call(steered, "PUT", "/control", {"breaker": "closed", "for": "50ms"}).json()
    assert {each["overrides"]["breaker"]["value"] for each in reply["routes"]} == {"closed"}
    until(lambda: overrides(steered) == {"orders": {"breaker": "open"}, ODD: {}})


def test_an_override_ends_by_itself_and_each_change_is_logged(steered):
    call(steered, "PUT", "/control/orders", {"breaker": "closed", "for": "50ms"})

    def changes():
        lines = steered.events("control_changed")
        return [(each["value"], each["source"]) for each in lines if each.get("route") == "orders"]

    until(lambda: changes()[-2:] == [("closed", "call"), ("ended", "expiry")])
    assert steered.metric("override_active") == 0


def test_retries_off_reaches_a_waiting_request_and_routes_that_a_reload_adds(upstream, proxy):
    app, policy = upstream(reply(503, b"busy")).url, {"retry": {"backoff": {"delays": "50s"}}}
    running = proxy(routes(app, "old", policy=policy), "--admin-token", TOKEN)
    client = running.connect()
    client.send(request_bytes("GET", "/0"))
    until(lambda: running.metric("requests_waiting", cause="backoff"))
    call(running, "PUT", "/control", OFF)
    response = client.read_response()
    assert (response.verdict, response.body) == ((503, 1, "disabled"), b"busy")
    running.reload(routes(app, "old", "new"))
    assert {running.request("GET", f"/{n}").verdict for n in (0, 1)} == {(503, 1, "disabled")}


def test_a_timeout_is_one_routes_and_a_concurrency_is_its_upstreams(upstream, proxy):
    free = threading.Event()

    def slow(connection, request):
        free.wait(20)
        return reply(200)(connection, request)

    url = upstream(slow).url
    file = routes("app", "a", "b", policy="none") | {"upstreams": {"app": {"urls": url}}}
    file["routes"] += routes(url, "", "", "c", "d")["routes"][2:]
    running = proxy(file, "--admin-token", TOKEN)
    done = command(running, "control", "a", "--attempt-timeout", "0.05s", "--concurrency", "1")
    assert done.stdout.startswith("a: attempt_timeout 50ms until")
    assert running.request("GET", "/0").status == 504
    for name in "cd":
        call(running, "PUT", f"/control/{name}", {"concurrency": 1})
    clients = [running.connect() for _ in range(5)]
    for client, target in zip(clients, ("/1", "/1", "/2", "/2", "/3"), strict=True):
        client.send(request_bytes("GET", target))
    until(lambda: running.metric("requests_in_flight") == 5)
    assert [running.metric("requests_waiting", route=name) for name in "bcd"] == [1, 1, 0]
    free.set()
    assert {client.read_response().status for client in clients} == {200}


def test_a_pause_shows_its_end_and_can_be_lifted(upstream, proxy):
    app = upstream(reply(429, headers={"Retry-After": "3000"}), reply(200))
    running = proxy(one_route(app, {"pause": "on"}), "--admin-token", TOKEN)
    running.request()
    assert running.request().verdict == (429, 0, "retry_after")
    (route,) = status(running).values()
    assert f"paused until {route['paused_until']}" in command(running, "status").stdout
    assert command(running, "control", "--lift-pauses").returncode == 0
    assert running.request().status == 200


def test_status_tells_of_failures_and_hangs_behind_a_closed_breaker(upstream, proxy):
    running = proxy(one_route(upstream(reply(200), *[reply(500)] * 3, hang())))
    for _ in range(4):
        running.request()
    running.connect().send(request_bytes())
    until(lambda: running.metric("requests_in_flight"))
    (route,) = status(running).values()
    recent = {"seconds": 60, "requests": 4, "success_rate": 0.25, "reasons": {"not_transient": 3}}
    assert (route["recent"], route["urls"][0]["breaker"]) == (recent, "closed")
    assert route["oldest_in_flight_seconds"] >= 0
    _, row, _, remark = command(running, "status").stdout.splitlines()
    assert row.split()[2:4] == ["25.0%", "0.00"]
    assert remark == "  failed in the last minute: 3 not_transient"


def test_watch_draws_until_it_is_interrupted(steered):
    address = f"127.0.0.1:{steered.admin_port}"
    with launch(["status", "--watch", "--admin-listen", address]) as process:
        assert process.stdout.readline().startswith("route")
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, "")


def test_a_token_file_is_read_as_it_was_saved_and_again_at_each_call(proxy, tmp_path):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbffirst\r\n")
    running = proxy(routes("unix:/nonexistent", "orders"), "--admin-token-file", file)
    assert command(running, "control", "--end", "--admin-token-file", file).returncode == 0
    file.write_text(TOKEN)
    assert command(running, "control", "--end", token="first").returncode == 1
    assert call(running, "DELETE", "/control").status == 200
    file.write_text("")
    assert call(running, "DELETE", "/control", headers={"Authorization": "Bearer "}).status == 403


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["control"], 2, "give overrides"),
        (["control", "--end", "--retries", "off"], 2, "give overrides"),
        (["control", "--end", "--for", "1m"], 2, "length of an override"),
        (["control", "--end", "--admin-token-file", "/nonexistent"], 2, "cannot be read"),
        (["control", "ordres", "--end"], 1, "orders"),
        (["run", "--upstream", "unix:/x", "--admin-token", f"{TOKEN} b"], 2, "ASCII"),
    ],
)
def test_a_mistake_on_the_command_line_gets_a_message(steered, arguments, code, message):
    done = command(steered, *arguments)
    assert (done.returncode, message in done.stderr, done.stdout) == (code, True, "")


def test_the_wrong_address_gets_a_message(steered, upstream):
    other = upstream(reply(200, b"<html>")).url.removeprefix("http://")
    for address, message in [(other, "no admin listener"), (free_port(), "cannot reach")]:
        done = command(steered, "status", "--admin-listen", address)
        assert (done.returncode, message in done.stderr) == (1, True)


@pytest.mark.parametrize("token", ["", "another-token"])
def test_control_says_how_to_give_it_the_token(steered, token):
    done = command(steered, "control", "--end", token=token)
    assert (done.returncode, "set RETRY_PROXY_ADMIN_TOKEN" in done.stderr) == (1, True)


def test_status_says_which_route_makes_up_faults(upstream, proxy):
    file = routes(upstream().url, "rehearsed", "plain")
    file["routes"][0]["inject"] = [{"share": "1%", "status": 503}]
    running = proxy(file)
    assert [each["injects_faults"] for each in status(running).values()] == [True, False]
    *_, remark, last, _ = command(running, "status").stdout.splitlines()
    assert ("inject is on" in remark, last.split()[0]) == (True, "plain")


def test_status_says_whether_the_store_is_up(steered, proxy, cleanup, tmp_path):
    assert steered.admin("/status").json()["store"] is None
    server = cleanup.enter_context(Server(tmp_path / "store"))
    running = proxy(routes("unix:/nonexistent", "orders") | {"store": server.section()})
    up = {"up": True, "members": 1, "error": None}
    until(lambda: running.admin("/status").json()["store"] == up)
    assert "The store is up; proxies in the fleet: 1." in command(running, "status").stdout
    server.kill()
    until(lambda: running.admin("/status").json()["store"]["error"])
    assert "The store is down: " in command(running, "status").stdout
