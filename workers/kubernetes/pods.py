"""Reads a pod as one of our ranks, as somebody else's use of GPUs, or as nothing that matters."""

from typing import Literal, get_args

import msgspec
from lightkube.models.core_v1 import (
    ContainerState,
    ContainerStateTerminated,
    ContainerStatus,
    PodCondition,
    PodSpec,
    PodStatus,
)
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
    "stuck",  # the kubelet has tried to start it, and will try again
    "running",
    "ending",  # its container has ended, and the kubelet has yet to say why
    "succeeded",
    "failed",
    "evicted",  # the kubelet ended it for the node's sake
    "rejected",  # it never ran, and never will
]

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_STUCK = ("ErrImagePull", "ImagePullBackOff", "CreateContainerConfigError", "CreateContainerError")
# The kubelet's reasons for turning a pod away start like this; only the first is the node's own fault.
_DEVICE_ERROR = "UnexpectedAdmissionError"
_TURNED_AWAY = (_DEVICE_ERROR, "OutOf", "NodeAffinity", "TaintToleration", "TopologyAffinityError")
# The kubelet's reasons for ending a pod when the node runs short, shuts down, or needs room for a daemon.
_EVICTED = ("Evicted", "Terminated", "NodeShutdown", "Preempting")


class RankPod(Struct, frozen=True, kw_only=True):
    """`deadline_s` is set once it is being deleted: the time at which its grace period ends.

    A released pod holds no GPUs any more. An abandoned one was left behind on a lost node.
    `members` is the generation that it was last told of. `signal` is set if it has the hook that sends one,
    and `stop` once it has been warned. `readiness_s` is when its probe last announced news.
    `restart` is the generation at which its whole job last started. `warn_at` is its annotation of that name.
    """

    name: str
    uid: str
    key: str
    rank: int
    generation: int
    node: str
    state: RankState
    created_s: float
    started_s: float = 0
    warn_at: str = ""
    released: bool = False
    detail: str = ""
    exit_code: int | None = None
    finished_s: float = 0
    restart_request: str = ""
    last_words: str = ""  # not in the pod's status, but read from its kubelet
    has_sidecar: bool = False
    job_id: int = 0
    ranks: int = 0
    restart: int = 0
    node_at_fault: bool = False
    deadline_s: float | None = None
    abandoned: bool = False
    members: str = ""
    grace_s: int = DEFAULT_GRACE_S
    signal: StopSignal | None = None
    stop: StopRequest | None = None
    readiness_s: float = 0
    last_checkpoint_s: int = 0

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "evicted", "rejected")


class ForeignPod(Struct, frozen=True):
    name: str
    node: str


