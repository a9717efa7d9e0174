"""The committed dashboard. Its queries are run in test_prometheus.py."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from retry_proxy.telemetry.metrics import FAMILIES
from tests.deploy.files import DASHBOARD, DEPLOY, dashboard, panels, run
from tests.support.process import ROOT

NODE_MODULES = ROOT / ".tools" / "lib" / "node_modules"


def test_the_committed_json_is_what_make_dashboard_writes(tmp_path):
    importlib.import_module("grafana_foundation_sdk")  # skips the test if that is missing
    script = DEPLOY / "grafana" / "build_dashboard.py"
    subprocess.run([sys.executable, script, tmp_path / "fresh.json"], check=True)
    assert (tmp_path / "fresh.json").read_text() == DASHBOARD.read_text()


def test_every_panel_has_a_unit_and_a_description_and_obeys_the_variables():
    variables = [each["name"] for each in dashboard()["templating"]["list"]]
    assert variables == ["datasource", "job", "instance", "route"]
    for module in ("fallback.layer", "inject.transport", "control.overrides"):  # each adds a metric
        importlib.import_module(f"retry_proxy.features.{module}")
    routed = tuple(f"retry_proxy_{family.name}" for family in FAMILIES)
    for panel in panels().values():
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"
        for target in panel["targets"]:
            assert 'job=~"$job", instance=~"$instance"' in target["expr"]
            for name, filters in re.findall(r"(retry_proxy_\w+)(\{.*?\})?", target["expr"]):
                assert ('route=~"$route"' in filters) == name.startswith(routed)


def test_the_panels_fill_the_grid_with_no_gap_or_overlap():
    places = [panel["gridPos"] for panel in dashboard()["panels"]]
    cells = sorted(
        (at["y"] + down, at["x"] + across)
        for at in places
        for down in range(at["h"])
        for across in range(at["w"])
    )
    assert cells == [divmod(number, 24) for number in range(len(cells))]


def test_grafanas_schema_accepts_the_dashboard_and_refuses_damaged_copies(tmp_path):
    if not (NODE_MODULES / "@grafana" / "schema").is_dir():
        pytest.skip("@grafana/schema is not installed")
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    shutil.copy(Path(__file__).with_name("dashboard_types.ts"), tmp_path)
    text = DASHBOARD.read_text()
    copies = {
        "committed.ts": text,
        "wrong_choice.ts": text.replace('"showPoints": "never"', '"showPoints": "no"', 1),
        "wrong_key.ts": text.replace('"mergeValues"', '"mergeValue"', 1),
        "wrong_type.ts": text.replace('"multi": true', '"multi": "true"', 1),
    }
    for name, content in copies.items():
        (tmp_path / name).write_text(
            f'import type {{ Checked }} from "./dashboard_types";\nconst it: Checked = {content}'
        )
    flags = ("--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--lib", "es2022")
    report = run("tsc", *flags, *copies, cwd=tmp_path).stdout
    refused = set(re.findall(r"^(\S+)\(\d+,\d+\): error", report, re.MULTILINE))
    assert refused == copies.keys() - {"committed.ts"}, report
