"""The alerts with their real windows, on made-up series, through `promtool test rules`.

Each series has a sample a minute. "0+60x60" starts at 0 and grows by 60 for 60 minutes.
"""

import json

import pytest

from tests.deploy.files import ALERTS, alert_rules, output_of
from tests.support.process import ROOT


def of_route(name, route="app", instance="a", **labels):
    return of_process(name, instance, route=route, **labels)


def of_process(name, instance="a", **labels):
    pairs = "".join(f', {label}="{value}"' for label, value in labels.items())
    return f'retry_proxy_{name}{{job="retry-proxy", instance="{instance}"{pairs}}}'


def failures(reason, **labels):
    return of_route("final_failures_total", reason=reason, **labels)


def requests(**labels):
    return of_route("request_duration_seconds_count", **labels)


def saved(via):
    return of_route("successes_total", via=via)


def closed(instance="a"):
    return of_route("breaker_state", instance=instance, url="http://app", state="closed")


def claims(result):
    return of_process("store_operations_total", operation="claim", result=result)


def up(job="retry-proxy"):
    return f'up{{job="{job}", instance="a"}}'


FALLBACKS = of_route("fallbacks_total", kind="static")
RELOADED = of_process("config_last_reload_successful")
STORE_UP = of_process("store_up")
HEALTHY = {up(): "1x60", RELOADED: "1x60", closed(): "1x60", requests(): "0+900x60"}
BURST = "0x5 100x54"
ROUTE = {"job": "retry-proxy", "route": "app"}
PROCESS = {"job": "retry-proxy", "instance": "a"}

# What differs from HEALTHY; the alert; the minute by which it fires; its labels; its summary.
FIRING = {
    "a tenth of the requests fail": (
        {requests(): "0+1000x60", failures("attempts_exhausted"): "0+100x60"},
        ("RequestsFailing", 7, ROUTE, "10% of requests on app fail for good."),
    ),
    "the upstream hangs and every client gives up first": (
        {requests(): "0+60x60", failures("client_left"): "0+60x60"},
        ("RequestsFailing", 7, ROUTE, "100% of requests on app fail for good."),
    ),
    "a route with one request a minute always fails": (
        {requests(): "0+1x60", failures("deadline"): "0+1x60"},
        ("RequestsFailing", 9, ROUTE, "100% of requests on app fail for good."),
    ),
    "a fifth of the requests need a retry or a hold": (
        {saved("retry"): "0+90x60", saved("hold"): "0+90x60"},
        ("RetriesHideFailures", 32, ROUTE, "20% of requests on app succeed only with help."),
    ),
    "the budget refuses a retry every minute": (
        {failures("budget"): "0+1x60"},
        ("BudgetSpent", 12, ROUTE, "Requests on app go without a retry: the budget is spent."),
    ),
    "the breaker of one instance in two stays away from closed": (
        {closed("b"): "0x60"},
        (
            "BreakerNotClosed",
            6,
            ROUTE | {"url": "http://app"},
            "1 of the proxies keep app away from http://app.",
        ),
    ),
    "a fallback is served every minute": (
        {FALLBACKS: "0+1x60"},
        ("FallbacksServed", 12, ROUTE, "Clients of app keep getting the fallback."),
    ),
    "a fallback serves half of the requests": (
        {FALLBACKS: "0+450x60", failures("breaker_open"): "0+450x60"},
        ("FallbacksServed", 12, ROUTE, "Clients of app keep getting the fallback."),
    ),
    "a fallback serves all but one request in four minutes": (
        {
            requests(): "0+1x60",
            FALLBACKS: "0+1x60",
            failures("breaker_open"): "0+1x60",
            failures("client_left"): " ".join(f"{count}x3" for count in range(16)),
        },
        ("FallbacksServed", 12, ROUTE, "Clients of app keep getting the fallback."),
    ),
    "a route that has a fallback fails all the same": (
        {FALLBACKS: "0x60", failures("not_idempotent"): "0+90x60"},
        ("RequestsFailing", 7, ROUTE, "10% of requests on app fail for good."),
    ),
    "the store stays away": (
        {STORE_UP: "0x60"},
        ("StoreDown", 3, {"job": "retry-proxy"}, "1 of the proxies cannot use the store."),
    ),
    "the store is up but full": (
        {STORE_UP: "1x60", claims("ok"): "0+60x60", claims("error"): "0+60x60"},
        ("StoreFailing", 12, {"job": "retry-proxy"}, "50% of the calls to the store fail."),
    ),
    "the store evicts keys": (
        {of_process("store_evictions_total"): "0x10 7x50"},
        (
            *("StoreEvicting", 12, {"job": "retry-proxy"}),
            "The store is evicting keys, so a keyed request may run twice.",
        ),
    ),
    "a bad file stays in place": (
        {RELOADED: "0x60"},
        ("ReloadFailed", 3, PROCESS, "a refused its new file, and would not start with it."),
    ),
    "a proxy does not answer": (
        {up(): "0x60"},
        ("Down", 3, PROCESS, "Prometheus cannot scrape a."),
    ),
    "no proxy is discovered": (
        {up(): "_x60"},
        ("Down", 3, {}, "Prometheus cannot scrape any proxy."),
    ),
}

