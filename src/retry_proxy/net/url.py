"""Where an upstream is."""

import ipaddress
import re
from base64 import b64encode
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote_to_bytes, urlsplit

DEFAULT_PORTS = {"http": 80, "https": 443}
LONGEST_SOCKET_PATH = 103  # the shortest limit among the systems that we run on

_HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*\.?")
_PROXY = re.compile(r"(?i)(?:http://|(?!\w+://)(?=.*:\d+$))(?:([^:]*):?(.*)@)?([^@/]+)/?")
_EXAMPLE = "such as http://127.0.0.1:8000, https://api.example.com/v1 or unix:/run/app.sock"


@dataclass(frozen=True, slots=True)
class Url:
    """An upstream's URL, taken apart."""

    scheme: str  # http, https or unix
    host: str  # for unix, the socket's path
    port: int
    base: str  # empty, or a path without its last slash
    credentials: bytes = field(default=b"", repr=False)  # of an HTTP proxy, as a header's line
    at: str = ""  # the one address of the host that is to be dialled, if any
    # How it is reached is no part of which upstream it is.
    proxy: "Url | None" = field(default=None, compare=False)
    hint: str = field(default="", compare=False)  # follows a failure to connect, in the log

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """What a Host header would say."""
        if self.scheme == "unix":
            return "localhost"
        return self.address.removesuffix(f":{DEFAULT_PORTS[self.scheme]}")

    @property
    def origin(self) -> str:
        return f"unix:{self.host}" if self.scheme == "unix" else f"{self.scheme}://{self.authority}"

    @property
    def is_local(self) -> bool:
        return self.scheme == "unix" or is_loopback(self.host)


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = ip_address(host)
    return address.is_loopback if address else host.rstrip(".").split(".")[-1] == "localhost"


def encode_path(path: str) -> str:
    """Escape what cannot stand in a request line, and leave existing escapes alone."""
    return quote(path, safe="/%:@!$&'()*+,;=?~", errors="surrogateescape")


def parse_url(text: str) -> Url:
    """Raises ValueError, with a message that never repeats the text: it may hold a secret."""
    if text.lower().startswith("unix:"):
        return _parse_unix(text[len("unix:") :])
    try:
        parts = urlsplit(text)
    except ValueError:
        raise ValueError(f"this is not a URL; write one {_EXAMPLE}") from None
    if parts.scheme not in DEFAULT_PORTS:
        raise ValueError(f"the URL must start with http://, https:// or unix:, {_EXAMPLE}")
    if "@" in parts.netloc:
        raise ValueError(
            "a URL may not hold a user or password; send an Authorization header with "
            "request_headers.set, and take its value from a variable"
        )
    if "?" in text or "#" in text:
        raise ValueError("an upstream URL ends with its path; remove the part from ? or # on")
    try:
        port = DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
    except ValueError:
        port = 0
    if not port:
        raise ValueError("the URL's port must be a number from 1 to 65535")
    host = parse_host(parts.hostname or "")
    return Url(parts.scheme, host, port, encode_path(parts.path.rstrip("/")))


def parse_proxy(text: str) -> Url:
    """As `parse_url`. By the custom of HTTPS_PROXY, a host and a port need no scheme."""
    found = _PROXY.fullmatch(text.strip())
    user, password, address = found.groups("") if found else ("", "", "")
    try:
        url, basic = parse_url(f"http://{address}"), unquote_to_bytes(f"{user}:{password}")
    except ValueError:
        raise ValueError("write an HTTP proxy as http://[USER:PASSWORD@]HOST:PORT") from None
    line = b"\r\nProxy-Authorization: Basic " + b64encode(basic)
    return replace(url, credentials=line) if user or password else url


def parse_host(name: str) -> str:
    # `ip_address` takes any text at all for an IPv6 zone.
    if re.fullmatch(r"[A-Za-z0-9:.%_~-]+", name) and ip_address(name):
        return name
    try:
        ascii_name = name.encode("idna").decode()
    except UnicodeError:
        ascii_name = ""
    if not _HOST_NAME.fullmatch(ascii_name):
        raise ValueError(f"the URL has no valid host; write one {_EXAMPLE}")
    return ascii_name


def _parse_unix(rest: str) -> Url:
    path, has_base, base = rest.removeprefix("//").partition(":/")
    if not path or not path.isprintable() or len(path.encode()) > LONGEST_SOCKET_PATH:
        raise ValueError(
            f"unix: needs a socket path of 1 to {LONGEST_SOCKET_PATH} bytes, "
            "such as unix:/run/app.sock"
        )
    return Url("unix", path, 0, encode_path(f"/{base}".rstrip("/")) if has_base else "")
