"""HTTPS_PROXY, a line break, and NO_PROXY, for an upstream with `proxy: auto`. Nothing is dialled.

The file is refused in words that hold no password, or the proxy's credentials are one header line.
A host goes direct if NO_PROXY lists it, and only if that names a part of it, or has a star.
"""

import os
import re
from unittest import mock

from retry_proxy.config.problems import ConfigError
from tests.support.compiled import table

SECRET = "hunter2"
SEEDS = [
    b"http://me:hunter2@proxy.test:3128/\nother.test, .app.test",
    b"proxy.test:3128\nAPI.app.test:443,10.0.0.0/8",
    b"me%40a:hunter2%0d%0a@[::1]:81\npp.test",
    b"socks5://me:hunter2@proxy.test\n",
    b"http://proxy.test\n*",
]
WORDS = [b"http://", b"@", b":3128", b"%0a", b"\n", b",", b"app.test", b"*", SECRET.encode()]

_FILE = {
    "upstreams": {"app": {"urls": "https://api.app.test", "proxy": "auto"}},
    "routes": [{"name": "app", "upstream": "app"}],
}


def check(data):
    proxy, _, direct = os.fsdecode(data.replace(b"\0", b"")).partition("\n")
    try:
        with (
            mock.patch.object(os, "environ", {"HTTPS_PROXY": proxy, "NO_PROXY": direct}),
            mock.patch("ssl.SSLContext.set_default_verify_paths"),  # it takes most of the time
        ):
            (url,) = table(_FILE).routes[0].upstream.urls
    except ConfigError as error:
        message = str(error)
    else:
        _is_reached_rightly(url, proxy, [each.strip() for each in direct.lower().split(",")])
        return
    assert message.isprintable()
    assert SECRET not in message


def _is_reached_rightly(url, proxy, direct):
    if url.proxy is None:
        assert not proxy or any("test" in each or "*" in each for each in direct)
        return
    assert not {"api.app.test", "app.test", ".app.test", "api.app.test:443"} & set(direct)
    assert re.fullmatch(
        rb"(\r\nProxy-Authorization: Basic [A-Za-z0-9+/=]+)?", url.proxy.credentials
    )
    assert re.fullmatch("[!-~]+", url.proxy.address)
    assert SECRET not in f"{url!r}{url.hint}" or SECRET in proxy.rpartition("@")[2].lower()
