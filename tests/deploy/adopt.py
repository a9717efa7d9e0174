"""A stranger's manifests, to which the manual's five lines are added."""

import json
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import yaml

from tests.deploy.files import DEPLOY, POLICY, output_of
from tests.support.process import ROOT

THEIRS = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop-front, labels: {team: shop}}
spec:
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec:
      initContainers:
        - name: migrate
          image: shop:7
          securityContext: &restricted
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      containers:
        - name: django
          image: shop:7
          ports: [{name: http, containerPort: 8000}]
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          volumeMounts: [{name: state, mountPath: /tmp}]
          securityContext: *restricted
      volumes: [{name: state, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  selector: {app: shop}
  ports: [{port: 80, targetPort: http}]
"""


def theirs():
    """Their Deployment, its Service, and another Deployment that wants no sidecar."""
    (deployment, service), (other, _) = (yaml.safe_load_all(THEIRS) for _ in range(2))
    other["metadata"]["name"] = "other"
    return [deployment, service, other]


def lines_to_add(heading):
    """What the manual adds under this heading, cut where it moves on to another place."""
    page = (ROOT / "docs" / "operations.md").read_text()
    block = re.search(rf"### {heading}\n.*?```diff\n(.*?)```", page, re.DOTALL)[1]
    assert len(re.findall(r"(?m)^\+", block)) <= 5
    parts = filter(None, re.split(r"(?m)^ #.*\n", block))
    return [yaml.safe_load(re.sub(r"(?m)^\+", "", part)) for part in parts]


def build(folder):
    return list(yaml.safe_load_all(output_of("kustomize", "build", folder)))


@cache
def adopted(*components):
    """What kustomize builds, by kind and name. Do not change it."""
    kustomization, label, port = lines_to_add("Kubernetes")
    deployment, service, _ = objects = theirs()
    deployment["metadata"]["labels"] |= label
    service["spec"]["ports"][0] |= port
    kustomization["components"] += [f"kubernetes/{name}" for name in components]
    kustomization["resources"] = ["theirs.yaml"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(DEPLOY / "kubernetes", folder / "kubernetes")
        shutil.copy(POLICY, folder)
        (folder / "theirs.yaml").write_text("\n---\n".join(map(json.dumps, objects)))
        (folder / "kustomization.yaml").write_text(json.dumps(kustomization))
        return {(each["kind"], each["metadata"]["name"]): each for each in build(folder)}
