"""One route with shared pauses, and what steers it, for the targets that give it commands."""

import asyncio
import functools
from math import inf
from types import SimpleNamespace
from unittest.mock import Mock

from retry_proxy.admin.app import route_status
from retry_proxy.features.control.overrides import CONTROLS, Control
from retry_proxy.http.replay import Quotas
from retry_proxy.net.timer import Clock
from retry_proxy.routing.router import RouteBuilder
from retry_proxy.telemetry.recorder import Recorder
from tests.support.compiled import table


class Steered:
    """Make it inside the loop. It has no way to an upstream."""

    def __init__(self, fleet=None):
        clock, log = Clock(), Mock()
        self._recorder = Recorder("app", log, False)
        builder = RouteBuilder(clock, lambda *_: None, Quotas(), None, fleet)
        self._route = builder.build(_config(fleet is not None), self._recorder)
        builder.finish()
        self.metrics = SimpleNamespace(routes={"app": (self._recorder, self._route)})
        self.control = Control(clock, self.metrics, log, lambda: None)

    def overrides(self):
        """Those in force, after what a reload and `/status` do."""
        overrides = self.control
        overrides.overridden([self._route.config])
        status = route_status(self._recorder, self._route, overrides)
        found = {control: each["value"] for control, each in status["overrides"].items()}
        assert all(CONTROLS[control].read(value) for control, value in found.items()), found
        overrides._timer.set(inf)
        return found


def run(work):
    return _loop().run_until_complete(work)


@functools.cache
def _config(is_shared):
    route = {"name": "app", "upstream": "http://app", "policy": {"pause": {"shared": is_shared}}}
    return table({"store": {"url": "redis://store"}, "routes": [route]}).routes[0]


@functools.cache
def _loop():
    return asyncio.new_event_loop()
