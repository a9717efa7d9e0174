"""What `simulate` runs, and what it refuses."""

import json
from inspect import signature

import pytest

from retry_proxy.cli import main
from retry_proxy.simulator.trial import DEFAULT, SCENARIOS
from tests.support.process import ROOT, cli

MINIMAL = ROOT / "config" / "minimal.yaml"
APP = {"name": "app", "upstream": "http://app"}


@pytest.fixture
def write(tmp_path):
    def write(*routes, name="file.yaml", **sections):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"routes": [APP | route for route in routes], **sections}))
        return file

    return write


@pytest.fixture
def simulate(capsys):
    """One scenario's JSON, with its runs by name."""

    def simulate(file, scenario, *flags):
        arguments = ["simulate", file, "--json", "--scenario", scenario, *flags]
        assert main([str(each) for each in arguments]) == 0
        (result,) = json.loads(capsys.readouterr().out)["scenarios"]
        return result | {"runs": {run["name"]: run for run in result["runs"]}}

    return simulate


def test_a_handful_run_by_default_and_it_exits_0_however_bad_the_figures(write, tmp_path):
    file, page = write({"policy": "none"}), tmp_path / "page.html"
    done = cli("simulate", file, "--html", page)
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    assert done.stdout.count("\n  retry-proxy ") == len(DEFAULT)
    assert all(f'<section id="{name}">' in page.read_text() for name in DEFAULT)


def test_a_comparison_ends_with_a_verdict(write, capsys):
    def verdict(policy):
        flags = ["--compare", str(MINIMAL), "--scenario", "lone-blip"]
        assert main(["simulate", str(write({"policy": policy})), *flags]) == 0
        return " ".join(capsys.readouterr().out.partition("Verdict:")[2].split())

    opening = "Compared with minimal.yaml, file.yaml has"
    less = (f"less {what} in lone-blip" for what in ("success", "waiting", "load"))
    assert verdict("none") == " ".join([opening, *less])
    assert verdict("default") == f"{opening} about the same figures"


def test_a_brownout_tells_the_three_runs_apart(simulate):
    direct, plain, ours = simulate(MINIMAL, "brownout")["runs"].values()
    assert direct["success"] < 0.8 < 0.99 < ours["success"]
    assert direct["load"] == 1 < ours["load"] < 1.3 < plain["load"]


def test_the_series_place_the_fault_and_add_up_to_the_figures(simulate):
    result = simulate(MINIMAL, "brownout", "--fault", "3s")
    step, runs = result["step"], result["runs"]
    dark = [n * step for n, share in enumerate(runs["no proxy"]["series"]["success"]) if share == 0]
    assert dark[-1] + step - dark[0] == pytest.approx(3, abs=2 * step)
    for run in runs.values():
        arrivals = sum(run["series"]["upstream_rate"]) * step
        assert arrivals == pytest.approx(run["load"] * result["requests"])


def test_the_seed_settles_every_figure_from_one_process_to_the_next(simulate):
    arguments = ("simulate", MINIMAL, "--json", "--scenario", "brownout", "--seed", 7)
    first, second = (cli(*arguments, env={"PYTHONHASHSEED": each}).stdout for each in "12")
    assert json.loads(first) == json.loads(second)
    assert simulate(MINIMAL, "flaky", "--seed", 7) != simulate(MINIMAL, "flaky", "--seed", 8)


def test_the_flags_size_the_scenario(simulate):
    result = simulate(MINIMAL, "Lost_Reply", "--rate", 30, "--fault", "4s", "--latency", "300ms")
    assert result["requests"] == 120
    assert result["runs"]["no proxy"]["p50"] == pytest.approx(0.3, rel=0.1)


def test_a_long_hold_helps_only_a_client_that_waits(write, simulate):
    arguments = (write({"policy": "batch"}), "lone-restart", "--fault", "1m")
    assert simulate(*arguments)["runs"]["retry-proxy"]["success"] == 0
    assert simulate(*arguments, "--patience", "2m")["runs"]["retry-proxy"]["success"] == 1


@pytest.mark.parametrize("flags", ["--latency 0 --fault 20ms --rate 40", "--latency 1h --rate 2/m"])
def test_every_scenario_takes_the_ends_of_the_flags_ranges(tmp_path, flags):
    sized = (name for name, make in SCENARIOS.items() if len(signature(make).parameters) == 3)
    names = [f"--scenario={name}" for name in sized]
    arguments = [str(MINIMAL), *names, *flags.split(), "--html", str(tmp_path / "page")]
    assert main(["simulate", *arguments]) == 0


@pytest.mark.parametrize("prefix", ["/api", "/a b/é"])
@pytest.mark.parametrize("flags", [(), ("--grpc",)])
def test_a_stripped_prefix_changes_no_figure(write, simulate, prefix, flags):
    plain = simulate(write({}), "flaky", *flags)
    stripping = write({"match": {"prefix": prefix}, "strip_prefix": True})
    assert simulate(stripping, "flaky", *flags) == plain


def test_the_route_is_the_first_or_the_one_named(write, simulate):
    file = write({"policy": "none", "match": {"prefix": "/a"}}, {"name": "other"})
    assert simulate(file, "lone-blip")["runs"]["retry-proxy"]["load"] == 1
    assert simulate(file, "lone-blip", "--route", "other")["runs"]["retry-proxy"]["load"] > 1


