"""The objects that a job's record stands for: its ConfigMap, pods, service, key and ComputeDomain."""

import re
from collections.abc import Mapping

from keelrack.events.schema import LayoutCommand, Run
from keelrack.workers.intake.node_signs import GPU_RESOURCE
from keelrack.workers.intake.racks import NVL72_GPUS_PER_NODE
from keelrack.workers.kubernetes import hooks, names
from keelrack.workers.kubernetes.api import Impossible
from keelrack.workers.kubernetes.names import Manifest
from keelrack.workers.kubernetes.pods import CONTAINER, DEFAULT_GRACE_S
from keelrack.workers.kubernetes.record import JobRecord
from keelrack.workers.kubernetes.template import Blueprint
from keelrack.workers.runtime import launch
from keelrack.workers.runtime.stopping import grace_of

_ADDRESSES = "SKYPILOT_NODE_IPS"
_INLINE_BYTES = 4096  # a longer list of addresses is stored once, not in every pod
_VARIABLE_BYTES = 128 * 1024 - 32  # Linux starts no process that has a longer variable
_CLAIM = "compute-domain-channel"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def literal(text: str) -> str:
    """Kubernetes turns `$(NAME)` into a variable's value and `$$` into `$`. This survives both."""
    return re.sub(r"\$(?![A-Za-z0-9_{])", "$$", text)


