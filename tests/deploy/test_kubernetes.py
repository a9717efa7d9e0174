"""What the components make of a stranger's Deployment."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import redis
import yaml

from retry_proxy.config import units
from retry_proxy.config.settings import PREFIX, Settings, parse_address, read_settings
from retry_proxy.net.listener import EVERYWHERE
from tests.deploy.adopt import adopted, theirs
from tests.deploy.files import ALERTS, DEPLOY, POLICY, alert_rules, read_yaml
from tests.support import compiled, memory_formula
from tests.support.process import ROOT, cli, free_port, program, until

KUBERNETES = DEPLOY / "kubernetes"
MONITOR = read_yaml(KUBERNETES / "monitoring" / "podmonitor.yaml")["spec"]
FILE = read_yaml(POLICY)
INBOUND = parse_address(FILE["routes"][0]["listen"])


class Pod:
    def __init__(self, *components):
        self.objects = adopted(*components)
        template = self.objects["Deployment", "shop-front"]["spec"]["template"]
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        self.proxy = self.spec["initContainers"][0]
        image = dict(re.findall(rf"({PREFIX}\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))
        env = self.proxy["env"]
        variables = image | {each["name"]: each["value"] for each in env if "value" in each}
        self.secrets = {e["name"]: e["valueFrom"]["secretKeyRef"] for e in env if "valueFrom" in e}
        self.flags = {name.removeprefix(PREFIX).lower(): text for name, text in variables.items()}
        self.settings = read_settings(self.flags)

    def volume_at(self, path):
        (mount,) = (each for each in self.proxy["volumeMounts"] if Path(each["mountPath"]) == path)
        assert "subPath" not in mount
        return next(each for each in self.spec["volumes"] if each["name"] == mount["name"])


@pytest.fixture(scope="module")
def pod():
    return Pod()


def size(quantity):
    return units.size(f"{quantity}B")


def test_a_native_sidecar_starts_first_and_nothing_of_theirs_changes(pod):
    deployment, _, other = theirs()
    assert (pod.proxy["name"], pod.proxy["restartPolicy"]) == ("retry-proxy", "Always")
    assert pod.proxy["image"] == "registry.example.com/retry-proxy"
    assert pod.flags.keys() <= Settings.model_fields.keys()
    volumes = [each for each in pod.spec["volumes"] if not each["name"].startswith("retry-proxy")]
    rest = pod.spec | {"initContainers": pod.spec["initContainers"][1:], "volumes": volumes}
    assert rest == deployment["spec"]["template"]["spec"]
    selector = pod.objects["Deployment", "shop-front"]["spec"]["selector"]
    assert selector == deployment["spec"]["selector"]  # which cannot be changed once applied
    assert pod.objects["Deployment", "other"] == other


def test_the_proxy_reads_their_policy(pod):
    name = pod.volume_at(pod.settings.config.parent)["configMap"]["name"]
    assert pod.objects["ConfigMap", name]["data"][pod.settings.config.name] == POLICY.read_text()


def test_the_service_leads_to_the_inbound_route_and_only_the_pod_reaches_the_others(pod):
    (port,) = pod.objects["Service", "shop"]["spec"]["ports"]
    assert (EVERYWHERE, port["targetPort"]) == INBOUND
    assert pod.settings.listen == ("127.0.0.1", 7070)


def test_the_admin_token_comes_from_the_optional_secret_that_the_runbook_creates(pod):
    secret = pod.secrets[f"{PREFIX}ADMIN_TOKEN"]
    assert secret["optional"]
    command = f"secret generic {secret['name']} --from-literal={secret['key']}="
    assert command in (ROOT / "docs" / "alerts.md").read_text()


def test_what_the_policy_may_write_fits_the_volumes(pod):
    limits = compiled.table(FILE).limits
    state, tmp = (pod.volume_at(path) for path in (pod.settings.state_dir, Path("/tmp")))
    assert size(state["emptyDir"]["sizeLimit"]) > 1.1 * limits.dedupe_disk
    assert size(tmp["emptyDir"]["sizeLimit"]) > limits.replay_disk


def test_the_worst_case_of_the_manuals_formula_fits_the_memory_limit(pod):
    limits, connections = compiled.table(FILE).limits, pod.settings.max_connections
    formula, routes = memory_formula.read(), len(FILE["routes"])
    needed = formula.total(routes, connections, limits.in_flight, limits.replay_memory)
    request, limit = (pod.proxy["resources"][each]["memory"] for each in ("requests", "limits"))
    assert size(request) <= formula.base < needed <= size(limit)
    assert connections > 2 * limits.in_flight
    manual = (ROOT / "docs" / "operations.md").read_text()
    assert re.search(f"requests {request}.* limit is {limit}", manual)


def test_the_probes_and_the_pod_monitor_ask_for_pages_that_the_proxy_serves(pod, upstream, proxy):
    assert MONITOR["selector"]["matchLabels"].items() <= pod.labels.items()
    ports = {port["name"]: port["containerPort"] for port in pod.proxy["ports"]}
    probes = [pod.proxy[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    running = proxy(None, "--upstream", upstream().url)
    for page in [probe["httpGet"] for probe in probes] + MONITOR["podMetricsEndpoints"]:
        assert pod.settings.admin_listen == (EVERYWHERE, ports.get(page["port"], page["port"]))
        assert running.admin(page["path"]).status == 200


def test_each_deployment_is_a_job_that_the_down_alert_watches():
    (rule,) = MONITOR["podMetricsEndpoints"][0]["relabelings"]
    found = re.fullmatch(rule["regex"], "prod;shop-front-7d9c5b6f4")
    job = re.sub(r"\$\{(\d)\}", lambda group: found[int(group[1])], rule["replacement"])
    assert (rule["targetLabel"], job) == ("job", "prod/shop-front-retry-proxy")
    assert re.fullmatch(re.search(r'job=~"(.*?)"', alert_rules()["RetryProxyDown"]["expr"])[1], job)


def test_the_prometheus_rule_has_the_alerts_as_they_are_now():
    rule = read_yaml(KUBERNETES / "monitoring" / "prometheusrule.yaml")
    assert rule["spec"] == read_yaml(ALERTS), "run: deploy/prometheus/write-rule"


def test_the_network_policy_lets_only_the_ingress_reach_the_proxy_and_nobody_the_app(pod):
    allowed = [
        (port["port"], *peer["namespaceSelector"]["matchLabels"].values())
        for rule in read_yaml(KUBERNETES / "networkpolicy.yaml")["spec"]["ingress"]
        for port in rule["ports"]
        for peer in rule.get("from") or [{}]  # a rule that names nobody admits everybody
    ]
    admin = pod.settings.admin_listen
    assert allowed == [(INBOUND.port, "ingress-nginx"), (admin.port, "monitoring")]


@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_the_fleet_component_joins_the_proxies_to_its_store(proxy, cleanup, tmp_path, end):
    fleet, env = Pod("fleet"), {"STORE_PASSWORD": f"a  $w*rd\\{end}"}
    kinds, name = ("StatefulSet", "Service", "NetworkPolicy"), "retry-proxy-store"
    store, service, policy = (fleet.objects[kind, name]["spec"] for kind in kinds)
    (valkey,) = store["template"]["spec"]["containers"]
    assert valkey["env"][0]["valueFrom"]["secretKeyRef"] == fleet.secrets["STORE_PASSWORD"]
    assert service["selector"] == store["template"]["metadata"]["labels"]
    (allowed,) = policy["ingress"][0]["from"]
    assert allowed["podSelector"]["matchLabels"].items() <= fleet.labels.items()

    port, path = free_port(), f"{Path(program('valkey-server')).parent}:{os.defpath}"
    here = "--bind", "127.0.0.1", "--port", str(port), "--dir", tmp_path
    command = *valkey["command"], *valkey["args"], *here
    server = subprocess.Popen(command, env=env | {"PATH": path}, stdout=subprocess.DEVNULL)
    cleanup.enter_context(server)
    cleanup.callback(server.kill)
    line = re.search(r"store: \{.*", (KUBERNETES / "fleet" / "kustomization.yaml").read_text())[0]
    url = f"redis://{name}:{service['ports'][0]['port']}"
    assert url in line
    file = yaml.safe_load(line.replace(url, f"redis://127.0.0.1:{port}"))
    route = {"name": "app", "upstream": f"http://127.0.0.1:{free_port()}"}
    running = proxy(file | {"routes": [route | {"policy": {"pause": {"shared": True}}}]}, env=env)
    until(lambda: running.metric("store_up"))
    with redis.Redis("127.0.0.1", port) as stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()
    assert cli("check", "--strict", running.file, env=env).returncode == 0
