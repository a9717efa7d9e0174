"""Writes dashboards/retry-proxy.json, or the file given. Run it with `make dashboard`."""

import sys
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model
from panels import DATA_SOURCE, Column, graph, table, timeline
from queries import (
    ATTEMPTS,
    PROCESS,
    REQUESTS,
    SAVED,
    of_proxies,
    quantile,
    rate,
    series,
    share,
    total,
)

CLOSED = series("breaker_state", 'state="closed"')
# The addresses of a URL, on the instance that shuts most of them out.
_UNHEALTHY = series("endpoints", 'state!="closed"')
SHUT_OUT = f"max by (job, route, url) (sum without (state) ({_UNHEALTHY}))"
REJECTED = 'code=~"4..", code!="499"'
ADDED = 'kind!="first"'


def routes():
    each, requests, attempts = "job, route", total(REQUESTS), total(ATTEMPTS)
    failing = share(rate("final_failures_total", by=each), rate(REQUESTS, by=each))
    first_attempts = f"{attempts} - {total('attempts_total', ADDED)}"
    return table(
        "Routes",
        "Over the time range, but for the columns that say `now`. Failed includes fallbacks and "
        "clients that left. A 4xx is no failure, but many can mean a wrong key or path. The graphs "
        "add up routes of one name, so choose a job if several apps have such a route.",
        {
            "Failing now": Column(failing, "percentunit", (0.01, 0.05)),
            "Requests": Column(f"round({requests})"),
            "Failed": Column(
                share(total("final_failures_total"), requests), "percentunit", (0.01, 0.05)
            ),
            "4xx": Column(
                share(total("requests_total", REJECTED), requests), "percentunit", (0.2, 0.5)
            ),
            "p99": Column(quantile(0.99, "request_duration_seconds", each, over=total), "s"),
            "Saved": Column(f"round({total('successes_total', SAVED)})"),
            "Attempts per request": Column(
                f"{attempts} / ({first_attempts} > 0)", "none", (1.2, 2)
            ),
            "In flight now": Column(f"sum by ({each}) ({series('requests_in_flight')})"),
            "Endpoints shut out now": Column(f"sum by ({each}) ({SHUT_OUT})", alarming=(1, 2)),
        },
    )


def what_fails():
    yield graph(
        "Requests that fail",
        "The share that failed for good, and the share that got a 4xx.",
        "percentunit",
        {
            "{{route}}: failed": share(rate("final_failures_total"), rate(REQUESTS)),
            "{{route}}: 4xx": f"{share(rate('requests_total', REJECTED), rate(REQUESTS))} > 0",
        },
        width=12,
    ).max(1)
    failed = rate("attempts_total", 'result!~"ok|cancelled"', by="url")
    shut_out = f"1 - avg by (url) ({CLOSED}) == 1"
    yield graph(
        "Failed attempts by URL",
        "Share of its attempts that ended in a fault. 100% while every breaker shuts it out.",
        "percentunit",
        {"{{url}}": f"{shut_out} or {share(failed, rate('attempts_total', by='url'))}"},
        width=12,
    ).max(1)
    unanswered = rate("attempts_total", 'result!="ok"', by="url, result, code")
    unsent = rate("final_failures_total", 'reason="breaker_open"')
    yield graph(
        "How attempts fail",
        "cancelled: the client left, or a hedge won. A URL that hangs may show only as that.",
        "reqps",
        {
            "{{url}} {{result}} {{code}}": f"{unanswered} > 0",
            "{{route}}: breaker_open": f"{unsent} > 0",
        },
        stacked=True,
        width=12,
        empty="No failed attempts",
    )
    yield graph(
        "Endpoints shut out",
        "A URL's addresses whose breaker is not closed. `retry-proxy status` names them.",
        "short",
        {"{{url}}": f"max by (url) ({SHUT_OUT}) > 0"},
        width=12,
        empty="None",
    )
    yield graph(
        "Responses by status",
        "The status that the client got. 499: it left before it had its response.",
        "reqps",
        {"{{route}}: {{code}}": f"{rate('requests_total', by='route, code')} > 0"},
        empty="No requests",
    )
    yield graph(
        "Time of a request",
        "Until the response's head, all attempts and waits included. Counted when it ends.",
        "s",
        {"{{route}}: " + f"p{p}": quantile(p / 100, "request_duration_seconds") for p in (50, 99)},
        empty="No requests",
    )
    yield graph(
        "Time of one attempt, p99",
        "The upstream's own latency. A timeouts.attempt below it cuts calls that would work.",
        "s",
        {"{{route}}": quantile(0.99, "attempt_duration_seconds")},
        empty="No attempts",
    )


