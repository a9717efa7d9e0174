"""`explain`, `simulate` and `flaky` on gRPC calls."""

import json
import shutil
import subprocess

import grpc
import pytest
from google.protobuf import empty_pb2

from retry_proxy.cli import main
from retry_proxy.config import problems
from tests.cli.test_flaky import CALM, process  # noqa: F401
from tests.http2.grpc_server import channel
from tests.support.process import ROOT, until
from tests.support.terminal import interrupt

# ruff: noqa: F811

RECIPE = str(ROOT / "config" / "recipes" / "grpc.yaml")
READ, WRITE = "/shop.Orders/GetOrder", "/shop.Orders/CreateOrder"
PUSHBACK = "grpc-retry-pushback-ms"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main(list(arguments)) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else " ".join(text.split())

    return run


@pytest.mark.parametrize("flags", [["--grpc"], ["-H", "Content-Type: application/grpc+proto"]])
def test_explain_follows_a_call_through_each_kind_of_status(run, flags):
    def endings(method):
        faults = run("explain", RECIPE, "POST", method, *flags, "--json")["faults"]
        return {each["fault"]: (each["attempts"], each["reason"]) for each in faults}

    read, write = endings(READ), endings(WRITE)
    assert read["unavailable"] == (4, "attempts_exhausted")
    assert read["resource_exhausted with the headers of rules[0]"] == (4, "attempts_exhausted")
    assert read["unknown, deadline_exceeded, internal, data_loss"] == (1, "not_transient")
    assert write["unavailable"] == (1, "not_idempotent")
    text = run("explain", RECIPE, "POST", READ, *flags)
    assert "attempt 1, then backoff 1" in text


def test_explain_says_nothing_of_grpc_for_any_other_request(run):
    report = run("explain", RECIPE, "POST", READ, "--json")
    assert report["grpc"] is False
    assert "unavailable" not in [each["fault"] for each in report["faults"]]


def test_explain_cuts_a_timeline_at_the_calls_deadline(run):
    flags = "--grpc", "-H", "grpc-timeout: 2S", "--json"
    assert run("explain", RECIPE, "POST", READ, *flags)["worst_case_seconds"] == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--grpc-status 14", "no rule, and is in retry.grpc_statuses counts as a transient fault"),
        ("--grpc-status not_found", "fails when.grpc_statuses"),
        ("--grpc-status internal", "counts as a fault that is not retried"),
        ("--grpc-status resource_exhausted", "fails when.headers"),
        (
            f"--grpc-status 8 --response-header {PUSHBACK}:1500",
            "the sample response 0s attempt 1, then backoff 1.",
        ),
        (
            f"--grpc-status 14 --response-header {PUSHBACK}:-1",
            "the sample response 0s attempt 1 0s stops",
        ),
        ("--grpc --response-header grpc-status:0", "Sample response, ok matches no rule"),
        ("--grpc --response 503", "is in retry.statuses counts as a transient fault"),
    ],
)
def test_explain_judges_a_sample_status(run, flags, words):
    assert words in run("explain", RECIPE, "POST", READ, *flags.split())


def test_explain_names_the_statuses_after_which_a_write_is_repeated(run, tmp_path):
    rule = {"when": {"grpc_statuses": "aborted"}, "safe_to_repeat": True}
    route = {"name": "a", "upstream": "http://a", "match": {"prefix": "/shop.Orders"}}
    file = tmp_path / "a.yaml"
    file.write_text(json.dumps({"routes": [route | {"policy": {"retry": {"rules": [rule]}}}]}))
    assert "but yes after what retry.rules[0]" in run("explain", str(file), "POST", WRITE, "--grpc")
    assert "gets unimplemented" in run("explain", str(file), "POST", "/a.B/C", "--grpc")


