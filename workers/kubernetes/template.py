"""The site's pod template: the volumes, tolerations and resources that every rank's pod starts from."""

from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from keelrack.events.errors import BadInput
from keelrack.workers.intake.node_signs import USUAL_TAINTS
from keelrack.workers.kubernetes.api import Manifest, read_yaml

_TOLERATED = (
    *USUAL_TAINTS,
    # Else Kubernetes evicts after five minutes, and a control plane's outage would end every job.
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    # A rank keeps its place on a cordoned node, also when its job starts again.
    "node.kubernetes.io/unschedulable",
)
_OURS = ("nodeName", "hostname", "subdomain", "schedulingGates")


class Toleration(Struct, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    tolerationSeconds: int | None = None

    def covers(self, key: str, value: str, effect: str) -> bool:
        """A toleration that runs out does not count: each new pod would be evicted in its turn."""
        matches = (
            self.key in ("", key) if self.operator == "Exists" else (self.key, self.value) == (key, value)
        )
        return matches and self.effect in ("", effect) and self.tolerationSeconds is None


class PodTemplate(Struct, frozen=True):
    """`container` is the rank's own, and `spec` the rest of the pod's."""

    labels: dict[str, str]
    annotations: dict[str, str]
    spec: Manifest
    container: Manifest
    tolerations: tuple[Toleration, ...]

    def has_storage_at(self, path: str | PurePosixPath) -> bool:
        """Whether lasting storage is mounted there. A runtime makes any other directory, empty."""
        volumes, path = self.spec.get("volumes", ()), PurePosixPath(path)
        lasting = {each["name"] for each in volumes if not each.keys() & {"emptyDir", "ephemeral"}}
        mounted = {
            PurePosixPath(each["mountPath"]): each["name"] for each in self.container.get("volumeMounts", ())
        }
        return next((mounted[at] in lasting for at in (path, *path.parents) if at in mounted), False)


# The parts that are merged with the executor's own. The API server checks the rest.
class _Named(Struct):
    name: str


class _Mount(Struct):
    name: str
    mountPath: str


class _Resources(Struct):
    limits: dict[str, Any] = {}
    requests: dict[str, Any] = {}
    claims: tuple[_Named, ...] = ()


class _Container(Struct):
    env: tuple[_Named, ...] = ()
    volumeMounts: tuple[_Mount, ...] = ()
    resources: _Resources | None = None
    lifecycle: dict[str, Any] = {}
    securityContext: dict[str, Any] = {}


class _Term(Struct):
    matchFields: tuple[Any, ...] = ()


class _Selector(Struct):
    nodeSelectorTerms: tuple[_Term, ...] = ()


class _NodeAffinity(Struct):
    requiredDuringSchedulingIgnoredDuringExecution: _Selector | None = None


class _Affinity(Struct):
    nodeAffinity: _NodeAffinity | None = None


class _Spec(Struct):
    affinity: _Affinity | None = None
    securityContext: dict[str, Any] = {}
    containers: tuple[_Container, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    volumes: tuple[_Named, ...] = ()
    resourceClaims: tuple[_Named, ...] = ()
    initContainers: tuple[Any, ...] = ()
    restartPolicy: str = "Never"
    terminationGracePeriodSeconds: int | None = None


class _Metadata(Struct):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Pod(Struct, forbid_unknown_fields=True):
    apiVersion: str = "v1"
    kind: str = "Pod"
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: Any = None


def load_template(path: Path | None) -> PodTemplate:
    raw = _without_nulls(read_yaml(path)) if path else {}
    try:
        pod = msgspec.convert(raw, _Pod)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path}: not a pod's manifest: {error}") from None
    spec = dict(raw.get("spec", {}))
    if problem := _problem(pod, spec):
        raise BadInput(f"{path}: {problem}")
    container = (spec.pop("containers", None) or [{}])[0]
    named = {toleration.key for toleration in pod.spec.tolerations}
    ours = [{"key": key, "operator": "Exists"} for key in _TOLERATED if key not in named]
    spec["tolerations"] = [*spec.get("tolerations", ()), *ours]
    tolerations = msgspec.convert(spec["tolerations"], tuple[Toleration, ...])
    return PodTemplate(pod.metadata.labels, pod.metadata.annotations, spec, container, tolerations)


def _problem(pod: _Pod, spec: Manifest) -> str | None:
    if pod.kind != "Pod":
        return f"it is a {pod.kind}; a template is written as a Pod"
    if len(pod.spec.containers) > 1:
        return "it has several containers; make sidecars initContainers with restartPolicy: Always"
    if pod.spec.restartPolicy != "Never":
        return "restartPolicy must be Never, since a rank's exit is how a job ends"
    return next((f"spec.{field} is Keelrack's to set; remove it" for field in _OURS if field in spec), None)


def _without_nulls(value: Any) -> Any:
    """To Kubernetes, a key with nothing under it is the same as no key."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
