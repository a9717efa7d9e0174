"""The process's settings. Each is a flag of `run`, which beats a variable RETRY_PROXY_<NAME>.

Kubernetes injects RETRY_PROXY_PORT and RETRY_PROXY_SERVICE_HOST when a Service has our name, so no
setting may be called `port`, end in `_port` or begin with `service_`.
"""

import contextlib
import errno
import os
import re
import socket
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from retry_proxy.config import units
from retry_proxy.config import values as v
from retry_proxy.config.problems import ConfigError, Problem, closest, require
from retry_proxy.config.section import Choice, ValueType, key, one_of, whole
from retry_proxy.net.listener import EVERYWHERE, Address
from retry_proxy.net.url import parse_host

PREFIX = "RETRY_PROXY_"
WITHOUT_FILE = ("use", "upstream", "policy")  # the keys of a route that settings can give
LONGEST_TOKEN = 1024

_LEVELS = one_of("debug", "info", "warning", "error")
_ADDRESS = re.compile(r"(?:(?:\[([^\]]+)\]|([^:\[\]]*)):)?([0-9]{1,5})")
_TOKEN = re.compile(rf"[!-~]{{1,{LONGEST_TOKEN}}}")

# What Kubernetes injects for a Service whose name starts as ours does.
_INJECTED = re.compile(r"_(PORT(_[0-9]+_\w+)?|SERVICE_(HOST|PORT\w*))$")
_SUGGESTIONS = {
    errno.EADDRINUSE: "stop what is using it, or choose another port",
    errno.EACCES: "choose a port above 1023",
}


def parse_address(text: str) -> Address:
    """A port alone is on loopback. `:PORT` is on every interface, and `*:PORT` in IPv6 too."""
    if (found := _ADDRESS.fullmatch(text)) and int(found[3]) <= 65535:
        host = found[1] or found[2] or ("0.0.0.0" if ":" in text else "127.0.0.1")
        with contextlib.suppress(ValueError):
            return Address(host if host == EVERYWHERE else parse_host(host.lower()), int(found[3]))
    raise ValueError("expected HOST:PORT, such as 127.0.0.1:7070, [::1]:7070 or *:7070")


def parse_token(text: str) -> SecretStr:
    """No message quotes the token."""
    if not _TOKEN.fullmatch(text):
        raise ValueError(
            f"a token is 1 to {LONGEST_TOKEN} ASCII letters, digits or signs, on one line"
        )
    return SecretStr(text)


