"""The parts of PromQL that the panels have in common."""

PROCESS = 'job=~"$job", instance=~"$instance"'
ROUTE = f'{PROCESS}, route=~"$route"'
SAVED = 'via!~"first|dedupe"'
REQUESTS, ATTEMPTS = "request_duration_seconds_count", "attempt_duration_seconds_count"

# A series of these appears with its first count, which rate() and increase() do not see.
SPARSE = ("requests_total", "attempts_total")


def series(name, *filters):
    return f"retry_proxy_{name}{{{', '.join((ROUTE, *filters))}}}"


def rate(name, *filters, by="route"):
    counter, window = series(name, *filters), "$__rate_interval"
    each = f"rate({counter}[{window}])"
    if name in SPARSE:
        seconds = f"(time() - timestamp({_proxies_before(window)}))"
        each = f"{_new(counter, window)} / on (job, instance) group_left () {seconds} or {each}"
    return f"sum by ({by}) ({each})"


def total(name, *filters, by="job, route"):
    """Over the time range. A request that comes in on one route and calls out on another is two."""
    counter, window = series(name, *filters), "$__range"
    each = f"increase({counter}[{window}])"
    if name in SPARSE:
        # A new series holds its whole count, unless a restart has reset it since.
        new = f"{_new(counter, window)} and on (job, instance) {_proxies_before(window)}"
        each = f"{each} > {counter} or {new} or {each}"
    return f"sum by ({by}) ({each})"


def share(part, whole):
    """Nothing, and not NaN, while there is no traffic."""
    return f"clamp_max({part} / ({whole} > 0), 1)"


def _new(counter, window):
    return f"({counter} unless {counter} offset {window})"


def _proxies_before(window):
    """Of a proxy that was not scraped then, a series may look new and be old."""
    return f"retry_proxy_build_info{{{PROCESS}}} offset {window}"


def quantile(rank, name, by="route", over=rate):
    return f"histogram_quantile({rank}, {over(f'{name}_bucket', by=f'{by}, le')}) >= 0"


def of_proxies(expression):
    """Other programs export process_* too, and a job's name does not tell them apart."""
    return f"{expression} and on (job, instance) retry_proxy_build_info"
