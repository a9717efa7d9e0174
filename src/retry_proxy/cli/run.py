"""Serve clients, from a YAML file or for one upstream URL.

  retry-proxy run --upstream http://127.0.0.1:8000
  retry-proxy run --use stripe
  retry-proxy run retry-proxy.yaml

Each flag can also be a variable: --admin-listen is RETRY_PROXY_ADMIN_LISTEN. The flag wins.
The file is reloaded when it changes, or on SIGHUP. SIGTERM drains; a second Ctrl-C stops at once.
"""

import argparse
import contextlib
import mimetypes
import os
import sys
from collections.abc import Iterator
from typing import Any

import uvloop

from retry_proxy.config.combine import presets
from retry_proxy.config.problems import ConfigError
from retry_proxy.config.settings import Settings, flag_of, read_settings

# By the last word of a setting's name. Any other word is its own placeholder.
_PLACEHOLDERS = {
    "config": "FILE",
    "use": "RECIPE",
    "upstream": "URL",
    "policy": "NAME",
    "listen": "HOST:PORT",
    "connections": "N",
    "log": "on|off",
    "tracing": "off|otlp",
    "delay": "DURATION",
    "timeout": "DURATION",
}


class _Once(argparse.Action):
    """Stores a flag's value. argparse would drop the first of two without a word."""

    is_given = False

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if self.is_given and value != getattr(options, self.dest):
            parser.error(f"{flag} is given twice, but takes one value; remove one")
        self.is_given = True
        setattr(options, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="the same as --config FILE")
    for name, field in Settings.model_fields.items():
        default = f" (default: {field.default})" if field.default else ""
        switch: dict[str, Any] = {"nargs": "?", "const": "on"} if field.annotation is bool else {}
        choices = f": {', '.join(presets())}" if name == "policy" else ""
        text, word = f"{field.description}{choices}{default}", name.rpartition("_")[2]
        metavar = _PLACEHOLDERS.get(word, word.upper())
        parser.add_argument(flag_of(name), action=_Once, metavar=metavar, help=text, **switch)


def main(options: argparse.Namespace) -> int:
    flags = {name: getattr(options, name) for name in Settings.model_fields}
    if options.file is not None:
        if options.config is not None or "://" in options.file:
            raise ConfigError.at("FILE", "give one file, or --upstream URL")
        flags["config"] = options.file
    settings = read_settings({name: value for name, value in flags.items() if value is not None})
    with _lean_aiohttp(needs_tls=settings.tracing != "off"):
        import aiohttp.web  # noqa: F401
    from retry_proxy.service import serve

    uvloop.run(serve(settings))
    return 0


@contextlib.contextmanager
def _lean_aiohttp(needs_tls: bool) -> Iterator[None]:
    """On import it would load TLS, MIME types, compressors and speed-ups, all of which it can do
    without: some megabytes that the admin listener has no use for."""
    mimetypes.knownfiles.clear()
    variables = dict(os.environ)
    speed_ups = ("AIOHTTP", "FROZENLIST", "MULTIDICT", "PROPCACHE", "YARL")
    os.environ.update(
        {f"{name}_NO_EXTENSIONS": "1" for name in speed_ups}, SSL_CERT_FILE=os.devnull
    )
    hidden = ["brotli", "backports.zstd", "_pickle"] + ["ssl"] * (not needs_tls)
    loaded = {name: sys.modules[name] for name in hidden if name in sys.modules}
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        for name in hidden:
            del sys.modules[name]
        sys.modules.update(loaded)