def test_compare_runs_the_route_of_the_same_name_in_both_files(write, simulate):
    new = write({}, name="new/file.yaml")
    old = write({"name": "first"}, {"policy": "none"}, name="old/file.yaml")
    runs = simulate(new, "lone-restart", "--compare", old)["runs"]
    assert [(name, run["success"]) for name, run in runs.items()] == [(str(old), 0), (str(new), 1)]
    lone = write({"name": "renamed"}, name="lone.yaml")
    assert list(simulate(new, "lone-blip", "--compare", lone)["runs"]) == ["lone.yaml", "file.yaml"]


def test_the_upstream_brings_its_throttle_balance_and_probe_path(write, simulate):
    def runs(scenario, policy="default", **keys):
        upstreams = {"it": {"urls": "http://app", **keys}}
        file = write({"upstream": "it", "policy": policy}, upstreams=upstreams)
        return simulate(file, scenario)["runs"]

    throttled = runs("quota-job", throttle={"rate": "90/s"})
    assert (throttled["retry-proxy"]["success"], throttled["retry-proxy"]["load"]) == (1, 1)
    assert throttled["plain retries"]["load"] > 2
    assert runs("twin-hung", "none", balance="failover")["retry-proxy"]["success"] == 0
    assert runs("twin-hung", "none", balance="round_robin")["retry-proxy"]["success"] >= 0.5
    probed = runs("brownout", probe_path="/health")["retry-proxy"]
    assert 0 in probed["series"]["upstream_rate"][:20]
    assert probed["success"] > 0.99


def test_a_sick_replica_is_avoided_unless_only_the_first_address_is_used(write, simulate):
    def runs(addresses):
        upstreams = {"it": {"urls": "http://app", "addresses": addresses}}
        file = write({"upstream": "it", "fallback": "http://spare"}, upstreams=upstreams)
        return simulate(file, "sick-replica", "--rate", 50)["runs"]

    direct, _, ours = runs("auto").values()
    assert direct["success"] < 0.85 < 0.97 < ours["success"]
    assert runs("first")["retry-proxy"]["success"] < 0.7


@pytest.mark.parametrize("fallback", [{"upstream": "http://spare"}, {"body": "stale"}])
def test_what_the_fallback_serves_is_neither_success_nor_load(write, simulate, fallback):
    runs = simulate(write({"fallback": fallback | {"after": "1s"}}), "outage")["runs"]
    ours = runs["retry-proxy"]
    assert ours["success"] + ours["fallback"] == pytest.approx(1)
    assert max(ours["success"], ours["load"]) < 0.5
    assert ours["p99"] < 1.1
    assert runs["plain retries"]["fallback"] == 0


def test_a_post_that_may_have_run_is_not_moved_to_the_fallback(write, simulate):
    ours = simulate(write({"fallback": {"upstream": "http://spare"}}), "lost-reply")["runs"]
    assert ours["retry-proxy"]["success"] + ours["retry-proxy"]["fallback"] < 0.99


def test_a_policy_that_repeats_posts_is_shown_to(write, simulate):
    file = write({"policy": {"retry": {"methods": ["GET", "POST"]}}})
    assert simulate(file, "lost-reply")["runs"]["retry-proxy"]["posts_repeated"] > 0
    assert simulate(MINIMAL, "lost-reply")["runs"]["retry-proxy"]["posts_repeated"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scenario brownot", "did you mean brownout?"),
        ("--route ap", "has no route ap; did you mean app?"),
        ("--compare missing.yaml", "missing.yaml: cannot read the file"),
        ("--compare file.yaml", "--compare: this is the same file"),
        ("--compare two.yaml", "two.yaml has no route app"),
        ("--rate 5/s", "--rate: this sizes a scenario"),
        ("--scenario lone-blip --rate 5/s", "lone-blip has no rate to set; it takes --latency"),
        ("--scenario quota-job --fault 1s", "quota-job has no fault to set"),
        ("--scenario flaky --rate 0", "a rate above zero"),
        ("--scenario flaky --rate nan", "expected a rate"),
        ("--scenario flaky --rate 999999999999999", "lower the rate"),
        ("--scenario flaky --rate 1/d", "would last over 2h"),
        ("--scenario outage --fault 1h", "lower the rate, or shorten the fault"),
        ("--scenario outage --fault 5m --compare eager.yaml", "over 20,000 requests"),
        ("--scenario outage --fault 300d", "at most 1h"),
        ("--scenario flaky --fault 0", "1ms or longer"),
        ("--scenario flaky --latency 5", "needs a unit"),
        ("--patience 2h", "at most 1h"),
        ("--seed x", "--seed"),
        ("--svg chart.svg", "--svg: an image shows one scenario"),
        ("--scenario lone-blip --html no/such/page.html", "--html: cannot write no/such/page.html"),
    ],
)
def test_bad_input_exits_2_with_its_cause(write, tmp_path, monkeypatch, capsys, flags, message):
    write({})
    write({"name": "a"}, {"name": "b"}, name="two.yaml")
    write({"policy": {"retry": {"max_attempts": 100}}}, name="eager.yaml")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"^2$"):
        raise SystemExit(main(["simulate", "file.yaml", *flags.split()]))
    out, errors = capsys.readouterr()
    assert out == ""
    assert message in errors
