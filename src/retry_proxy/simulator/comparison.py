"""Runs one scenario with several routes, and says how the last differs from the one before it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from math import ceil, sqrt

from retry_proxy.config.compiled import RouteConfig
from retry_proxy.simulator import trial
from retry_proxy.simulator.run import simulate
from retry_proxy.simulator.trial import Request, Requests, Scenario

STEPS = 40
_SHARES = {"success": "succeeded", "use of the fallback": "fell_back"}  # of these, more is better

Points = list[float | None]  # one for each step; None where there was nothing to measure
Routes = Mapping[str, RouteConfig | None]  # by label; the one to be judged comes last


class Comparison:
    """The runs of one scenario, as figures and as series over time."""

    def __init__(self, scenario: Scenario, routes: Routes, seed: int) -> None:
        self.scenario = scenario
        self._runs = {name: simulate(scenario, it, seed) for name, it in routes.items()}
        self.figures = {
            name: {key: measure(run) for key, (measure, _, _) in FIGURES.items()}
            for name, run in self._runs.items()
        }
        requests = [request for run in self._runs.values() for request in run]
        self.requests = len(requests) // len(routes)
        last = max(each.arrivals[-1][0] if each.arrivals else each.sent for each in requests)
        self.span = max(1, ceil(last))
        found = list(self._changes())
        self.changes = [f"{'more' if by > 0 else 'less'} {what}" for what, by in found]
        self.is_worse = any((by > 0) != (what in _SHARES) for what, by in found[:1])

    def _changes(self) -> Iterator[tuple[str, float]]:
        """Those too large for chance. What matters most comes first, and outweighs the rest."""
        *_, before, after = self._runs.values()
        by: float
        for what, field in _SHARES.items():
            pairs = zip(before, after, strict=True)
            moved = Counter(getattr(b, field) - getattr(a, field) for a, b in pairs)
            chance = 3 * sqrt(min(moved[1], moved[-1]))  # which moves as many each way
            if abs(by := moved[1] - moved[-1]) > len(after) / 100 + chance:
                yield what, by
        *_, old, new = self.figures.values()
        waits = ((new[key] - old[key], min(old[key], new[key])) for key in ("p50", "p99"))
        if by := next((change for change, less in waits if abs(change) > max(0.05, less)), 0):
            yield "waiting", by
        if abs(by := new["load"] - old["load"]) > 0.1:
            yield "load", by
        if by := new["posts_repeated"] - old["posts_repeated"]:
            yield "repeating of POSTs", by

    @cached_property
    def series(self) -> dict[str, dict[str, Points]]:
        return {name: _series(run, self.span / STEPS) for name, run in self._runs.items()}

    def table(self) -> list[list[str]]:
        """A row of headings and one for each run. Columns with nothing to tell are left out."""
        columns = [["", *self.figures]]
        for key, (_, heading, show) in FIGURES.items():
            values = [each[key] for each in self.figures.values()]
            if any(values) or key not in ("fallback", "posts_repeated"):
                columns.append([heading, *map(show, values)])
        return [list(row) for row in zip(*columns, strict=True)]

    def story(self) -> str:
        return f"The upstream {self.scenario.story}."

    def clients(self) -> str:
        count = f"{self.requests:,} request{'s' * (self.requests != 1)}"
        return f"{count}; a client waits {self.scenario.patience:g} s."


def verdict(comparisons: Sequence[Comparison]) -> list[str]:
    """Where the last run clearly differs from the one before it, measure by measure."""
    found: dict[str, list[str]] = {}
    for comparison in comparisons:
        for change in comparison.changes:
            found.setdefault(change, []).append(comparison.scenario.name)
    *_, other, subject = comparisons[0].figures
    lines = [f"{what} in {', '.join(names)}" for what, names in found.items()]
    return [f"Compared with {other}, {subject} has", *(lines or ["about the same figures"])]


def percent(share: float) -> str:
    """Rounding never turns some into none, or most into all."""
    return f"{share if share in (0, 1) else min(max(share, 0.001), 0.999):.1%}"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


# By their names in `--json`: how each is measured, its heading, and how it is shown.
FIGURES: dict[str, tuple[Callable[[Requests], float], str, Callable[[float], str]]] = {
    "success": (trial.success, "success", percent),
    "fallback": (trial.fallback, "fallback", percent),
    "load": (trial.load, "load", "{:.2f}".format),
    "p50": (partial(trial.latency, share=0.5), "p50", duration),
    "p99": (partial(trial.latency, share=0.99), "p99", duration),
    "posts_repeated": (trial.posts_repeated, "POSTs repeated", str),
}


def _series(requests: Requests, step: float) -> dict[str, Points]:
    """One run over time. A request counts when it was sent, and an attempt when it arrived."""

    def index(moment: float) -> int:
        return min(int(moment / step), STEPS - 1)

    parts: list[list[Request]] = [[] for _ in range(STEPS)]
    for request in requests:
        parts[index(request.sent)].append(request)
    arrivals = Counter(index(moment) for request in requests for moment, _ in request.arrivals)
    return {
        "success": [trial.success(part) if part else None for part in parts],
        "fallback": [trial.fallback(part) if part else None for part in parts],
        "upstream_rate": [arrivals[each] / step for each in range(STEPS)],
        "p99": [trial.latency(part, 0.99) if part else None for part in parts],
    }
