"""What tracing costs."""

import contextlib
import os
from unittest import mock

from tests.support.process import free_port
from tests.support.upstream import Upstream, response_bytes
from tests.tools.bench import wrk
from tests.tools.bench.figures import Goal, Result, ratio, require, spread
from tests.tools.bench.rig import origin, route
from tests.tools.bench.wrk import Traffic

SAMPLINGS = {"1% sampled": "0.01", "100% sampled": "1", "100% sampled, collector down": "1"}


class Sink(Upstream):
    """A collector that takes every export. Decoding would take the load's core from it."""

    def __init__(self):
        self.exports = 0
        super().__init__(self._take)

    def variables(self, share):
        """That make a proxy send it this share of its traces."""
        return {
            "RETRY_PROXY_TRACING": "otlp",
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": self.url,
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": str(share),
            "OTEL_BSP_SCHEDULE_DELAY": "200",  # so that a turn pays for its own spans
        }

    def _take(self, peer, request):
        peer.read_body(request)
        self.exports += 1
        self.requests.clear()
        peer.send(response_bytes(200, b""))
        return True


def tracing(rig):
    """Small GETs without a traceparent; the CPU includes that of the export"""
    with origin() as upstream, contextlib.ExitStack() as stack:
        servers, sinks = {"Off": stack.enter_context(rig.ours([route(upstream.url)]))}, {}
        for name, share in SAMPLINGS.items():
            sinks[name] = stack.enter_context(Sink())
            variables = sinks[name].variables(share)
            if "down" in name:
                del sinks[name]
                variables["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"http://127.0.0.1:{free_port()}"
            with mock.patch.dict(os.environ, variables):
                servers[name] = stack.enter_context(rig.ours([route(upstream.url)]))
        for server in servers.values():
            wrk.warm_up(server, Traffic())
        rounds = rig.take_turns(servers, lambda each: wrk.measure(each, Traffic(), rig.seconds))
        for name, sink in sinks.items():
            whole = sink.exports and "tracing_failed" not in servers[name].output()
            require(whole, f"{name}: spans were lost, so their cost was not counted")

    cpu = {name: [one.cpu for one in each] for name, each in rounds.items()}
    rows = [
        [
            name,
            spread(cpu[name], 1),
            f"{ratio(cpu[name], cpu['Off']):.2f} times",
            f"{max(one.resident for one in each):.1f}",
        ]
        for name, each in rounds.items()
    ]
    goals = [
        Goal(f"Tracing, {name}: CPU", ratio(cpu[name], cpu["Off"]), "{:.2f} times", most=most)
        for name, most in (("1% sampled", 1.15), ("100% sampled", 2.5))
    ]
    return Result(["Tracing", "CPU per request, µs", "Against off", "Resident, MiB"], rows, goals)
