"""docker-compose.yml, as Compose reads it, and the files that it mounts."""

import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from retry_proxy.config import units
from retry_proxy.config.settings import read_settings
from tests.deploy.adopt import lines_to_add
from tests.deploy.files import DASHBOARD, POLICY, compose_services, output_of, read_yaml
from tests.support import compiled
from tests.support.process import ROOT, cli


@pytest.fixture(scope="module")
def services():
    return compose_services()


def mounted(service, path):
    """The file of this repository that the container sees at the path."""
    (mount,) = (each for each in service["volumes"] if Path(path).is_relative_to(each["target"]))
    found = Path(mount["source"]) / Path(path).relative_to(mount["target"])
    assert found.exists()
    return found


def test_five_lines_add_the_proxy_to_a_strangers_file(tmp_path):
    (added,) = lines_to_add("Compose")
    (tmp_path / "retry-proxy").symlink_to(ROOT)
    (tmp_path / "policy").mkdir()
    shutil.copy(POLICY, tmp_path / "policy")
    theirs = {"name": "shop", "services": {"web": {"image": "shop:7"}} | added}
    (tmp_path / "compose.yaml").write_text(json.dumps(theirs))
    text = output_of("docker-compose", "config", "--format", "json", cwd=tmp_path)
    proxy = json.loads(text)["services"]["retry-proxy"]
    assert Path(proxy["build"]["context"]).samefile(ROOT)
    assert proxy["read_only"]
    env = proxy["environment"]
    file = mounted(proxy, env["RETRY_PROXY_CONFIG"])
    assert cli("check", "--strict", file, env={"APP_URL": env["APP_URL"]}).returncode == 0
    table = compiled.table(file.read_text(), env)
    assert [port["target"] for port in proxy["ports"]] == [each.port for each in table.listeners]
    (megabytes,) = (each.removeprefix("/tmp:size=").removesuffix("m") for each in proxy["tmpfs"])
    assert units.size(f"{megabytes}MiB") > table.limits.replay_disk


def test_every_published_port_is_on_loopback(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_proxys_file_passes_a_strict_check_and_leads_to_the_app(services):
    proxy = services["proxy"]
    file = mounted(proxy, proxy["environment"]["RETRY_PROXY_CONFIG"])
    result = cli("check", "--strict", file)
    assert result.returncode == 0, result.stdout + result.stderr
    (url,) = map(urlsplit, read_yaml(file)["upstreams"]["app"]["urls"])
    assert f"0.0.0.0:{url.port}" in services[url.hostname]["command"]


def test_the_fleet_profile_has_several_proxies_on_one_store_and_prometheus_finds_them(services):
    fleet = {name for name, service in services.items() if service.get("profiles") == ["fleet"]}
    assert fleet == {"valkey", "fleet-proxy", "fleet-load"}
    proxy = services["fleet-proxy"]
    assert proxy["deploy"]["replicas"] > 1
    assert not proxy.get("ports")
    file = mounted(proxy, proxy["environment"]["RETRY_PROXY_CONFIG"])
    result = cli("check", "--strict", file)
    assert result.returncode == 0, result.stdout + result.stderr
    assert urlsplit(read_yaml(file)["store"]["url"]).hostname == "valkey"
    assert urlsplit(services["fleet-load"]["command"][0]).hostname == "fleet-proxy"
    prometheus = read_yaml(mounted(services["prometheus"], "/etc/prometheus/prometheus.yml"))
    assert prometheus["scrape_configs"][0]["dns_sd_configs"][0]["names"] == ["fleet-proxy"]


def test_compose_waits_for_the_whole_drain(services):
    settings = read_settings({"upstream": "http://app"})
    grace = float(services["proxy"]["stop_grace_period"].removesuffix("s"))
    assert grace > settings.shutdown_delay + settings.shutdown_timeout


def test_the_load_script_is_mounted_where_it_is_run(services):
    assert mounted(services["load"], services["load"]["entrypoint"][1]).is_file()


def test_grafana_opens_on_the_dashboard_that_it_provisions(services):
    grafana = services["grafana"]
    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    providers = mounted(grafana, "/etc/grafana/provisioning/dashboards/retry-proxy.yml")
    (provider,) = read_yaml(providers)["providers"]
    assert mounted(grafana, home) == DASHBOARD
    assert mounted(grafana, provider["options"]["path"]) == DASHBOARD.parent


def test_grafana_reads_the_prometheus_that_scrapes_the_proxy(services):
    file = mounted(services["prometheus"], "/etc/prometheus/prometheus.yml")
    output_of("promtool", "check", "config", file)
    prometheus = read_yaml(file)
    assert prometheus["scrape_configs"][0]["static_configs"] == [{"targets": ["proxy:7071"]}]
    sources = mounted(services["grafana"], "/etc/grafana/provisioning/datasources/prometheus.yml")
    (source,) = read_yaml(sources)["datasources"]
    assert source["url"] == "http://prometheus:9090"
    assert source["jsonData"]["timeInterval"] == prometheus["global"]["scrape_interval"]


def test_the_dashboard_is_type_checked_against_the_grafana_that_runs(services):
    version = services["grafana"]["image"].rpartition(":")[2]
    assert f"@grafana/schema@{version} " in (ROOT / ".ci" / "tools").read_text()
