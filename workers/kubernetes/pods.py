"""Reads a pod as one of our ranks, as somebody else's use of GPUs, or as nothing that matters."""

from datetime import datetime
from typing import Literal, get_args

import msgspec
from lightkube.models.core_v1 import ContainerState, PodCondition, PodSpec, PodStatus
from lightkube.resources.core_v1 import Pod
from msgspec import Struct

from keelrack.workers.kubernetes import hooks, names
from keelrack.workers.runtime.stopping import StopRequest

CONTAINER = "rank"
DEFAULT_GRACE_S = 30  # Kubernetes' own

StopSignal = Literal["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"]

RankState = Literal[
    "starting",
    "unschedulable",  # kube-scheduler will not bind it to its node, and will try again
    "unpulled",  # the kubelet could not fetch its image, and will try again
    "stuck",  # the kubelet could not start it for another reason, and will try again
    "running",
    "ending",  # its container has ended, and the kubelet has yet to say why
    "succeeded",
    "failed",
    "evicted",  # the kubelet ended it for the node's sake
    "rejected",  # it never ran, and never will
]

# What the kubelet's reason for keeping a container waiting means.
_WAITING: dict[str | None, RankState] = {
    "InvalidImageName": "rejected",
    "ErrImageNeverPull": "rejected",
    "ErrImagePull": "unpulled",
    "ImagePullBackOff": "unpulled",
    "CreateContainerConfigError": "stuck",
    "CreateContainerError": "stuck",
}
# The kubelet's reasons for turning a pod away start like this; only the first is the node's own fault.
_DEVICE_ERROR = "UnexpectedAdmissionError"
_TURNED_AWAY = (_DEVICE_ERROR, "OutOf", "NodeAffinity", "TaintToleration", "TopologyAffinityError")
# The kubelet's reasons for ending a pod when the node runs short, shuts down, or needs room for a daemon.
_EVICTED = ("Evicted", "Terminated", "NodeShutdown", "Preempting")


class RankPod(Struct, frozen=True, kw_only=True):
    name: str
    uid: str
    key: str
    rank: int
    generation: int
    node: str
    state: RankState
    created_s: float
    started_s: float = 0
    warn_at: str = ""  # its annotation of that name
    released: bool = False  # it holds no GPUs any more
    detail: str = ""
    exit_code: int | None = None
    finished_s: float = 0
    restart_request: str = ""
    last_words: str = ""  # not in the pod's status, but read from its kubelet
    has_sidecar: bool = False
    job_id: int = 0
    ranks: int = 0
    restart: int = 0  # the generation at which its whole job last started
    node_at_fault: bool = False
    deadline_s: float | None = None  # once it is being deleted, the end of its grace period
    abandoned: bool = False  # it was left behind on a lost node
    members: str = ""  # the generation that it was last told of
    grace_s: int = DEFAULT_GRACE_S
    signal: StopSignal | None = None  # set if it has the hook that sends one
    stop: StopRequest | None = None  # set once it has been warned
    readiness_s: float = 0  # when its probe last announced news
    last_checkpoint_s: int = 0

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "evicted", "rejected")

    @property
    def cause(self) -> str:
        return self.detail if self.exit_code is None else f"exit code {self.exit_code} {self.detail}".strip()


class ForeignPod(Struct, frozen=True):
    name: str
    node: str


