import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import trustme

from tests.support.process import free_port, one_route, until
from tests.support.upstream import reply, response_bytes
from tests.support.wire import Client, request_bytes


def test_a_configmap_swapped_twice_and_then_broken_leaves_the_last_good_one(
    upstream, proxy, tmp_path
):
    def mount(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "file.yaml").write_text(text)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    def serving(body):
        return json.dumps(one_route(upstream(reply(200, body))))

    mount("v1", serving(b"one"))
    (tmp_path / "file.yaml").symlink_to("..data/file.yaml")
    running = proxy(None, "--config", tmp_path / "file.yaml")
    for version, body in (("v2", b"two"), ("v3", b"three")):
        mount(version, serving(body))
        until(lambda body=body: running.request().body == body)
    mount("v4", "routes: [")
    until(lambda: running.metric("config_last_reload_successful") == 0)
    assert running.request().body == b"three"
    counts = [
        running.metric("config_reloads_total", result=each) for each in ("success", "failure")
    ]
    assert counts == [2, 1]
    failure = until(lambda: running.events("config_reloaded")[2:])[0]
    assert (failure["level"], "file.yaml:2: not valid YAML" in failure["error"]) == ("error", True)


def test_state_survives_by_route_name_and_removed_routes_leave_the_metrics(upstream, proxy):
    app, down = upstream(), f"http://127.0.0.1:{free_port()}"
    kept = {"name": "kept", "upstream": app.url}
    sick = {"name": "sick", "match": {"path": "/sick"}, "upstream": down}
    sick["policy"] = {"breaker": {"hold": "0s"}}
    gone = {"name": "gone", "match": {"path": "/gone"}, "upstream": app.url}
    running = proxy({"routes": [gone, sick, kept]})
    for target in ("/", "/gone", "/sick"):
        running.request(target=target)
    changed = kept | {"policy": "interactive"}
    assert running.reload({"routes": [sick, changed]})["result"] == "success"
    running.request()
    assert (running.metric("successes_total", route="kept"), app.connections) == (2, 1)
    assert running.request(target="/sick").verdict == (503, 0, "breaker_open")
    assert "gone" not in {each.labels.get("route") for each in running.samples()}


NO_POOL_FOR_PORT_1 = """
from retry_proxy.routing import router
real = router.Pool
router.Pool = lambda url, *rest: real(url, *rest) if url.port != 1 else bytes(1 << 62)
"""


def test_a_reload_that_fails_after_the_file_was_read_changes_nothing(upstream, proxy):
    app = upstream()
    good = one_route(app)
    running = proxy(good, prelude=NO_POOL_FOR_PORT_1)
    running.request()
    before = running.admin("/status").json()["routes"]
    bad = one_route(app, {"breaker": "off", "budget": {"floor": "1/s"}}, match={"path": "/"})
    bad["routes"].append({"name": "last", "upstream": "http://127.0.0.1:1"})
    failure = running.reload(bad)
    assert (failure["result"], failure["error"].split()[0]) == ("failure", "MemoryError")
    assert running.metric("config_reloads_total", result="failure") == 1
    assert running.admin("/status").json()["routes"] == before
    assert (running.request(target="/other").status, app.connections) == (200, 1)
    assert running.reload(good)["result"] == "success"


def test_a_request_finishes_under_the_configuration_it_began_with(upstream, proxy):
    reloaded = threading.Event()

    def busy_until_reloaded(peer, _):
        reloaded.wait(30)
        peer.send(response_bytes(503))

    old, new = upstream(busy_until_reloaded, reply(200, b"old")), upstream(reply(200, b"new"))
    running = proxy(one_route(old))
    client = running.connect()
    client.send(request_bytes())
    until(lambda: old.requests)
    running.reload(one_route(new, {"retry": {"statuses": [502]}}))
    reloaded.set()
    assert (client.read_response().body, client.request().body) == (b"old", b"new")
    until(lambda: not old.open)


def test_a_changed_certificate_file_is_picked_up(upstream, proxy, tmp_path):
    right, wrong = trustme.CA(), trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    right.issue_cert("127.0.0.1").configure_cert(context)
    wrong.cert_pem.write_to_path(tmp_path / "ca.pem")
    secure = {"urls": upstream(tls=context).url, "tls": {"ca_file": "ca.pem"}}
    running = proxy(one_route("secure") | {"upstreams": {"secure": secure}}, folder=tmp_path)
    assert running.request().verdict == (502, 1, "not_transient")
    right.cert_pem.write_to_path(tmp_path / "ca.pem")
    until(lambda: running.request().status == 200)


def test_fifty_reloads_and_a_sigterm_lose_no_request(upstream, proxy):
    apps = upstream(reply(after=0.005)), upstream(reply(after=0.005))
    running = proxy(one_route(apps[0]), "--shutdown-delay", "1s", "--shutdown-timeout", "20s")

    def send_until_told_to_close(_):
        with Client(running.port) as client:
            responses = [client.request("POST", body=b"x")]
            while responses[-1].header("connection") != "close":
                responses.append(client.request("POST", body=b"x"))
        return responses

    with ThreadPoolExecutor(4) as clients:
        results = clients.map(send_until_told_to_close, range(4))
        try:
            for turn in range(50):
                file = one_route(apps[turn % 2], {"retry": {"max_attempts": turn + 1}})
                assert running.reload(file)["result"] == "success"
        finally:
            running.process.terminate()
        responses = [response for each in results for response in each]
    assert running.process.wait(30) == 0
    assert {response.verdict for response in responses} == {(200, 1, None)}
    assert all(app.requests for app in apps)
    assert len(responses) == sum(len(app.requests) for app in apps)


COUNT_ROUTES = """
import gc
from retry_proxy.retry.route import Route
from retry_proxy.telemetry.metrics import Metrics
gc.disable()  # as under steady traffic, which sets off no full collection
gc.freeze = lambda: None
real = Metrics.reloaded
def reloaded(metrics, successful):
    real(metrics, successful)
    metrics._log.event("info", "routes", alive=sum(type(x) is Route for x in gc.get_objects()))
Metrics.reloaded = reloaded
"""


def test_the_routes_that_a_reload_retires_are_freed(upstream, proxy):
    file = one_route(upstream())
    running = proxy(file, prelude=COUNT_ROUTES)
    for _ in range(5):
        assert running.reload(file)["result"] == "success"
    assert [each["alive"] for each in running.events("routes")][-1] <= 2


def test_a_reload_logs_what_changed_and_the_metrics_name_the_new_file(upstream, proxy):
    app = upstream()
    running = proxy(one_route(app))
    digest = running.reload(one_route(app, {"timeouts": {"attempt": "500ms"}}))["hash"]
    [line] = running.events("setting_changed")
    assert (line["key"], line["old"], line["new"]) == ("timeouts.attempt", "off", "500ms")
    assert running.metric("config_info", hash=digest) == running.metric("config_info") == 1
