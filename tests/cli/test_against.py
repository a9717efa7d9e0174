"""`check --against`. tests/tools/against sets its verdicts beside reality."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from retry_proxy.config.effective import differences, flatten
from retry_proxy.config.load import load_file
from retry_proxy.config.references import recipes
from retry_proxy.simulator.replay import judge
from tests.support.process import ROOT, cli, free_port, one_route
from tests.support.upstream import reply

OK, SLOW = ("ok", 200, 0.03), ("ok", 200, 0.7)
FAULT, CUT_OFF = ("status", 503, 0.03), ("timeout", 0, 0.5)


def attempt(time):
    return {"timeouts": {"attempt": time}}


def minute(fates, rate=10, method="GET", repeatable_by="method", succeeds=True, addresses=()):
    """A route's part of `/status?history`: each second, its attempts meet these fates."""
    ending = [200, "first", None] if succeeds else [503, None, "attempts_exhausted"]
    seconds = range(59, -1, -1)
    return {
        "urls": [{"url": "u", "fallback": False, "addresses": addresses}],
        "requests": [[at, [method, repeatable_by, *ending], rate, [0.03]] for at in seconds],
        "attempts": [
            [at, ["u", "first", result, status], max(1, rate // len(fates)), [took]]
            for at in seconds
            for result, status, took in fates
        ],
    }


@pytest.fixture
def verdict(tmp_path):
    def settings(policy):
        policy = dict(policy)
        upstream = {"urls": "http://app", "throttle": policy.pop("throttle", None)}
        route = {"name": "app", "upstream": "it", "policy": policy}
        (tmp_path / "file").write_text(json.dumps({"upstreams": {"it": upstream}, "routes": route}))
        return flatten(load_file(tmp_path / "file"), 0)

    def verdict(live, old, new, shares_upstream=False):
        said, why, _ = judge(
            live | {"settings": settings(old)}, settings(new), 300, shares_upstream
        )
        return f"{said}: {why}"

    return verdict


FLAKY, ONCE = [OK] * 9 + [FAULT], {"retry": {"max_attempts": 1}}
HONOR = {"retry": {"idempotency_key": "honor"}}
BY_BODY = {"retry": {"rules": [{"when": {"statuses": [200], "body": "busy"}}]}}


@pytest.mark.parametrize(
    ("live", "old", "new", "said"),
    [
        (minute([SLOW]), {}, attempt("690ms"), "worse: less success"),
        (minute([SLOW]), {}, attempt("710ms"), "fine"),
        (minute(FLAKY), {}, ONCE, "worse: less success"),
        (minute([OK]), {}, ONCE, "fine"),
        (minute(FLAKY, 10, "POST", "key"), HONOR, {}, "worse: less success"),
        (minute(FLAKY), {}, {"retry": {"backoff": "5s"}}, "worse: more waiting"),
        (minute([OK]), {}, {"hedge": {"after": "5ms"}}, "worse: more load"),
        # Only a small share of these requests is simulated.
        (minute(FLAKY, 5000), {}, {"budget": {"ratio": "1%"}}, "worse: less success"),
        (minute(FLAKY, 5000), {}, {"budget": {"ratio": "30%"}}, "fine"),
        (minute([OK], 500), {}, {"throttle": {"concurrency": 10}}, "worse: more waiting"),
        (minute([OK], 500), {}, {"throttle": {"concurrency": 30}}, "fine"),
        # What cannot be known is never called fine.
        (minute([OK], 1), {}, ONCE, "unknown: too little traffic"),
        (minute([OK] * 9 + [CUT_OFF]), attempt("500ms"), {}, "unknown: worse, as shown, if"),
        (minute([OK] * 19 + [SLOW], 20), {}, attempt("200ms"), "unknown: worse, as shown, if"),
        (minute([OK]), {}, {"pause": "on"}, "unknown: the simulator cannot follow pause"),
        (minute([OK]), {}, BY_BODY, "unknown: the simulator cannot follow retry.rules"),
        (minute([OK], addresses="ab"), {}, {"breaker": "off"}, "unknown: the simulator cannot"),
        (minute([OK], succeeds=False), {}, ONCE, "unknown: in fact 0.0% succeed"),
    ],
)
def test_the_verdict(verdict, live, old, new, said):
    assert verdict(live, old, new).startswith(said)


def test_a_throttle_that_other_routes_load_too_is_unknown(verdict):
    said = verdict(minute([OK]), {}, {"throttle": {"rate": "100/s"}}, shares_upstream=True)
    assert said.startswith("unknown: the simulator cannot follow throttle")


@pytest.mark.parametrize(
    "file", [*recipes().values(), *ROOT.glob("config/*.yaml")], ids=lambda it: it.name
)
def test_every_route_that_we_ship_can_be_rebuilt_from_its_public_settings(file):
    config = load_file(file)
    for index in range(len(config.file.routes)):
        settings = json.loads(json.dumps(flatten(config, index)))
        assert judge(minute([OK]) | {"settings": settings}, settings, 20, False)[0] == "fine"


def test_a_live_proxy_needs_no_token_and_gives_away_no_secret(upstream, proxy, tmp_path):
    def file(policy, *others):
        app = one_route(url, policy, request_headers={"set": {"X-Key": "s3cret"}})
        idle = ({"name": name, "match": {"prefix": "/idle"}, "upstream": url} for name in others)
        return app | {"routes": [*idle, *app["routes"]]}

    def check(policy, *flags, above="added"):
        (tmp_path / "new").write_text(json.dumps(file(policy, above)) + "  # check: allow")
        return cli("check", tmp_path / "new", "--against", running.admin_port, *flags)

    url = upstream(*[reply(503), reply(), reply(), reply()] * 100).url + "/s3cret"
    running = proxy(file({}, "gone"), env={"RETRY_PROXY_ADMIN_TOKEN": "s3cret-token"})
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda _: running.request(target="/s3cret"), range(120)))
    running.request("S3CRET")
    assert b"s3cret" not in running.admin("/status?history").body.lower()

    worse = check(ONCE)
    added, app, change, *_, gone = worse.stdout.splitlines()[1:]
    assert (worse.returncode, added, gone) == (
        1,
        "added  unknown: new route",
        "gone  unknown: removed",
    )
    assert app.startswith("app  WORSE: less success")
    assert change == "  retry.max_attempts 4 -> 1"
    same = check({}, "--json", "--strict", above="gone")
    verdicts = [each["verdict"] for each in json.loads(same.stdout)["against"]]
    assert (same.returncode, verdicts) == (0, ["unchanged", "unchanged"])
    # A new route may take the requests of those below it.
    assert "app  unknown: the routes above it" in (below := check({})).stdout
    assert (below.returncode, check({}, "--strict").returncode) == (0, 1)


