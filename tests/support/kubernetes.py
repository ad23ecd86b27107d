"""A real kube-apiserver and etcd on loopback, with the parts of an administrator and of kubelets."""

import base64
import contextlib
import re
import secrets
import ssl
import subprocess
import time
from pathlib import Path

import httpx
import yaml

from tests.support.processes import free_ports, wait_until
from tests.support.tools import tool

DEPLOY = Path(__file__).resolve().parents[2] / "deploy" / "kubernetes"
NAMESPACE = "keelrack-jobs"
CLIQUE = "nvidia.com/gpu.clique"
EXECUTOR = "system:serviceaccount:keelrack:keelrack-executor"

COMPUTE_DOMAIN_CRD = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: computedomains.resource.nvidia.com}
spec:
  group: resource.nvidia.com
  scope: Namespaced
  names: {kind: ComputeDomain, plural: computedomains}
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


class ControlPlane:
    def __init__(self, directory):
        self.directory = directory
        self.etcd, self.apiserver = tool("etcd", "kubernetes"), tool("kube-apiserver", "kubernetes")
        self.port, self.etcd_port, self.peer_port = free_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate = directory / "certificates" / "apiserver.crt"
        self.tokens = {user: secrets.token_hex(16) for user in ("admin", EXECUTOR, "nobody")}
        self.processes = {}

    def start(self):
        client, peer = f"http://127.0.0.1:{self.etcd_port}", f"http://127.0.0.1:{self.peer_port}"
        self._spawn(
            self.etcd,
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )
        groups = {"admin": "system:masters"}
        lines = [
            f"{token},{user},{user},{groups.get(user, 'users')}\n" for user, token in self.tokens.items()
        ]
        (self.directory / "tokens.csv").write_text("".join(lines))
        self.start_apiserver()

    def start_apiserver(self):
        # The server makes its serving key before it reads the service accounts' key, so one does for both.
        key = self.certificate.with_suffix(".key")
        process = self._spawn(
            self.apiserver,
            f"--etcd-servers=http://127.0.0.1:{self.etcd_port}",
            f"--cert-dir={self.certificate.parent}",
            f"--secure-port={self.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--service-account-issuer=keelrack-tests",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--token-auth-file={self.directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        )

        def is_ready():
            assert process.poll() is None, (self.directory / "kube-apiserver.log").read_text()[-3000:]
            with contextlib.suppress(OSError, httpx.HTTPError), self.client("admin") as client:
                return client.get("/readyz").is_success

        wait_until(is_ready, 180)

    @contextlib.contextmanager
    def kube_scheduler(self):
        """The real scheduler. Without it, `Admin` binds each pod as it sets its status."""
        program = tool("kube-scheduler", "kubernetes")
        self._spawn(
            program, f"--kubeconfig={self.kubeconfig('admin')}", "--secure-port=0", "--leader-elect=false"
        )
        try:
            yield
        finally:
            self.kill(program)

    def kill(self, program):
        if process := self.processes.pop(program, None):
            process.kill()
            process.wait()

    def stop(self):
        self.kill(self.apiserver)
        self.kill(self.etcd)

    def client(self, user):
        return httpx.Client(
            base_url=self.url,
            verify=ssl.create_default_context(cafile=self.certificate),
            headers={"Authorization": f"Bearer {self.tokens[user]}"},
            timeout=60,
            trust_env=False,
        )

    def kubeconfig(self, user=EXECUTOR):
        path = self.directory / f"{user.rpartition(':')[2]}.kubeconfig"
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.tokens[user]}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}
            ],
            "current-context": "test",
        }
        path.write_text(yaml.safe_dump(config))
        return path

    def _spawn(self, program, *arguments):
        with (self.directory / f"{Path(program).name}.log").open("a") as log:
            self.processes[program] = subprocess.Popen([program, *arguments], stdout=log, stderr=log)
        return self.processes[program]


def path_of(kind, name="", namespace=NAMESPACE, version="v1"):
    if kind == "ComputeDomain":
        version = "resource.nvidia.com/v1beta1"
    prefix = "/api/v1" if version == "v1" else f"/apis/{version}"
    scope = f"/namespaces/{namespace}" if namespace and kind != "Node" else ""
    plural = f"{kind.lower()}es" if kind.endswith("s") else f"{kind.lower()}s"
    return f"{prefix}{scope}/{plural}/{name}".rstrip("/")


