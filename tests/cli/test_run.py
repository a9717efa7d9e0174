"""Starting `retry-proxy run`, and failing to."""

import json
import socket
import subprocess
import sys

import pytest

from tests.support.process import cli, free_port, one_route, until
from tests.support.upstream import reply

ANY_PORTS = ("--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0")
APP = ("--upstream", "http://127.0.0.1:1")

# Starts as the console script does, and lists its modules once it has served and stopped.
LISTS_MODULES = """
import sys
from retry_proxy.cli import main
main(sys.argv[1:])
print(*sys.modules, file=sys.stderr)
"""


def test_variables_alone_start_it_among_those_that_kubernetes_injects(upstream, proxy):
    app = upstream(reply(503))
    env = {
        "RETRY_PROXY_UPSTREAM": app.url,
        "RETRY_PROXY_POLICY": "interactive",
        "RETRY_PROXY_PORT": "tcp://127.0.0.1:7070",
        "RETRY_PROXY_PORT_7070_TCP": "tcp://127.0.0.1:7070",
        "RETRY_PROXY_SERVICE_HOST": "127.0.0.1",
    }
    assert proxy(None, env=env).request().verdict == (503, 2, "attempts_exhausted")


@pytest.mark.parametrize("flag", ["--listen", "--admin-listen"])
def test_a_taken_port_is_named_with_its_flag(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = cli(
            "run", *APP, flag, address, *ANY_PORTS[2:] if flag == "--listen" else ANY_PORTS[:2]
        )
    assert (result.returncode, result.stderr) == (
        2,
        f"{flag}: cannot listen on {address}: address already in use; "
        "stop what is using it, or choose another port\n",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "nothing to serve: give --config FILE or --upstream URL"),
        (("--config", "absent.yaml"), "absent.yaml: cannot read the file"),
        ((*APP, "--log-format", "xml"), "--log-format: this is not a known choice; use one of"),
    ],
)
def test_bad_input_exits_2_with_one_line(flags, message):
    result = cli("run", *ANY_PORTS, *flags)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith(message)


def test_the_warnings_of_check_are_logged_at_start(proxy):
    file = one_route("http://127.0.0.1:1")
    file["policies"] = {"unused": {}}
    running = proxy(file)
    (warning,) = json.loads(cli("check", "--json", running.file).stdout)["warnings"]
    (line,) = until(lambda: running.events("config_warning"))
    assert line.items() >= (warning | {"level": "warning"}).items()


def test_the_proxy_is_refused_as_its_own_upstream():
    port = free_port()
    result = cli("run", *ANY_PORTS[2:], "--listen", port, "--upstream", f"http://localhost:{port}")
    assert result.returncode == 2
    assert result.stderr.startswith("--upstream (or RETRY_PROXY_UPSTREAM): this is the proxy's own")


def test_run_imports_nothing_that_only_other_commands_need():
    command = [sys.executable, "-c", LISTS_MODULES, "run", *APP, *ANY_PORTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        modules = process.communicate(timeout=60)[1].decode().split()
    ours = {
        name.removeprefix("retry_proxy.") for name in modules if name.startswith("retry_proxy.")
    }
    commands = {
        ".".join(name.split(".")[:2]) for name in ours if name.startswith(("cli", "simulator"))
    }
    assert commands == {"cli", "cli.run"}