def read_token(file: Path) -> SecretStr:
    try:
        with file.open(encoding="utf-8-sig") as lines:
            return parse_token(lines.read(2 * LONGEST_TOKEN).strip())
    except OSError as error:
        raise ValueError(f"the file cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None


def holds_token(file: Path) -> Path:
    read_token(file)
    return file


def _on_or_off(text: str) -> bool:
    return text == "1" if text in ("0", "1") else units.boolean(text)


def _log_level(text: str) -> object:
    return _LEVELS.parse("warning" if text.lower() == "warn" else text)


def _tracing(text: str) -> str:
    if text not in ("off", "otlp"):
        raise ValueError("expected off or otlp")
    if text == "otlp":
        require("otel")
    return text


Listener = Annotated[Address, NoDecode, ValueType("address", parse_address)]


class Settings(BaseSettings):
    """What is fixed for the life of the process, unlike the file."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, extra="ignore")

    config: Path | None = key(None, "the YAML file of routes and policies")
    use: str | None = key(None, "serve this recipe, with no file")
    upstream: str | None = key(None, "serve one catch-all route to this URL, with no file")
    policy: str | None = key(None, "that route's built-in policy")
    listen: Listener = key("127.0.0.1:7070", "where clients connect")
    admin_listen: Listener = key("127.0.0.1:7071", "where /metrics, /healthz, /readyz, /status are")
    tls_cert_file: Path | None = key(None, "serve clients under TLS, with this PEM chain")
    tls_key_file: Path | None = key(None, "its key (default: in the same file)")
    tls_client_ca_file: Path | None = key(None, "require a client certificate from these CAs")
    admin_token: Annotated[SecretStr, ValueType("token", parse_token)] | None = key(
        None, "lets `control` steer the proxy; as a flag, other users of the machine can see it"
    )
    admin_token_file: Annotated[Path, AfterValidator(holds_token)] | None = key(
        None, "a file with that token, read at each call"
    )
    max_connections: Annotated[int, whole(64, 9_999_999)] | None = key(
        None, "the most that are open, clients' and upstreams' together (default: as ulimit allows)"
    )
    state_dir: Path | None = key(
        None, "where dedupe keeps its records (default: ~/.local/state/retry-proxy)"
    )
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], ValueType("level", _log_level)
    ] = key("info", "debug, info, warning or error")
    log_format: Choice[Literal["json", "text"]] | None = key(
        None, "json or text (default: text on a terminal, otherwise json)"
    )
    access_log: Annotated[bool, ValueType("on or off", _on_or_off)] = key(
        "off", "log every request"
    )
    tracing: Annotated[str, ValueType("off or otlp", _tracing)] = key(
        "off", "otlp exports OpenTelemetry spans, as the OTEL_ variables say"
    )
    shutdown_delay: v.Duration = key("0s", "how long to serve on, unready, after SIGTERM")
    shutdown_timeout: v.Duration = key("25s", "how long requests then have to finish")

    def token(self) -> str | None:
        """Raises ValueError."""
        if self.admin_token_file is not None:
            return read_token(self.admin_token_file).get_secret_value()
        return self.admin_token.get_secret_value() if self.admin_token else None


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@contextlib.contextmanager
def explained(address: Address, flag: str) -> Iterator[None]:
    """Turn a failure to listen into a ConfigError."""
    try:
        yield
    except OSError as error:
        number = error.errno or errno.EADDRNOTAVAIL
        cause = "no such host" if isinstance(error, socket.gaierror) else os.strerror(number)
        suggestion = _SUGGESTIONS.get(number, "choose an address of this machine")
        message = f"cannot listen on {address}: {cause.lower()}; {suggestion}"
        raise ConfigError.at(flag, message) from None


def validated(flags: Mapping[str, str]) -> Settings:
    """The settings, whether or not they are enough to serve. Raises ConfigError."""
    given: dict[str, str | None] = dict(flags)
    # A flag for one source of routes, or of the token, also beats the variables for the other.
    if "config" in flags:
        given = dict.fromkeys(WITHOUT_FILE) | given
    elif "upstream" in flags or "use" in flags:
        given["config"] = None
    if "admin_token" in flags or "admin_token_file" in flags:
        given = {"admin_token": None, "admin_token_file": None} | given
    try:
        settings = Settings(**given)  # type: ignore[arg-type]
    except ValidationError as error:
        raise ConfigError(
            _problem(flags, str(each["loc"][0]), each["msg"].removeprefix("Value error, "))
            for each in error.errors()
        ) from None
    if settings.admin_token and settings.admin_token_file:
        message = "the token is given in a file too; remove one of the two"
        raise ConfigError([_problem(flags, "admin_token", message)])
    return settings


def _problem(flags: Mapping[str, str], name: str, message: str) -> Problem:
    return Problem(flag_of(name) if name in flags else PREFIX + name.upper(), None, (), message)


def _misspelt_variables() -> Iterator[Problem]:
    known = [name.upper() for name in Settings.model_fields]
    for variable, value in os.environ.items():
        name = variable.upper().removeprefix(PREFIX)
        if name == variable.upper() or name in known or not value or _INJECTED.search(variable):
            continue
        stem = re.sub("_(FILE|PATH|URL|ADDR|ADDRESS)$", "", name)
        if meant := closest(name, known, 0.8) or closest(stem, known, 0.8):
            yield Problem(variable, None, (), f"no such setting; did you mean {PREFIX}{meant}?")


def read_settings(flags: Mapping[str, str]) -> Settings:
    """Raises ConfigError."""
    if misspelt := list(_misspelt_variables()):
        raise ConfigError(misspelt)
    settings, problem = validated(flags), partial(_problem, flags)
    if settings.config is None and settings.upstream is None and settings.use is None:
        message = f"give --config FILE or --upstream URL, or set {PREFIX}CONFIG or {PREFIX}UPSTREAM"
        raise ConfigError.at("nothing to serve", message)
    for name in WITHOUT_FILE:
        if settings.config is not None and getattr(settings, name) is not None:
            message = "this is for running without a file, but one is given; remove one of the two"
            raise ConfigError([problem(name, message)])
    for name in ("tls_key_file", "tls_client_ca_file"):
        if getattr(settings, name) is not None and settings.tls_cert_file is None:
            raise ConfigError([problem(name, f"this needs {flag_of('tls_cert_file')} as well")])
    if settings.listen.overlaps(settings.admin_listen):
        name = "listen" if "listen" in settings.model_fields_set else "admin_listen"
        both = f"--listen ({settings.listen}) and --admin-listen ({settings.admin_listen})"
        raise ConfigError([problem(name, f"{both} share an address; give each its own port")])
    return settings