def read_pod(pod: Pod, cluster: str, namespace: str) -> RankPod | ForeignPod | None:
    meta, spec, status = pod.metadata, pod.spec, pod.status or PodStatus()
    if meta is None or spec is None:
        return None
    labels, annotations = meta.labels or {}, meta.annotations or {}
    released = status.phase in ("Succeeded", "Failed")
    key, rank, generation = (
        labels.get(names.KEY, ""),
        _number(labels.get(names.RANK)),
        _number(labels.get(names.GENERATION)),
    )
    # The name must fit too: a copy that somebody made to debug a rank carries the same labels.
    name = names.pod_name(key, rank, generation)
    if (meta.namespace, meta.name) != (namespace, name) or not names.is_ours(cluster, labels):
        is_daemon = any(owner.kind == "DaemonSet" for owner in meta.ownerReferences or ())
        # What a DRA claim holds cannot be seen from the pod, so it counts as GPUs. A daemon's does not: the
        # ComputeDomain driver runs one with a claim beside each of our own ranks.
        holds_gpus = not released and (_asks_for_gpus(spec) or (spec.resourceClaims and not is_daemon))
        return (
            ForeignPod(f"{meta.namespace}/{meta.name}", spec.nodeName)
            if holds_gpus and spec.nodeName
            else None
        )
    main = next((each for each in spec.containers if each.name == CONTAINER), spec.containers[0])
    states = (each.state for each in status.containerStatuses or () if each.name == CONTAINER)
    container = next(states, None) or ContainerState()
    (state, detail), exited = _state(status, container), container.terminated
    written = main.terminationMessagePolicy != "FallbackToLogsOnError"  # or else the message is output
    message = (exited.message or "") if exited else ""
    farewell = hooks.read_signs(message)
    env = {each.name: each.value for each in main.env or ()}
    changes = {each.type: each.lastTransitionTime for each in status.conditions or ()}
    probed = names.PROBED in annotations and status.phase != "Pending"
    return RankPod(
        name=name,
        uid=meta.uid or "",
        key=key,
        rank=rank,
        generation=generation,
        node=spec.nodeName or annotations.get(names.NODE, ""),
        state=state,
        created_s=_seconds(meta.creationTimestamp),
        started_s=_seconds(container.running.startedAt) if container.running else 0,
        warn_at=annotations.get(names.WARN_AT, ""),
        released=released,
        detail=detail,
        exit_code=exited.exitCode if exited else None,
        finished_s=_seconds(exited.finishedAt) if exited else 0,
        restart_request=hooks.without_signs(message) if written else "",
        has_sidecar=len(spec.containers) > 1,
        job_id=_number(env.get("KEELRACK_JOB_ID")),
        ranks=_number(env.get("KEELRACK_NUM_NODES")),
        restart=_number((spec.subdomain or "").rpartition("-g")[2]),
        # The same reason is given when the GPUs are merely taken.
        node_at_fault=status.reason == _DEVICE_ERROR and "devices unavailable" not in detail,
        deadline_s=_seconds(meta.deletionTimestamp) or None,
        abandoned=names.ABANDONED in labels,
        members=annotations.get(names.MEMBERS, ""),
        grace_s=DEFAULT_GRACE_S if (grace_s := spec.terminationGracePeriodSeconds) is None else grace_s,
        signal=next((each for each in get_args(StopSignal) if each == annotations.get(names.SIGNAL)), None),
        stop=_stop_request(annotations.get(names.STOP, "")),
        readiness_s=_seconds(changes.get("ContainersReady")) if probed else 0,
        last_checkpoint_s=farewell.checkpoint_s if farewell else 0,
    )


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def _seconds(time: datetime | None) -> float:
    return time.timestamp() if time else 0


def _stop_request(text: str) -> StopRequest | None:
    try:
        return msgspec.json.decode(text, type=StopRequest) if text else None
    except msgspec.DecodeError:
        return None


def _asks_for_gpus(spec: PodSpec) -> bool:
    return any(
        resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) and amount != "0"
        for container in (*spec.containers, *(spec.initContainers or ()))
        if container.resources
        for resource, amount in (container.resources.limits or {}).items()
    )


def _state(status: PodStatus, rank: ContainerState) -> tuple[RankState, str]:
    """The state, and its cause in a few words. Until the pod is released, an exit may yet be an eviction."""
    conditions = {(each.type, each.status): each for each in status.conditions or ()}
    cause: PodStatus | PodCondition = status
    if not status.reason:
        cause = conditions.get(("DisruptionTarget", "True"), status)
    # The rank's own container decides, since a sidecar may keep the pod running after it.
    if (exited := rank.terminated) and not cause.reason:
        detail = "" if exited.reason in (None, "Error", "Completed") else str(exited.reason)
        return "failed" if exited.exitCode else "succeeded", detail
    if status.phase == "Succeeded" and not cause.reason:
        return "succeeded", ""
    if status.phase in ("Succeeded", "Failed"):
        detail = ": ".join(filter(None, (cause.reason, cause.message))) or "the pod failed"
        # A pod that outgrows a storage limit of its own is "Evicted" too, and would be on any other node.
        if (status.reason in _EVICTED or cause is not status) and "limit" not in detail:
            return "evicted", detail
        return "rejected" if (status.reason or "").startswith(_TURNED_AWAY) else "failed", detail
    if unbound := conditions.get(("PodScheduled", "False")):
        return "unschedulable", f"{unbound.reason}: {unbound.message}"
    for each in (*(status.containerStatuses or ()), *(status.initContainerStatuses or ())):
        if (waiting := each.state and each.state.waiting) and waiting.reason in _WAITING:
            return _WAITING[waiting.reason], f"{waiting.reason}: {waiting.message or ''}"
    return "running" if status.phase == "Running" else "starting", ""
