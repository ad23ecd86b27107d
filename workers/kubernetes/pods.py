"""Reads a pod as one of our ranks, as somebody else's use of GPUs, or as nothing that matters."""

from typing import Literal

from lightkube.models.core_v1 import ContainerStatus, PodSpec, PodStatus
from lightkube.resources.core_v1 import Pod
from msgspec import Struct

from keelrack.workers.kubernetes import names

CONTAINER = "rank"

# stuck: the kubelet has tried to start it and will try again. rejected: it never ran, and never will.
RankState = Literal["starting", "stuck", "running", "succeeded", "failed", "rejected"]

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_STUCK = ("ErrImagePull", "ImagePullBackOff", "CreateContainerConfigError", "CreateContainerError")
# The kubelet's reasons for turning a pod away start like this; only the first is the node's own fault.
_DEVICE_ERROR = "UnexpectedAdmissionError"
_TURNED_AWAY = (_DEVICE_ERROR, "OutOf", "NodeAffinity", "TaintToleration", "TopologyAffinityError")


class RankPod(Struct, frozen=True, kw_only=True):
    """`deadline_s` is set once it is being deleted: the time at which its grace period ends.

    A released pod holds no GPUs any more. An abandoned one was left behind on a lost node.
    `members` is the generation that it was last told of.
    """

    name: str
    uid: str
    key: str
    rank: int
    generation: int
    node: str
    state: RankState
    created_s: float
    released: bool = False
    detail: str = ""
    last_words: str = ""
    node_at_fault: bool = False
    deadline_s: float | None = None
    abandoned: bool = False
    members: str = ""

    @property
    def ended(self) -> bool:
        return self.state in ("succeeded", "failed", "rejected")


class ForeignPod(Struct, frozen=True):
    name: str
    node: str


def read_pod(pod: Pod, cluster: str, namespace: str) -> RankPod | ForeignPod | None:
    meta, spec, status = pod.metadata, pod.spec, pod.status or PodStatus()
    if meta is None or spec is None or not spec.nodeName:
        return None
    labels = meta.labels or {}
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
        state, detail, last_words = _state(status)
        deadline = meta.deletionTimestamp
        return RankPod(
            name=meta.name,
            uid=meta.uid or "",
            key=key,
            rank=int(rank),
            generation=int(generation),
            node=spec.nodeName,
            state=state,
            created_s=meta.creationTimestamp.timestamp() if meta.creationTimestamp else 0,
            released=released,
            detail=detail,
            last_words=last_words,
            # The same reason is given when the GPUs are merely taken.
            node_at_fault=status.reason == _DEVICE_ERROR and "devices unavailable" not in detail,
            deadline_s=deadline.timestamp() if deadline else None,
            abandoned=names.ABANDONED in labels,
            members=(meta.annotations or {}).get(names.MEMBERS, ""),
        )
    is_daemon = any(owner.kind == "DaemonSet" for owner in meta.ownerReferences or ())
    # What a DRA claim holds cannot be seen from the pod, so it counts as GPUs. A daemon's does not: the
    # ComputeDomain driver runs one with a claim beside each of our own ranks.
    holds_gpus = _asks_for_gpus(spec) or (bool(spec.resourceClaims) and not is_daemon)
    if holds_gpus and not released:
        return ForeignPod(f"{meta.namespace}/{meta.name}", spec.nodeName)
    return None


def _asks_for_gpus(spec: PodSpec) -> bool:
    return any(
        resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) and amount != "0"
        for container in (*spec.containers, *(spec.initContainers or ()))
        if container.resources
        for resource, amount in (container.resources.limits or {}).items()
    )


def _state(status: PodStatus) -> tuple[RankState, str, str]:
    """The state, its cause in a few words, and the end of a failed container's output."""
    containers = [*(status.containerStatuses or ()), *(status.initContainerStatuses or ())]
    # The rank's own container decides, since a sidecar may keep the pod running after it.
    main = next((each for each in containers if each.name == CONTAINER), None)
    if main and main.state and (exited := main.state.terminated) and not status.reason:
        if exited.exitCode == 0:
            return "succeeded", "", ""
        return "failed", f"exit code {exited.exitCode} ({exited.reason or 'Error'})", exited.message or ""
    if status.phase == "Succeeded":
        return "succeeded", "", ""
    if status.phase == "Failed":
        detail = ": ".join(filter(None, (status.reason, status.message))) or "the pod failed"
        return "rejected" if (status.reason or "").startswith(_TURNED_AWAY) else "failed", detail, ""
    for reason, message in map(_waiting, containers):
        if reason in _HOPELESS + _STUCK:
            return "rejected" if reason in _HOPELESS else "stuck", f"{reason}: {message}", ""
    return "running" if status.phase == "Running" else "starting", "", ""


def _waiting(container: ContainerStatus) -> tuple[str, str]:
    waiting = container.state.waiting if container.state else None
    return (waiting.reason or "", waiting.message or "") if waiting else ("", "")
