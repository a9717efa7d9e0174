"""A short scenario goes through the real process, and comes out as the gauntlet's tables."""

import subprocess
import sys

import pytest

from retry_proxy.http.outcome import GrpcStatus
from tests.simulator.scenarios.harms import lone_blip, lone_restart
from tests.simulator.world import success
from tests.support.process import ROOT, program
from tests.tools.gauntlet import replicas, trials
from tests.tools.peers.names import needs_hosts_file


def test_the_command_sets_real_sockets_beside_the_simulator():
    flags = ["--scenario", "lone-restart", "--proxy", "none", "retry-proxy"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.tools.gauntlet", *flags],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "| lone-restart | success ≥ 100.0% | 0.0% ✗ | 100.0% ✓ |" in done.stdout
    assert "| **Scenarios passed** | of 1 | 0 | 1 |" in done.stdout
    assert "| lone-restart | 100.0% | 100.0% | 0.0 ✓ |" in done.stdout


@pytest.mark.parametrize(("contender", "share"), [(trials.DIRECT, 0), ("retry-proxy", 1)])
@pytest.mark.parametrize("fault", [lone_blip, lone_restart])
def test_a_trial_can_be_made_of_grpc_calls(fault, contender, share):
    scenario = fault(fault=0.5).over_grpc(GrpcStatus.UNAVAILABLE)
    assert success(trials.live(scenario, contender, seed=1)) == share


@needs_hosts_file
@pytest.mark.parametrize("contender", ["retry-proxy", "haproxy"])
def test_a_contender_follows_a_name_to_replicas_that_it_did_not_start_with(contender):
    if contender != "retry-proxy":
        program(contender)
    scenario = replicas.rolling_restart(every=0.2, late=0, calm=0.5, settle=2)
    requests = trials.live(scenario, contender, seed=1)
    assert {replica for each in requests[:10] for _, replica in each.visits} <= {0, 1, 2}
    assert {replica for each in requests[-10:] for _, replica in each.visits} <= {3, 4, 5}
    assert requests[-1].succeeded


def test_a_trial_records_what_the_upstream_answered():
    (request,) = trials.live(lone_blip(fault=60), trials.DIRECT, seed=1)
    assert (request.succeeded, [status for _, status in request.arrivals]) == (False, [503])