class Admin:
    """Changes the cluster as its administrator and its kubelets would."""

    def __init__(self, control_plane):
        self.control_plane = control_plane
        self.http = control_plane.client("admin")

    def create(self, manifest, **params):
        namespace = manifest["metadata"].get("namespace")
        path = path_of(manifest["kind"], namespace=namespace, version=manifest["apiVersion"])
        return self._send("POST", path, json=manifest, params={"fieldValidation": "Strict", **params})

    def patch(self, path, patch):
        return self._send("PATCH", path, json=patch, headers={"Content-Type": "application/merge-patch+json"})

    def items(self, kind, namespace=NAMESPACE):
        return self._send("GET", path_of(kind, namespace=namespace))["items"]

    def delete(self, kind, name, namespace=NAMESPACE, **params):
        response = self.http.delete(path_of(kind, name, namespace), params=params)
        assert response.is_success or response.status_code == 404, response.text

    def clear(self):
        for namespace in (NAMESPACE, "default"):
            self.delete("Pod", "", namespace, gracePeriodSeconds=0)
        for kind in ("Node", "ConfigMap", "Service", "Secret", "ComputeDomain"):
            self.delete(kind, "")

    def add_node(self, name, rack=None, *, labels=None, gpus=4, ready="True", **spec):
        labels = {**({CLIQUE: rack} if rack else {}), **(labels or {})}
        counts = {"nvidia.com/gpu": str(gpus), "cpu": "144", "memory": "960Gi", "pods": "110"}
        status = {
            "capacity": counts,
            "allocatable": counts,
            "conditions": [{"type": "Ready", "status": ready}],
        }
        metadata = {"name": name, "labels": labels}
        self.create(
            {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status}
        )

    def add_rack(self, rack, size):
        for index in range(1, size + 1):
            self.add_node(f"{rack}-n{index}", rack)

    def set_conditions(self, node, **conditions):
        listed = [
            {"type": kind, "status": status} for kind, status in {"Ready": "True", **conditions}.items()
        ]
        self.patch(path_of("Node", node) + "/status", {"status": {"conditions": listed}})

    def set_unschedulable(self, node, unschedulable=True):
        self.patch(path_of("Node", node), {"spec": {"unschedulable": unschedulable}})

    def set_taints(self, node, *taints):
        self.patch(path_of("Node", node), {"spec": {"taints": list(taints)}})

    def add_foreign_pod(self, name, node, *, namespace="default", labels=None, gpus=4):
        container = {"name": "main", "image": "theirs", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
        metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
        spec = {"nodeName": node, "containers": [container]}
        return self.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})

    def add_secret(self, name, **values):
        metadata = {"name": name, "namespace": NAMESPACE}
        self.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values})

    def secrets_of(self, pod):
        """The variables that a kubelet would take from Secrets."""
        found = {}
        for entry in pod["spec"]["containers"][0]["env"]:
            if source := entry.get("valueFrom", {}).get("secretKeyRef"):
                data = self._send("GET", path_of("Secret", source["name"]))["data"]
                found[entry["name"]] = base64.b64decode(data[source["key"]]).decode()
        return found

    def ranks(self, job):
        """The job's pods that are not being deleted, by rank."""
        pods = [pod for pod in self.pods(job) if "deletionTimestamp" not in pod["metadata"]]
        return {int(pod["metadata"]["labels"]["keelrack/rank"]): pod for pod in pods}

    def pods(self, job):
        return [
            p for p in self.items("Pod") if p["metadata"].get("annotations", {}).get("keelrack/job") == job
        ]

    def terminating(self):
        return [pod for pod in self.items("Pod") if "deletionTimestamp" in pod["metadata"]]

    def bind(self, pod):
        """What kube-scheduler does with a pod that fits. Binding one twice changes nothing."""
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": node_of(pod)}}
        response = self.http.post(
            path_of("Pod", name, pod["metadata"]["namespace"]) + "/binding", json=binding
        )
        assert response.is_success or response.status_code == 409, response.text

    def set_status(self, pod, phase, state=None, **status):
        self.bind(pod)
        if state:
            name = pod["spec"]["containers"][0]["name"]
            container = {"name": name, "state": state, "image": "", "imageID": "", "ready": False}
            status["containerStatuses"] = [{**container, "restartCount": 0}]
        path = path_of("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
        self.patch(f"{path}/status", {"status": {"phase": phase, **status}})

    def start(self, *pods):
        for pod in pods:
            self.set_status(
                pod, "Running", {"running": {"startedAt": time.strftime("%FT%TZ", time.gmtime())}}
            )

    def finish(self, *pods, code=0):
        for pod in pods:
            self.set_status(pod, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code}})

    def remove(self, *pods):
        """What a kubelet does once a deleted pod's containers have ended."""
        for pod in pods:
            self.delete("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"], gracePeriodSeconds=0)

    def _send(self, method, path, **arguments):
        response = self.http.request(method, path, **arguments)
        assert response.is_success, response.text
        return response.json()


def expand(text, variables):
    """What a kubelet makes of a command's word or a variable's value."""

    def value(match):
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", value, text)


def environment(pod):
    """The plain variables that the pod's container would see."""
    variables = {}
    for entry in pod["spec"]["containers"][0]["env"]:
        if "valueFrom" not in entry:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
    return variables


def uids(ranks):
    return {rank: pod["metadata"]["uid"] for rank, pod in ranks.items()}


def node_of(pod):
    """The node that the pod is bound to, or else the one that it requires."""
    if "nodeName" in pod["spec"]:
        return pod["spec"]["nodeName"]
    required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return required["nodeSelectorTerms"][0]["matchFields"][-1]["values"][0]
