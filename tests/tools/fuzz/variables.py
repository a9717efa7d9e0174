"""The environment, as NAME=VALUE lines: the process's settings, and the OTEL_ variables.

They are refused with a printable message that repeats no secret, or they can be used. Variables
that name a file are left out, so that none is read. Nothing listens or connects.
"""

import os
from unittest import mock

from retry_proxy.config.problems import ConfigError
from retry_proxy.config.settings import PREFIX, Settings, parse_address, validated
from retry_proxy.features.tracing import export

SECRET = "hunter2"
SEEDS = [
    b"LISTEN=[::1]:80\nADMIN_LISTEN=*:81\nMAX_CONNECTIONS=64\nACCESS_LOG=1\nADMIN_TOKEN=a",
    b"LISTEN=:7070\nLOG_LEVEL=debug\nLOG_FORMAT=text\nSHUTDOWN_DELAY=1m\nTRACING=otlp",
    b"LISTEN=a:b:1\nADMIN_TOKEN=a b\nEXPORTER_OTLP_HEADERS=%0a\nEXPORTER_OTLP_ENDPOINT=a:1",
    b"TRACES_SAMPLER=parentbased_traceidratio\nTRACES_SAMPLER_ARG=1e-3\nPROPAGATORS=tracecontext",
    b"EXPORTER_OTLP_ENDPOINT=http://[::1]:4318\nEXPORTER_OTLP_HEADERS=a=b%20c,d=e",
    b"EXPORTER_OTLP_TRACES_TIMEOUT=10\nBSP_EXPORT_TIMEOUT=5\nRESOURCE_ATTRIBUTES=a=b, c=",
]
WORDS = [b"\nEXPORTER_OTLP_TIMEOUT=", b"\nSDK_DISABLED=", b"%", b"[", b"]", b":", b",", b"\xd9\xa1"]

_FILES = ("FILE", "CONFIG", "CERTIFICATE", "KEY")
_SECRETS = ("TOKEN", "HEADERS", "ENDPOINT")


def check(data):
    environment = {}
    for line in os.fsdecode(data.replace(b"\0", b"")).split("\n"):
        name, _, value = line.partition("=")
        if name.isascii() and not name.upper().endswith(_FILES):
            prefix = PREFIX if name.lower() in Settings.model_fields else "OTEL_"
            environment[prefix + name] = value + SECRET * name.endswith(_SECRETS)
    with mock.patch.object(os, "environ", environment):
        messages = [*_settings(), *_tracing()]
    for message in messages:
        assert message.isprintable()
        assert SECRET not in message or SECRET.encode() in data


def _settings():
    try:
        settings = validated({})
    except ConfigError as error:
        return str(error).split("\n")
    for address in (settings.listen, settings.admin_listen):
        assert 0 <= address.port <= 65535
        assert parse_address(str(address)) == address
    assert (settings.token() or "").isascii()
    return []


def _tracing():
    try:
        asked = export.Variables()
    except ConfigError as error:
        return str(error).split("\n")
    assert 0 < asked.timeout < 10**6
    assert 0 <= asked.share <= 1
    return []
