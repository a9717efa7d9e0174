"""The deployment files, as the programs that read them see them."""

import json
import re
import subprocess

import yaml

from tests.support.process import ROOT, program

DEPLOY = ROOT / "deploy"
POLICY = DEPLOY / "retry-proxy.yaml"
ALERTS = DEPLOY / "prometheus" / "alerts.yml"
DASHBOARD = DEPLOY / "grafana" / "dashboards" / "retry-proxy.json"


def run(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def output_of(name, *arguments, **options):
    """What the program printed. It must succeed."""
    result = run(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def compose_services():
    text = output_of("docker-compose", "--profile", "fleet", "config", "--format", "json", cwd=ROOT)
    return json.loads(text)["services"]


def alert_rules():
    return {rule["alert"]: rule for rule in read_yaml(ALERTS)["groups"][0]["rules"]}


def dashboard():
    return json.loads(DASHBOARD.read_text())


def expand(query, **values):
    """As Grafana does, with every variable that is not given at All."""
    every = {each["name"]: each.get("allValue") for each in dashboard()["templating"]["list"]}
    values = every | {f"__{name}": value for name, value in values.items()}
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], query)


def queries_of(title):
    """Those of a panel, or that of a column of the table."""
    columns = {each["legendFormat"]: [each] for each in panels()["Routes"]["targets"]}
    return columns.get(title) or panels()[title]["targets"]


def panels():
    return {panel["title"]: panel for panel in dashboard()["panels"] if panel["type"] != "row"}