class JobManifests:
    """`owner_uid` is that of the job's ConfigMap, which owns the rest.

    `secrets` has, for each of the job's secrets, the Secret that holds it.
    """

    def __init__(
        self, blueprint: Blueprint, record: JobRecord, owner_uid: str = "", secrets: Mapping[str, str] = {}
    ) -> None:
        assert isinstance(record.command, LayoutCommand)
        self._blueprint, self._record, self._command = blueprint, record, record.command
        self._run, self._owner_uid, self._secrets = record.command.run or Run(), owner_uid, secrets
        self._key = names.key_of(blueprint.cluster, record.command.job)
        self.service_name = names.service_name(self._key, record.restart)
        self.has_compute_domain = blueprint.options.compute_domain and len(record.starts) > 1
        spec, container = blueprint.spec, blueprint.container
        self._grace_s = int(grace_of(self._run, spec.get("terminationGracePeriodSeconds", DEFAULT_GRACE_S)))
        # The hooks take process 1 for the rank, which it is only in a process namespace of its own.
        hooked = not (spec.get("hostPID") or spec.get("shareProcessNamespace"))
        self._probed = hooked and "readinessProbe" not in container
        self._signalled = hooked and "preStop" not in container.get("lifecycle", {})
        # A pod's DNS search path completes these, whatever the cluster's domain is.
        hosts = (names.hostname(rank, record.digits) for rank in range(len(record.starts)))
        self._members = launch.members_of(self._command, [f"{host}.{self.service_name}" for host in hosts])

    def files(self) -> dict[str, str]:
        """The keys of the ConfigMap that pods read.

        A pod mounts its own permit, and a kubelet starts no pod whose mount is missing. So one that a
        slow executor creates after a newer command has withdrawn the permit never runs.
        """
        return {
            hooks.MEMBERS_FILE: launch.members_file(self._members).decode(),
            _ADDRESSES: "\n".join(member.address for member in self._members.members),
            **{names.permit_key(rank, start): "" for rank, start in enumerate(self._record.starts)},
        }

    def service(self) -> Manifest:
        # Ranks look each other up before any of them is ready.
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True}
        return self._shared("v1", "Service", spec={**spec, "selector": {names.SERVICE: self.service_name}})

    def job_key(self, service_uid: str) -> Manifest:
        """The first executor to create it chooses the key. It is deleted with the service."""
        secret = self._shared(
            "v1", "Secret", immutable=True, stringData={launch.JOB_KEY: launch.new_job_key()}
        )
        owner = {"apiVersion": "v1", "kind": "Service", "name": self.service_name, "uid": service_uid}
        secret["metadata"]["ownerReferences"] = [owner]
        return secret

    def compute_domain(self) -> Manifest:
        channel = {"resourceClaimTemplate": {"name": self.service_name}, "allocationMode": "Single"}
        spec = {"numNodes": 0, "channel": channel}
        return self._shared("resource.nvidia.com/v1beta1", "ComputeDomain", spec=spec)

    def pod(self, rank: int, node_gpus: int | None) -> Manifest:
        start, member = self._record.starts[rank], self._members.members[rank]
        shared = self._command.slices[member.slice].gpus
        metadata = self._metadata(names.pod_name(self._key, rank, start), start)
        labels = {names.RANK: str(rank), names.SERVICE: self.service_name}
        metadata["labels"] = {**self._blueprint.metadata.get("labels", {}), **metadata["labels"], **labels}
        metadata["annotations"] = {
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            **self._blueprint.metadata.get("annotations", {}),
            **metadata["annotations"],
            names.MEMBERS: str(self._record.generation),
            names.NODE: member.node,
        }
        spec = {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            **self._blueprint.spec,
            "affinity": _pinned(self._blueprint.spec.get("affinity", {}), member.node),
            "hostname": names.hostname(rank, self._record.digits),
            "subdomain": self.service_name,
            "restartPolicy": "Never",
            # With 0, deleting a pod would not wait for its kubelet to say that it has ended.
            "terminationGracePeriodSeconds": max(self._grace_s, 1),
            "containers": [self._container(rank, len(shared or ()) or node_gpus or NVL72_GPUS_PER_NODE)],
        }
        self._blueprint.run_as_owner(spec, self._command.user)
        if spec.get("hostNetwork"):  # or the ranks could not look each other up
            spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        items = [
            {"key": hooks.MEMBERS_FILE, "path": hooks.MEMBERS_FILE},
            {"key": names.permit_key(rank, start), "path": "permit"},
        ]
        _mount(spec, hooks.CONFIG_DIR, {"name": "keelrack", "configMap": {"name": self._key, "items": items}})
        # NCCL and data loaders need far more than a container's default of 64 MB.
        _mount(spec, "/dev/shm", {"name": "keelrack-shm", "emptyDir": {"medium": "Memory"}})
        _mount(spec, hooks.RUN_DIR, {"name": "keelrack-run", "emptyDir": {"medium": "Memory"}})
        self._add_hooks(metadata["annotations"], spec)
        if self.has_compute_domain:
            _append(spec, "resourceClaims", {"name": _CLAIM, "resourceClaimTemplateName": self.service_name})
            _append(spec["containers"][0]["resources"], "claims", {"name": _CLAIM})
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def _add_hooks(self, annotations: dict[str, str], spec: Manifest) -> None:
        container = spec["containers"][0]
        if self._probed:
            annotations[names.PROBED] = "true"
            container["readinessProbe"] = hooks.readiness_probe(self._run)
        if self._signalled:
            annotations[names.SIGNAL] = self._run.stop_signal
            pre_stop = hooks.pre_stop(self._command.job, self._run, self._grace_s)
            container["lifecycle"] = {**container.get("lifecycle", {}), "preStop": pre_stop}
        if self._probed or self._signalled:
            items = [
                {"path": path, "fieldRef": {"fieldPath": f"metadata.annotations['{name}']"}}
                for path, name in ((hooks.REQUEST_FILE, names.STOP), (hooks.WARNING_FILE, names.WARN_AT))
            ]
            _mount(spec, hooks.REQUEST_DIR, {"name": "keelrack-stop", "downwardAPI": {"items": items}})

    def _container(self, rank: int, gpus: int) -> Manifest:
        run, container = self._run, dict(self._blueprint.container)
        if not (image := run.image or self._blueprint.options.image or container.get("image")):
            raise Impossible(
                "the job names no image: give it `run.image`, or start the executor with --image"
            )
        if run.progress == "heartbeat" and run.hang_after_s and not self._probed:
            raise Impossible(
                "the pod template leaves out the probe that sees heartbeats; use --progress output"
            )
        if run.warn_before_s and not self._probed:
            raise Impossible("the pod template leaves out the probe that warns of the time limit")
        container.update(terminationMessagePath=hooks.RESTART_FILE, terminationMessagePolicy="File")
        resources = dict(container.get("resources", {}))
        for bound in ("limits", "requests"):
            resources[bound] = {**resources.get(bound, {}), GPU_RESOURCE: str(gpus)}
        container.update(name=CONTAINER, image=image, resources=resources, env=self._environment(rank, gpus))
        if run.mounts:
            container["volumeMounts"] = self._blueprint.volume_mounts(run.mounts)
        if run.command:
            container.pop("args", None)
            container["command"] = [literal(word) for word in run.command]
        if workdir := launch.working_directory(run, self._blueprint.has_storage_at):
            container["workingDir"] = workdir
        return container

    def _environment(self, rank: int, gpus: int) -> list[Manifest]:
        # The device plugin picks the GPUs, and the container sees them numbered from 0.
        values = launch.launch_environment(
            self._command, self._members, rank, gpus=range(gpus), files=hooks.FILES, grace_s=self._grace_s
        )
        entries: dict[str, Manifest] = {name: {"value": literal(value)} for name, value in values.items()}
        if len(values[_ADDRESSES]) > _VARIABLE_BYTES:
            del entries[_ADDRESSES]
        elif len(values[_ADDRESSES]) > _INLINE_BYTES and self._command.recovery != "slice":
            entries[_ADDRESSES] = {"valueFrom": {"configMapKeyRef": {"name": self._key, "key": _ADDRESSES}}}
        secrets = {
            name: at for name, at in self._secrets.items() if name in self._run.env or name not in entries
        }
        for name, secret in (secrets | {launch.JOB_KEY: self.service_name}).items():
            entries[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
        site = [entry for entry in self._blueprint.container.get("env", ()) if entry["name"] not in entries]
        return [*site, *({"name": name, **entry} for name, entry in entries.items())]

    def _shared(self, version: str, kind: str, **content: object) -> Manifest:
        metadata = self._metadata(self.service_name, self._record.restart)
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **content}

    def _metadata(self, name: str, generation: int) -> Manifest:
        metadata = names.job_metadata(self._blueprint.cluster, self._command.job, self._record.journal)
        metadata["labels"][names.GENERATION] = str(generation)
        # With a controller among its owners, `kubectl drain` needs no --force to evict a pod.
        owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": self._key, "controller": True}
        owners = [{**owner, "uid": self._owner_uid}] if self._owner_uid else []
        return {"name": name, **metadata, "ownerReferences": owners}


def _pinned(affinity: Manifest, node: str) -> Manifest:
    """The template's affinity, narrowed to one node.

    Setting `nodeName` would go round kube-scheduler, which alone allocates a pod's ResourceClaims.
    """
    terms = affinity.get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    name = {"key": "metadata.name", "operator": "In", "values": [node]}
    narrowed = [{**term, "matchFields": [*term.get("matchFields", ()), name]} for term in terms]
    return {**affinity, "nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": narrowed}}}


def _append(parent: Manifest, field: str, entry: Manifest) -> None:
    """Makes a new list, since the old one may be the template's."""
    parent[field] = [*parent.get(field, ()), entry]


def _mount(spec: Manifest, path: str, volume: Manifest) -> None:
    container = spec["containers"][0]
    if all(mount["mountPath"] != path for mount in container.get("volumeMounts", ())):
        _append(spec, "volumes", volume)
        _append(container, "volumeMounts", {"name": volume["name"], "mountPath": path})