@pytest.mark.parametrize(("fate", "success"), [(FAULT, 0.95), (("connect", 0, 0.001), 1)])
def test_the_urls_keep_their_weights_and_a_refused_post_is_not_repeated(tmp_path, fate, success):
    urls = [{"url": "http://a", "weight": 19}, {"url": "http://b", "weight": 1}]
    route = {"name": "app", "upstream": "it", "policy": {"breaker": "off"}}
    (tmp_path / "file").write_text(
        json.dumps({"upstreams": {"it": {"urls": urls}}, "routes": route})
    )
    settings = json.loads(json.dumps(flatten(load_file(tmp_path / "file"), 0)))
    live = minute([OK], 10, "POST", None) | {"settings": settings}
    live["urls"].append({"url": "v", "fallback": False, "addresses": ()})
    live["attempts"] += [[at, ["v", "first", *fate[:2]], 1, fate[2:]] for at in range(59, -1, -1)]
    figures = judge(live, settings, 600, False)[2].figures["now"]
    assert (figures["success"], figures["posts_repeated"]) == (pytest.approx(success, abs=0.01), 0)


def test_a_section_that_is_switched_on_shows_only_its_own_keys():
    changes = differences({"throttle": "off"}, {"throttle.rate": "1/s"})
    assert changes == [("throttle.rate", "unset", "1/s")]


def test_a_proxy_that_cannot_be_reached_is_not_taken_for_a_verdict():
    done = cli("check", ROOT / "config" / "minimal.yaml", "--against", free_port())
    assert done.returncode == 2
    assert done.stderr.startswith("--against: cannot reach 127.0.0.1:")


@pytest.mark.parametrize("form", ['"${URL}"', '["${URL}"]', '{upstream: "${URL}"}'])
def test_every_form_of_a_fallback_keeps_its_variable_secret(form, tmp_path, monkeypatch):
    monkeypatch.setenv("URL", "https://s3cret.test")
    (tmp_path / "file").write_text(f"routes: [{{name: a, upstream: 'a:1', fallback: {form}}}]")
    settings = flatten(load_file(tmp_path / "file"), 0)
    assert "${URL}" in str(settings["fallback.upstream"])
    assert "s3cret" not in str(settings)