def read_pod(pod: Pod, cluster: str, namespace: str) -> RankPod | ForeignPod | None:
    meta, spec, status = pod.metadata, pod.spec, pod.status or PodStatus()
    if meta is None or spec is None:
        return None
    labels, annotations = meta.labels or {}, meta.annotations or {}
    released = status.phase in ("Succeeded", "Failed")
    key, rank, generation = (labels.get(label, "") for label in (names.KEY, names.RANK, names.GENERATION))
    # The name must fit too: a copy that somebody made to debug a rank carries the same labels.
    if (
        meta.namespace == namespace
        and names.is_ours(cluster, labels)
        and rank.isdecimal()
        and generation.isdecimal()
        and meta.name == names.pod_name(key, int(rank), int(generation))
    ):
        state, detail = _state(status)
        deadline, exited = meta.deletionTimestamp, _exit_of(status)
        main = next((each for each in spec.containers if each.name == CONTAINER), spec.containers[0])
        written = main.terminationMessagePolicy != "FallbackToLogsOnError"  # or else the message is output
        message = (exited.message or "") if exited else ""
        farewell = hooks.read_signs(message)
        env = {each.name: each.value for each in main.env or ()}
        return RankPod(
            name=meta.name,
            uid=meta.uid or "",
            key=key,
            rank=int(rank),
            generation=int(generation),
            node=spec.nodeName or annotations.get(names.NODE, ""),
            state=state,
            created_s=meta.creationTimestamp.timestamp() if meta.creationTimestamp else 0,
            started_s=_started_s(status),
            warn_at=annotations.get(names.WARN_AT, ""),
            released=released,
            detail=detail,
            exit_code=exited.exitCode if exited else None,
            finished_s=exited.finishedAt.timestamp() if exited and exited.finishedAt else 0,
            restart_request=hooks.without_signs(message) if written else "",
            has_sidecar=len(spec.containers) > 1,
            job_id=_number(env.get("KEELRACK_JOB_ID")),
            ranks=_number(env.get("KEELRACK_NUM_NODES")),
            restart=_number((spec.subdomain or "").rpartition("-g")[2]),
            # The same reason is given when the GPUs are merely taken.
            node_at_fault=status.reason == _DEVICE_ERROR and "devices unavailable" not in detail,
            deadline_s=deadline.timestamp() if deadline else None,
            abandoned=names.ABANDONED in labels,
            members=annotations.get(names.MEMBERS, ""),
            grace_s=DEFAULT_GRACE_S if (grace_s := spec.terminationGracePeriodSeconds) is None else grace_s,
            signal=next(
                (each for each in get_args(StopSignal) if each == annotations.get(names.SIGNAL)), None
            ),
            stop=_stop_request(annotations.get(names.STOP, "")),
            readiness_s=_readiness_s(status) if names.PROBED in annotations else 0,
            last_checkpoint_s=farewell.checkpoint_s if farewell else 0,
        )
    is_daemon = any(owner.kind == "DaemonSet" for owner in meta.ownerReferences or ())
    # What a DRA claim holds cannot be seen from the pod, so it counts as GPUs. A daemon's does not: the
    # ComputeDomain driver runs one with a claim beside each of our own ranks.
    holds_gpus = _asks_for_gpus(spec) or (bool(spec.resourceClaims) and not is_daemon)
    if holds_gpus and spec.nodeName and not released:
        return ForeignPod(f"{meta.namespace}/{meta.name}", spec.nodeName)
    return None


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


def _stop_request(text: str) -> StopRequest | None:
    try:
        return msgspec.json.decode(text, type=StopRequest) if text else None
    except msgspec.DecodeError:
        return None


def _readiness_s(status: PodStatus) -> float:
    changes = (each.lastTransitionTime for each in status.conditions or () if each.type == "ContainersReady")
    changed = next(changes, None)
    return changed.timestamp() if changed and status.phase != "Pending" else 0


def _asks_for_gpus(spec: PodSpec) -> bool:
    return any(
        resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) and amount != "0"
        for container in (*spec.containers, *(spec.initContainers or ()))
        if container.resources
        for resource, amount in (container.resources.limits or {}).items()
    )


def _state(status: PodStatus) -> tuple[RankState, str]:
    """The state, and its cause in a few words. Until the pod is released, an exit may yet be an eviction."""
    conditions = {(each.type, each.status): each for each in status.conditions or ()}
    cause: PodStatus | PodCondition = status
    if not status.reason:
        cause = conditions.get(("DisruptionTarget", "True"), status)
    # The rank's own container decides, since a sidecar may keep the pod running after it.
    if (exited := _exit_of(status)) and not cause.reason:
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
    for reason, message in map(
        _waiting, (*(status.containerStatuses or ()), *(status.initContainerStatuses or ()))
    ):
        if reason in _HOPELESS + _STUCK:
            return "rejected" if reason in _HOPELESS else "stuck", f"{reason}: {message}"
    return "running" if status.phase == "Running" else "starting", ""


def _rank_container(status: PodStatus) -> ContainerState:
    states = (each.state for each in status.containerStatuses or () if each.name == CONTAINER)
    return next(states, None) or ContainerState()


def _exit_of(status: PodStatus) -> ContainerStateTerminated | None:
    return _rank_container(status).terminated


def _started_s(status: PodStatus) -> float:
    running = _rank_container(status).running
    return running.startedAt.timestamp() if running and running.startedAt else 0


def _waiting(container: ContainerStatus) -> tuple[str, str]:
    waiting = container.state.waiting if container.state else None
    return (waiting.reason or "", waiting.message or "") if waiting else ("", "")