def do_retries_help():
    unaided = rate("successes_total", 'via="first"')
    yield graph(
        "Success with and without help",
        "The gap between the lines is the proxy's work. If it never closes, mend the upstream.",
        "percentunit",
        {
            "{{route}}: in the end": share(rate("successes_total"), rate(REQUESTS)),
            "{{route}}: at the first try": share(unaided, rate(REQUESTS)),
        },
        width=12,
    ).max(1)
    added = rate("attempts_total", ADDED, by="route, kind")
    saved = rate("successes_total", SAVED, by="route, via")
    yield graph(
        "Added attempts and saved requests",
        "Where far more is added than saved, retries are only load.",
        "reqps",
        {
            "{{route}}: added by {{kind}}": f"{added} > 0",
            "{{route}}: saved by {{via}}": f"{saved} > 0",
        },
        width=12,
        empty="No retries",
    )


def what_stopped_them():
    yield graph(
        "Final failures by reason",
        "attempts_exhausted: retry.max_attempts. deadline, retry_after: timeouts.total. budget: "
        "budget.ratio and floor. breaker_open: breaker.hold. not_transient: retry.statuses and "
        "errors. not_idempotent: retry.methods. not_replayable: retry.max_replay. overloaded: "
        "limits.in_flight. disabled: an override.",
        "reqps",
        {"{{route}}: {{reason}}": f"{rate('final_failures_total', by='route, reason')} > 0"},
        stacked=True,
        empty="No failures",
    )
    holding, opened = (series("breaker_state", f'state="{s}"') for s in ("holding", "open"))
    yield timeline(
        "Breakers",
        "The worst state among the instances. holding: requests wait. open: they fail at once.",
        {"{{route}} {{url}}": f"max by (route, url) ({holding} + ignoring (state) 2 * {opened})"},
        [("closed", "green"), ("holding", "orange"), ("open", "red")],
    )
    yield graph(
        "Retry budget",
        "Retries that the poorest instance could afford. Near zero, faults are passed on.",
        "short",
        {"{{route}}": f"min by (route) ({series('budget_tokens')})"},
        empty="No route has a budget",
    )
    yield graph(
        "Waiting requests",
        "Requests that wait for their next attempt, by cause.",
        "short",
        {"{{route}}: {{cause}}": f"sum by (route, cause) ({series('requests_waiting')}) > 0"},
        stacked=True,
        empty="None",
    )
    yield graph(
        "Overrides",
        "Instances on which `retry-proxy control` has changed a setting.",
        "short",
        {"{{route}}: {{control}}": f"sum by (route, control) ({series('override_active')}) > 0"},
        empty="None",
    )
    fallbacks, injected = (
        rate(f"{name}_total", by="route, kind") for name in ("fallbacks", "injected_faults")
    )
    yield graph(
        "Fallbacks and injected faults",
        "Failures that a fallback covered, and faults that `inject` made up. Other panels count "
        "both as real.",
        "reqps",
        {
            "{{route}}: fallback {{kind}}": f"{fallbacks} > 0",
            "{{route}}: injected {{kind}}": f"{injected} > 0",
        },
        empty="None",
    )