@pytest.mark.parametrize(
    ("flags", "is_saved"),
    [
        ("--route reads --grpc", True),
        ("--route writes --grpc", False),
        ("--route reads --grpc-status internal", False),
        ("--route reads --grpc-status not_found", False),
    ],
)
def test_simulate_saves_only_repeatable_calls_from_a_transient_status(run, flags, is_saved):
    sizes = "--scenario", "flaky", "--rate", "50", "--json"
    (scenario,) = run("simulate", RECIPE, *sizes, *flags.split())["scenarios"]
    direct, *_, proxied = scenario["runs"]
    assert "503" not in scenario["story"]
    assert direct["success"] == pytest.approx(0.8, abs=0.05)
    assert proxied["success"] == pytest.approx(1 if is_saved else 0.8, abs=0.05)
    assert (proxied["load"] > 1) == is_saved


def call(client, method=READ, timeout=30):
    return client.unary_unary(method).future(b"", timeout=timeout)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--grpc --delay 0 --error-share 50%", "UNAVAILABLE"),
        ("--grpc-status aborted --delay 0 --error-share 50%", "ABORTED"),
        (f"--grpc {CALM} --reset-share 50%", "INTERNAL"),
        (f"--grpc {CALM} --cut-share 50%", "INTERNAL"),
    ],
)
def test_flaky_fails_a_share_of_calls(process, flags, status):
    running, port = process(f"{flags} --seed 1")
    with channel(port) as client:
        assert {call(client).code().name for _ in range(20)} == {"OK", status}
        assert interrupt(running) == (0, "")


def test_flaky_answers_with_a_message_of_any_type_until_its_quota_is_spent(process):
    _, port = process(f"--grpc {CALM} --body-size 200KiB --quota 2/m")
    with channel(port) as client:
        message, refused = call(client).result(), call(client)
        assert empty_pb2.Empty.FromString(message).ByteSize() > 200 * 1024
        assert refused.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (PUSHBACK, "30000") in refused.trailing_metadata()


def test_flaky_finishes_its_calls_when_an_outage_begins(process):
    _, port = process("--grpc --error-share 0 --delay 300ms --outage 1h --outage-after 1s")
    with channel(port) as client:
        failure = until(lambda: call(client).exception())
        assert "failed to connect" in failure.details()


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_reaches_flaky_through_the_recipe(process, proxy, tmp_path):
    _, port = process(f"--grpc {CALM}")
    running = proxy(None, "--config", RECIPE, env={"GRPC_URL": f"http://127.0.0.1:{port}"})
    methods = "rpc Get(M) returns (M); rpc Poison(M) returns (M);"
    (tmp_path / "s.proto").write_text(f'syntax = "proto3"; message M {{}} service S {{{methods}}}')

    def grpcurl(*flags):
        command = ["grpcurl", "-plaintext", *flags[:-1], f"127.0.0.1:{running.port}", flags[-1]]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)
        return done.stdout + done.stderr

    assert grpcurl("-proto", "s.proto", "S/Get") == "{}\n"
    assert "Code: Unavailable" in grpcurl("-proto", "s.proto", "S/Poison")
    assert "does not support the reflection API" in grpcurl("list")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"explain {RECIPE} GET / --grpc", "a gRPC call is a POST"),
        (f"explain {RECIPE} POST / --grpc -H content-type:text/plain", "is application/grpc"),
        (f"explain {RECIPE} POST / --grpc-status 14 --response 503", "only with 200"),
        (f"simulate {RECIPE} --grpc-status unavailabel", "did you mean"),
        ("flaky --listen 0 --grpc-status ok", "ok is a success"),
        ("flaky --listen 0 --grpc --error-status 500", "use --grpc-status"),
        ("flaky --listen 0 --grpc", "needs the http2 extra"),
    ],
)
def test_bad_input_exits_2_with_its_cause(capsys, monkeypatch, arguments, message):
    if "extra" in message:
        monkeypatch.setitem(problems.PACKAGES, "http2", "not_installed")
    with pytest.raises(SystemExit, match=r"^2$"):
        raise SystemExit(main(arguments.split()))
    assert message in capsys.readouterr().err
