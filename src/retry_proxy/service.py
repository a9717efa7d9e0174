"""The running proxy: wiring, reload and drain."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from aiohttp import web

from retry_proxy import __version__
from retry_proxy.admin.app import admin_app
from retry_proxy.advice import check
from retry_proxy.config import effective
from retry_proxy.config.problems import ConfigError, Problem
from retry_proxy.config.settings import Settings, explained
from retry_proxy.config.values import UNMATCHED
from retry_proxy.config.watch import WatchedFile
from retry_proxy.downstream.http1 import last_response
from retry_proxy.downstream.server import QUIET_FOR
from retry_proxy.features.control.overrides import Control
from retry_proxy.http.http2 import frames
from retry_proxy.http.messages import Request
from retry_proxy.http.outcome import Abort, Reason
from retry_proxy.net import descriptors
from retry_proxy.net.dialer import Dialer
from retry_proxy.net.listener import Address, Listener
from retry_proxy.net.timer import Clock, is_set_within
from retry_proxy.proxy.handler import Handler
from retry_proxy.proxy.listeners import ClientTls, Listeners
from retry_proxy.proxy.respond import error_response, with_verdict
from retry_proxy.routing.router import Router
from retry_proxy.routing.table import RouteTable, compile_table
from retry_proxy.telemetry.log import LINES_A_SECOND, Log
from retry_proxy.telemetry.metrics import Metrics
from retry_proxy.telemetry.recorder import describe_crash

if TYPE_CHECKING:
    from retry_proxy.features.dedupe.sqlite_records import SqliteRecords

POLL_EVERY = 0.5
DRAIN_POLL = 0.02


class Service:
    """The listeners, and the router that is in force. Create it inside the loop."""

    addresses: list[Address]
    admin_addresses: list[Address]

    def __init__(self, settings: Settings, log: Log) -> None:
        """Raises ConfigError."""
        self.metrics = Metrics(log, settings.access_log, UNMATCHED)
        self._settings = settings
        self._log = log
        self._file, self._has_file = WatchedFile(), bool(settings.config or settings.use)
        self._clock = Clock()
        self._dialer = Dialer()
        self._records: SqliteRecords | None = None
        self._table, self._warnings, self.metrics.config_hash = self._load()  # without overrides
        self._control = Control(self._clock, self.metrics, log, self._apply_overrides)
        self._tracing = None
        if settings.tracing == "otlp":
            from retry_proxy.features.tracing import spans

            self._tracing = spans.start(log)
        router = self._route(self._table, None)
        router.take_over(self._records)
        observe = self._tracing.begin if self._tracing else None
        self._handler = Handler(router, self.metrics.unmatched, observe)
        self._tls = ClientTls(settings, log) if settings.tls_cert_file else None
        self.listeners = Listeners(
            settings.listen, self._handler, self._tls, self._dialer, self._refuse
        )
        self.reload_wanted = asyncio.Event()
        self.hurry = asyncio.Event()  # makes `stop` wait no longer

    async def start(self) -> None:
        """Raises ConfigError."""
        settings = self._settings
        app = admin_app(
            self.metrics,
            lambda: not self.listeners.closing,
            self._control,
            settings.token,
            self.settings_of,
        )
        self._admin = web.AppRunner(app, access_log=None, keepalive_timeout=75, shutdown_timeout=1)
        await self._admin.setup()
        assert self._admin.server is not None
        if (fleet := self._handler.router.fleet) is not None:
            await fleet.ready()
        own = self._handler.router.table.listeners
        with self.listeners.changing_to(own), explained(settings.admin_listen, "--admin-listen"):
            self._admin_listener = Listener(settings.admin_listen, self._admin.server)
        self.addresses = self.listeners.addresses
        self.admin_addresses = self._admin_listener.addresses
        self._watcher = asyncio.create_task(self._watch())
        self._log.event(
            "info",
            "started",
            version=__version__,
            listen=str(self.addresses[0]),
            admin_listen=str(self.admin_addresses[0]),
            route_listen=",".join(map(str, own)) or None,
            routes=len(self._handler.router.routes),
        )
        if self._tls and not frames.is_installed():
            # A client that insists on HTTP/2 gives up in the handshake, where we cannot see why.
            message = f"TLS clients are not offered HTTP/2; for that, {frames.INSTALL}"
            self._log.event("info", "http2_unavailable", message=message)
        self._warn()
        self._follow_store()

    def settings_of(self, route: str) -> dict[str, Any]:
        """As the file in force has them, without secrets."""
        config = self._table.config
        names = [each.name for each in config.file.routes]
        return effective.flatten(config, names.index(route)) if route in names else {}

    async def stop(self, delay: float) -> None:
        """Turn unready, serve on for the delay, then drain. Whoever still waits gets 503."""
        listeners, handler = self.listeners, self._handler
        background = handler.router.background
        listeners.announce_close()
        self._log.event("info", "stopping", in_flight=handler.in_flight + len(background))
        await is_set_within(self.hurry, delay)
        listeners.close()
        self._watcher.cancel()
        began = self._clock.now()
        while (waited := self._clock.now() - began) < self._settings.shutdown_timeout:
            if await is_set_within(self.hurry, DRAIN_POLL):
                break
            if not (listeners.clients() or background or (self._tls and self._tls.handshakes)):
                break
            if waited >= QUIET_FOR:
                for connection in listeners.clients():
                    connection.close_if_quiet()
        unfinished = handler.in_flight + len(background)
        handler.out_of_time = True
        for connection in listeners.clients():
            connection.interrupt()
        while handler.in_flight:
            await asyncio.sleep(0)
        await handler.router.close()
        if self._records is not None:
            self._records.close()
        self._admin_listener.close()
        await self._admin.cleanup()
        if self._tracing is not None:
            await self._tracing.close()
        self._log.event("info", "stopped", unfinished=unfinished)

    def _refuse(self) -> bytes:
        """Count a connection that there is no room for, and return its response."""
        abort = Abort(Reason.OVERLOADED, "the proxy has too many connections")
        request, response = Request("", ""), error_response(abort, None)
        self.metrics.unmatched.finished(request, response.status, abort, None)
        lines = with_verdict(response.lines, abort, None)
        return b"" if self._tls else last_response(response, lines)

    async def _watch(self) -> None:
        while self._has_file or self._tls:
            asked = await is_set_within(self.reload_wanted, POLL_EVERY)
            self.reload_wanted.clear()
            if self._has_file and (asked or await asyncio.to_thread(self._file.has_changed)):
                await self._reload()
            if self._tls is not None:
                await self._tls.follow_files()

    async def _reload(self) -> None:
        """A failure changes nothing."""
        try:
            table, self._warnings, digest = await asyncio.to_thread(self._load)
            found = effective.changes(self._table.config, table.config)
            changes = await asyncio.to_thread(list, islice(found, LINES_A_SECOND))
            with self.listeners.changing_to(table.listeners):
                router = self._route(table, self._handler.router)
        except Exception as error:
            self.metrics.reloaded(False)
            is_ours = not isinstance(error, ConfigError | OSError)
            cause = describe_crash(error) if is_ours else str(error)
            self._log.event("error", "config_reloaded", result="failure", error=cause)
            return
        self._table = table
        self._switch_to(router)
        self.metrics.reloaded(True)
        self.metrics.config_hash = digest
        for route, (key, old, new) in changes:
            self._log.event("info", "setting_changed", route=route, key=key, old=old, new=new)
        fields = {"routes": len(table.routes), "hash": digest}
        self._log.event("info", "config_reloaded", result="success", **fields)
        self._warn()

    def _apply_overrides(self) -> None:
        if not self._handler.out_of_time:  # or the router is closed
            self._switch_to(self._route(self._table, self._handler.router))

    def _switch_to(self, router: Router) -> None:
        router.take_over(self._records)
        self._handler.use_router(router)
        self._follow_store()
        for client in self.listeners.clients():
            client.follow_limits()
        # Retired routes are old and hold cycles. Requests leave so little garbage that a full
        # collection would otherwise not come for hundreds of reloads.
        gc.collect()

    def _route(self, table: RouteTable, previous: Router | None) -> Router:
        table = replace(table, routes=self._control.overridden(table.routes))
        layer = self._tracing.layer if self._tracing else None
        return Router(table, self._clock, self._dialer, self.metrics, previous, layer)

    def _warn(self) -> None:
        for each in (each for each in self._warnings if not isinstance(each.message, check.Note)):
            self._log.event("warning", "config_warning", **each.fields(self._settings.config))

    def _follow_store(self) -> None:
        """Take commands through the store that is now in force, and log whether it is up."""
        router = self._handler.router
        if router.fleet is not self._control.fleet:
            self._control.follow(router.fleet)
            if router.store is not None:
                router.store.report_to(self._log.event)

    def _load(self) -> tuple[RouteTable, list[Problem], str]:
        """With its warnings and its hash. Raises ConfigError."""
        config = self._file.load(self._settings)
        table = compile_table(config, self._settings.listen)
        if self._records is None and any(route.dedupe for route in table.routes):
            from retry_proxy.features.dedupe.sqlite_records import SqliteRecords, file_for

            # Beside a store, a file that is left from before still knows its keys.
            if os.path.exists(file := file_for(self._settings)) or table.store is None:
                self._records = SqliteRecords(file, self._clock.unix, self._log.event)
        warnings = check.warnings_and_notes(config, table) if self._has_file else []
        return table, warnings, effective.digest(config)


async def serve(settings: Settings) -> None:
    """Run until SIGTERM or Ctrl-C. Raises ConfigError if the proxy cannot start."""
    loop = asyncio.get_running_loop()
    as_text = sys.stdout.isatty() if settings.log_format is None else settings.log_format == "text"
    log = Log(settings.log_level, as_text)
    descriptors.set_limit(settings.max_connections)
    _tune_process(loop, log)
    service = Service(settings, log)
    delay: asyncio.Future[float] = loop.create_future()

    def on_signal(is_ctrl_c: bool) -> None:
        if not delay.done():
            delay.set_result(0.0 if is_ctrl_c else settings.shutdown_delay)
        elif is_ctrl_c:  # some container runtimes send SIGTERM twice, and mean no hurry
            service.hurry.set()

    actions: dict[int, Callable[[], None]] = {
        signal.SIGTERM: partial(on_signal, False),
        signal.SIGINT: partial(on_signal, True),
        signal.SIGHUP: service.reload_wanted.set,
        signal.SIGUSR1: service.listeners.shed_clients,
    }
    # Not the loop's own handlers: it ends by restoring the default, which a late signal would meet.
    for number in actions:
        signal.signal(number, lambda number, _: loop.call_soon_threadsafe(actions[number]))
    try:
        await service.start()
        # What exists now is permanent, and need not be walked by every full collection.
        gc.collect()
        gc.freeze()
        await service.stop(await delay)
    finally:
        for number in actions:
            signal.signal(number, signal.SIG_IGN)
        log.close()


def _tune_process(loop: asyncio.AbstractEventLoop, log: Log) -> None:
    def report(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        cause = describe_crash(error) if error else context["message"]
        log.event("error", "internal_error", error=cause)

    loop.set_exception_handler(report)
    # aiohttp would print a traceback, with the request in it, for junk sent to the admin listener.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL)
    # While a reload parses in its thread, the loop waits this long for the GIL after each syscall.
    sys.setswitchinterval(0.0005)