def the_proxy_itself():
    refused = f"sum(1 - retry_proxy_config_last_reload_successful{{{PROCESS}}}) > 0"
    yield graph(
        "Instances",
        "By version and by policy file. One that refused a file still serves its last good one.",
        "short",
        {
            "version {{version}}": f"count by (version) (retry_proxy_build_info{{{PROCESS}}})",
            "file {{hash}}": f"count by (hash) (retry_proxy_config_info{{{PROCESS}}})",
            "refused a file": refused,
        },
    )
    cpu = f"rate(process_cpu_seconds_total{{{PROCESS}}}[$__rate_interval])"
    yield graph(
        "CPU",
        "Share of one core, which is all that a proxy can use.",
        "percentunit",
        {"{{instance}}": of_proxies(cpu)},
    )
    yield graph(
        "Memory",
        "Resident memory. Compare it with the container's limit.",
        "bytes",
        {"{{instance}}": of_proxies(f"process_resident_memory_bytes{{{PROCESS}}}")},
    )
    yield graph(
        "Requests in flight",
        "Beyond limits.in_flight or --max-connections, an instance refuses them as `overloaded`.",
        "short",
        {
            "{{instance}}": f"sum by (instance) ({series('requests_in_flight')})",
            "{{instance}}: sockets and files": of_proxies(f"process_open_fds{{{PROCESS}}}"),
        },
    )
    yield graph(
        "Fleet",
        "Without the store, each proxy keeps to its share of a shared throttle.",
        "short",
        {
            "members": f"max(retry_proxy_fleet_members{{{PROCESS}}})",
            "without the store": f"sum(1 - retry_proxy_store_up{{{PROCESS}}})",
        },
        empty="No store",
    )
    operations = f"rate(retry_proxy_store_operations_total{{{PROCESS}}}[$__rate_interval])"
    yield graph(
        "Calls to the store",
        "A timeout is a call that took longer than store.timeout.",
        "reqps",
        {"{{operation}} {{result}}": f"sum by (operation, result) ({operations}) > 0"},
        empty="No store",
    )


def file_changes():
    """Marks the step at which a job first has a file, whether by a reload or by a new pod."""
    files = f"retry_proxy_config_info{{{PROCESS}}}"
    # No proxy may have been scraped a step ago, if the only one was restarting.
    before = (
        f"({files} offset $__interval or on (job) last_over_time({files}[5m] offset $__interval))"
    )
    return (
        dashboard.AnnotationQuery()
        .name("Policy changes")
        .datasource(DATA_SOURCE)
        .icon_color("purple")
        .expr(
            f"count by (job, hash) ({files} unless on (job, hash) {before} and on (job) {before})"
        )
        .step("15s")
        .title_format("{{job}} has a new policy file")
        .text_format("{{hash}}. The config_reloaded log line says what changed.")
    )


ROWS = {
    "What fails, and since when?": what_fails,
    "Are retries saving requests, or only adding load?": do_retries_help,
    "Which setting stopped them?": what_stopped_them,
    "Is the proxy itself healthy?": the_proxy_itself,
}
VARIABLES = {
    "job": "retry_proxy_build_info",
    "instance": 'retry_proxy_build_info{job=~"$job"}',
    "route": f"retry_proxy_requests_total{{{PROCESS}}}",
}


def build():
    board = (
        dashboard.Dashboard("retry-proxy")
        .uid("retry-proxy")
        .tags(["retry-proxy"])
        .time("now-15m", "now")
        .refresh("5s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .annotation(file_changes())
        .with_panel(routes())
    )
    for label, source in VARIABLES.items():
        board.with_variable(
            dashboard.QueryVariable(label)
            .label(label.capitalize())
            .datasource(DATA_SOURCE)
            .query(f"label_values({source}, {label})")
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.ALPHABETICAL_ASC)
            .multi(True)
            .include_all(True)
            .all_value(".+")
            .current(model.VariableOption(text="All", value="$__all"))
        )
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title))
        for panel in panels():
            board.with_panel(panel)
    built = board.build()
    for position, panel in enumerate(built.panels, 1):
        panel.id_val = position
    # The SDK gives every variable these keys, which Grafana's schema refuses.
    for variable in built.templating.list_val:
        variable.auto = variable.auto_count = variable.auto_min = None
    return built


if __name__ == "__main__":
    usual = Path(__file__).parent / "dashboards" / "retry-proxy.json"
    path = Path(sys.argv[1]) if sys.argv[1:] else usual
    path.write_text(JSONEncoder(sort_keys=True, indent=2).encode(build()) + "\n")