SILENT = {
    "all is well": {},
    "there is no traffic": {requests(): "0x60", failures("budget"): "0x60", FALLBACKS: "0x60"},
    "one request in a hundred fails": {failures("deadline"): "0+9x60"},
    "the only two requests of the hour fail": {
        requests(): "0x5 2x54",
        failures("deadline"): "0x5 2x54",
    },
    "a scanner asks for paths that match no route": {
        requests(route="_unmatched"): "0+900x60",
        failures("no_route", route="_unmatched"): "0+900x60",
    },
    "one request in twenty needs a retry": {saved("retry"): "0+45x60"},
    "retries cover a bad quarter of an hour": {saved("retry"): "0+450x15 6750x44"},
    "hedges win often": {saved("hedge"): "0+180x60"},
    "one burst spends the budget and is given the fallback": {
        failures("budget"): BURST,
        FALLBACKS: BURST,
    },
    "an outage lasts a minute": {failures("breaker_open"): "0x5 450 900x53"},
    "an outage lasts three minutes": {failures("breaker_open"): "0x5 900 1800 2700x52"},
    "an outage of a minute is the last traffic": {
        requests(): "0+900x5 5400 6300x53",
        failures("breaker_open"): "0x5 450 900x53",
    },
    "the budget is spent and the fallback served for seven minutes": {
        failures("budget"): "0+60x7 420x52",
        FALLBACKS: "0+60x7 420x52",
    },
    "retries cover 28 bad minutes": {saved("retry"): "0+450x28 12600x31"},
    "the store is full for seven minutes": {
        claims("ok"): "0+60x60",
        claims("error"): "0+60x7 420x52",
    },
    "the breaker opens for three minutes": {closed(): "1x5 0x2 1x52"},
    "the breaker stays open, for want of requests": {
        closed(): "1x5 0x54",
        requests(): "0+9x6 54x53",
    },
    "a bad file is fixed within a minute": {RELOADED: "1x5 0 1x54"},
    "a restart misses a scrape and resets the counters": {
        up(): "1x5 0 1x54",
        failures("budget"): "500x5 _ 0x54",
        FALLBACKS: "500x5 _ 0x54",
    },
    "the store restarts": {STORE_UP: "1x5 0 1x54", claims("ok"): "0+60x60", claims("error"): BURST},
    "another job is down": {up("node"): "0x60"},
}


def promtool_test(folder, changes, **expectations):
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    test = {"interval": "1m", "input_series": series, **expectations}
    (folder / "test.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    output_of("promtool", "test", "rules", folder / "test.yml")


def fired_in_the_hour(*names):
    query = 'group by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1h]))'
    samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names]
    return [{"expr": query, "eval_time": "1h", "exp_samples": samples}]


@pytest.mark.parametrize("situation", FIRING)
def test_one_alert_and_no_other_fires_when(situation, tmp_path):
    changes, (alert, minute, labels, summary) = FIRING[situation]
    rule = alert_rules()[name := f"RetryProxy{alert}"]
    expected = {
        "exp_labels": labels | rule["labels"],
        "exp_annotations": rule["annotations"] | {"summary": summary},
    }
    promtool_test(
        tmp_path,
        changes,
        alert_rule_test=[{"alertname": name, "eval_time": f"{minute}m", "exp_alerts": [expected]}],
        promql_expr_test=fired_in_the_hour(name),
    )


@pytest.mark.parametrize("situation", SILENT)
def test_no_alert_fires_when(situation, tmp_path):
    promtool_test(tmp_path, SILENT[situation], promql_expr_test=fired_in_the_hour())


def test_every_alert_has_a_case_here_and_an_entry_in_the_runbook():
    assert {f"RetryProxy{alert}" for _, (alert, *_) in FIRING.values()} == alert_rules().keys()
    for name, rule in alert_rules().items():
        page, anchor = rule["annotations"]["runbook"].split("#")
        assert anchor == name.lower()
        assert f"\n## {name}\n" in (ROOT / page).read_text()
