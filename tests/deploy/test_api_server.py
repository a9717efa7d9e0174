"""Everything under deploy/kubernetes, as a real Kubernetes API server judges it. No pod runs."""

import contextlib
import copy
import json
import secrets
import subprocess
import time

import pytest
import trustme

from tests.deploy.adopt import adopted, build
from tests.deploy.files import DEPLOY, read_yaml, run
from tests.support.process import free_port, program

KUBERNETES = DEPLOY / "kubernetes"
HOST = "127.0.0.1"


def _object(**properties):
    return {"type": "object", "properties": properties}


def _list(items):
    return {"type": "array", "items": items}


def _definition(kind, **spec):
    schema = {"openAPIV3Schema": _object(spec=_object(**spec))}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


# The operator's own definitions are in no package that we install. These have just the fields that
# we use, with the operator's types, so a misspelt or further field is refused.
_TEXT = {"type": "string"}
_PAIRS = {"type": "object", "additionalProperties": _TEXT}
_RELABEL = _object(sourceLabels=_list(_TEXT), regex=_TEXT, replacement=_TEXT, targetLabel=_TEXT)
_RULE = _object(alert=_TEXT, expr=_TEXT, labels=_PAIRS, annotations=_PAIRS, **{"for": _TEXT})
PREREQUISITES = [
    _definition(
        "PodMonitor",
        namespaceSelector=_object(any={"type": "boolean"}),
        selector=_object(matchLabels=_PAIRS),
        podMetricsEndpoints=_list(
            _object(port=_TEXT, path=_TEXT, interval=_TEXT, relabelings=_list(_RELABEL))
        ),
    ),
    _definition("PrometheusRule", groups=_list(_object(name=_TEXT, rules=_list(_RULE)))),
    {
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {
            "name": "restricted",
            # `enforce` judges only pods. `warn` judges the templates of workloads.
            "labels": {
                f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
            },
        },
    },
]


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._processes = []
        port, token = free_port(), secrets.token_hex()
        authority, pem = trustme.CA(), folder / "server.pem"
        issued = authority.issue_cert(HOST, key_type=trustme.KeyType.RSA)
        issued.private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
        (folder / "kubeconfig").touch()
        self._flags = [
            *(f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/cache"),
            *(f"--server=https://{HOST}:{port}", f"--certificate-authority={folder}/ca.pem"),
            *(f"--token={token}", "--namespace=restricted"),
        ]
        clients, peers = (f"http://{HOST}:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            *(
                f"--data-dir={folder}/etcd",
                "--unsafe-no-fsync",
                f"--initial-cluster=default={peers}",
            ),
            *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
        )
        self._start(
            "kube-apiserver",
            *(f"--etcd-servers={clients}", f"--bind-address={HOST}", f"--secure-port={port}"),
            *(f"--advertise-address={HOST}", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={pem}", f"--tls-private-key-file={pem}"),
            *(f"--service-account-key-file={pem}", f"--service-account-signing-key-file={pem}"),
            *(f"--service-account-issuer=https://{HOST}", "--service-cluster-ip-range=10.0.0.0/24"),
            *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
            # No controller runs that would make the namespace's service account.
            "--disable-admission-plugins=ServiceAccount",
        )
        self._until_it_succeeds("get", "--raw=/readyz")
        self._until_it_succeeds("apply", "--filename=-", objects=PREREQUISITES)
        self._until_it_succeeds("get", "podmonitors,prometheusrules")

    def judge(self, objects):
        flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return self._kubectl("create", *flags, "--filename=-", objects=objects)

    def _kubectl(self, *arguments, objects=()):
        return run("kubectl", *self._flags, *arguments, input="\n".join(map(json.dumps, objects)))

    def _start(self, name, *flags):
        log = self._stack.enter_context((self._folder / f"{name}.log").open("w"))
        process = subprocess.Popen([program(name), *flags], stdout=log, stderr=log)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._processes.append(process)

    def _until_it_succeeds(self, *arguments, objects=()):
        deadline = time.monotonic() + 90
        while (result := self._kubectl(*arguments, objects=objects)).returncode:
            running = all(process.poll() is None for process in self._processes)
            assert running, f"a server has stopped; see the logs in {self._folder}"
            assert time.monotonic() < deadline, result.stderr
            time.sleep(0.3)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


def pods_of(objects):
    """What the workloads' controllers would create."""
    pods = []
    for workload in (each["spec"] for each in objects if "template" in each.get("spec", {})):
        spec = workload["template"]["spec"]
        claims = [each["metadata"]["name"] for each in workload.get("volumeClaimTemplates", [])]
        volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
        spec = spec | {"volumes": spec.get("volumes", []) + volumes}
        metadata = {"name": f"pod-{len(pods)}"}
        pods.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    return pods


@pytest.mark.parametrize("components", [(), ("fleet",)])
def test_the_server_accepts_each_object_and_pod_with_no_warning(cluster, components):
    objects = [*adopted(*components).values(), *build(KUBERNETES / "monitoring")]
    objects += [] if components else [read_yaml(KUBERNETES / "networkpolicy.yaml")]
    objects += pods_of(objects)
    result = cluster.judge(objects)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("created (server dry run)") == len(objects)


def test_every_manifest_belongs_to_its_kustomization():
    for path in KUBERNETES.glob("*/*.y*ml"):
        if path.name != "kustomization.yaml":
            assert path.name in (path.parent / "kustomization.yaml").read_text(), path


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"readynessProbe": {}}, "unknown field"),
        ({"ports": [{"containerPort": 70700}]}, "must be between 1 and 65535"),
        ({"securityContext": {}}, 'forbidden: violates PodSecurity "restricted'),
    ],
)
def test_the_server_refuses_a_bad_sidecar(cluster, change, words):
    deployment = copy.deepcopy(adopted()["Deployment", "shop-front"])
    deployment["spec"]["template"]["spec"]["initContainers"][0] |= change
    assert words in cluster.judge([deployment, *pods_of([deployment])]).stderr


def test_the_server_refuses_a_bad_field_for_the_operator(cluster):
    for each in build(KUBERNETES / "monitoring"):
        assert "unknown field" in cluster.judge([each | {"spec": {"endpoints": []}}]).stderr
