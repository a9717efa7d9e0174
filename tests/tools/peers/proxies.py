"""Starts retry-proxy, or one of the proxies that it is compared with, in front of some URLs.

Each peer has a configuration in templates/bench/ for speed, and one in templates/gauntlet/ for
faults. Those in templates/http2/ speak h2c on both sides, and those in templates/replicas/ look a
name up.
All listen on loopback only, and have no admin endpoint, version check or automatic HTTPS.
"""

import contextlib
import json
import re
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import retry_proxy
from tests.support.launch import COMMAND
from tests.support.process import find_program, free_port
from tests.support.wire import Client
from tests.tools.peers.server import HOST, Server, need
from tests.tools.peers.template import render

OURS = "retry-proxy"
BASELINE = "baseline"  # another checkout of retry-proxy
# Neither Debian nor conda-forge has Envoy, so it takes part only where it is on PATH.
PEERS = ("nginx", "haproxy", "caddy", "traefik", *(["envoy"] if find_program("envoy") else []))
TITLES = {
    OURS: OURS,
    BASELINE: "retry-proxy, baseline",
    "nginx": "nginx",
    "haproxy": "HAProxy",
    "caddy": "Caddy",
    "traefik": "Traefik",
    "envoy": "Envoy",
}

_VERSION_FLAGS = {
    "nginx": "-v",
    "haproxy": "-v",
    "wrk": "-v",
    "caddy": "version",
    "traefik": "version",
    "envoy": "--version",
}


def version(name):
    """Raises MissingProgramError."""
    if name == OURS:
        return retry_proxy.__version__
    said = subprocess.run([need(name), _VERSION_FLAGS[name]], capture_output=True, text=True)
    found = re.search(r"\d+\.\d+\.\d+", said.stdout + said.stderr)
    return found[0] if found else "(version unknown)"


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="retry-proxy-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def ours(file, core=None, checkout=None, under=(), env=None):
    """retry-proxy, on a file's content as a dict. It runs the source of `checkout`, if given.

    `under` is a command to run it with, such as a profiler. `env` adds to its variables.
    """
    with scratch() as folder, _RetryProxy(file, folder, core, checkout, under, env) as server:
        yield server


@contextlib.contextmanager
def peer(name, purpose, urls, ca_file=None, core=None, dns_port=None):
    """`purpose` is a folder of templates. An https URL needs a certificate for localhost."""
    port = free_port()
    values = {
        "port": port,
        "url": list(urls),
        "address": [urlsplit(url).netloc for url in urls],
        "url_port": [urlsplit(url).port for url in urls],
        "scheme": urlsplit(urls[0]).scheme,
        "host": urlsplit(urls[0]).hostname,
        "dns_port": dns_port,
        "ca_file": [ca_file] if ca_file else [],
    }
    with scratch() as folder:
        if name == "nginx":
            command = nginx_command(f"{purpose}/nginx.conf", folder, **values)
        elif name == "haproxy":
            command = [need(name), "-db", "-f", render(f"{purpose}/haproxy.cfg", folder, **values)]
        elif name == "caddy":
            file = render(f"{purpose}/Caddyfile", folder, **values)
            command = [need(name), "run", "--config", file]
        elif name == "envoy":
            file = render(f"{purpose}/envoy.yaml", folder, **values)
            # With hot restart, two Envoys on one machine would claim the same shared memory.
            flags = ["--concurrency", "1", "--disable-hot-restart", "--log-level", "error"]
            command = [need(name), "--config-path", file, *flags]
        else:
            routes = render(f"{purpose}/traefik-routes.yml", folder, **values)
            file = render("traefik.yml", folder, routes=routes, **values)
            command = [need(name), f"--configFile={file}"]
        kind = _Traefik if name == "traefik" else Server
        with kind(TITLES[name], command, folder, port, core) as server:
            yield server


def nginx_command(template, folder, **values):
    """The template is the inside of the `http` block."""
    file = render("nginx-main.conf", folder, http=render(template, folder, **values))
    return [need("nginx"), "-p", folder, "-e", "stderr", "-c", file]


class _RetryProxy(Server):
    def __init__(self, file, folder, core, checkout, under, env):
        port, self.admin_port = free_port(), free_port()
        self.file = folder / "retry-proxy.yaml"
        self.file.write_text(json.dumps(file, indent=1))
        listeners = ("--listen", f"{HOST}:{port}", "--admin-listen", f"{HOST}:{self.admin_port}")
        flags = ("--config", self.file, *listeners, "--shutdown-timeout", "0s")
        command = [*under, *COMMAND, "run", *flags]
        env = (env or {}) | ({"PYTHONPATH": str(checkout / "src")} if checkout else {})
        super().__init__(TITLES[BASELINE if checkout else OURS], command, folder, port, core, env)

    def is_ready(self):
        return '"started"' in self.output()


class _Traefik(Server):
    def is_ready(self):
        """It listens before it has read its routes, and answers 404 until then."""
        with Client(self.port) as client:
            return client.request("GET", "/ping").status == 200
