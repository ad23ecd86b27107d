"""What a site decides about every pod: the template that it starts from, its owner's identity, and mounts."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
from lightkube.models.core_v1 import NodeSelectorTerm, Taint, Toleration, VolumeMount
from msgspec import Meta, Struct

from keelrack.events.errors import BadInput
from keelrack.workers.intake.node_signs import USUAL_TAINTS
from keelrack.workers.kubernetes import hooks
from keelrack.workers.kubernetes.api import Impossible, read_yaml
from keelrack.workers.kubernetes.names import Manifest
from keelrack.workers.kubernetes.options import KubernetesOptions
from keelrack.workers.runtime.mounts import read_mount

_TOLERATED = (
    *USUAL_TAINTS,
    # Else Kubernetes evicts after five minutes, and a control plane's outage would end every job.
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
    # A rank keeps its place on a cordoned node, also when its job starts again.
    "node.kubernetes.io/unschedulable",
)
_OURS = ("nodeName", "hostname", "subdomain", "schedulingGates")
_KEELRACKS_PATHS = (hooks.CONFIG_DIR, hooks.REQUEST_DIR, hooks.RUN_DIR, hooks.RESTART_FILE)

_Id = Annotated[int, Meta(ge=0, lt=2**31)]


class _Identity(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Part of a pod's `securityContext`. With no `runAsGroup`, a runtime would give the group of root."""

    runAsUser: _Id
    runAsGroup: _Id
    supplementalGroups: list[_Id] | None = None
    supplementalGroupsPolicy: Literal["Merge", "Strict"] | None = None
    fsGroup: _Id | None = None
    fsGroupChangePolicy: Literal["OnRootMismatch", "Always"] | None = None
    seLinuxOptions: dict[str, str] | None = None


# These describe only the parts of a template that Keelrack reads or adds to. The API server checks the rest:
# a client's model of a Pod would demand fields that the server does without.
class _Named(Struct):
    name: str


class _Resources(Struct):
    limits: Manifest = {}
    requests: Manifest = {}
    claims: tuple[_Named, ...] = ()


class _Container(Struct):
    env: tuple[_Named, ...] = ()
    volumeMounts: tuple[VolumeMount, ...] = ()
    resources: _Resources | None = None
    lifecycle: Manifest = {}
    securityContext: Manifest = {}


class _NodeAffinity(Struct):
    requiredDuringSchedulingIgnoredDuringExecution: dict[str, list[NodeSelectorTerm]] = {}


class _Affinity(Struct):
    nodeAffinity: _NodeAffinity | None = None


class _Spec(Struct):
    affinity: _Affinity | None = None
    containers: tuple[_Container, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    volumes: tuple[_Named, ...] = ()
    resourceClaims: tuple[_Named, ...] = ()
    securityContext: Manifest = {}
    restartPolicy: str = "Never"
    terminationGracePeriodSeconds: int | None = None


class _Metadata(Struct):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Pod(Struct, forbid_unknown_fields=True):
    apiVersion: str = "v1"
    kind: str = "Pod"
    metadata: _Metadata | None = None
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: Any = None


class Blueprint:
    """What is the same for every job. `container` is the template's for the rank, and `spec` the rest."""

    def __init__(self, cluster: str, options: KubernetesOptions) -> None:
        self.cluster, self.options = cluster, options
        template = _load_template(options.pod_template) if options.pod_template else {}
        self.metadata: Manifest = template.get("metadata", {})
        self.spec: Manifest = template.get("spec", {})
        self.container: Manifest = (self.spec.pop("containers", None) or [{}])[0]
        self.owners = _load_owners(options.pod_owners) if options.pod_owners else None
        self._offered = {
            PurePosixPath(each["mountPath"]): each for each in self.container.get("volumeMounts", ())
        }
        tolerations = self.spec.setdefault("tolerations", [])
        named = {each.get("key") for each in tolerations}
        tolerations += ({"key": key, "operator": "Exists"} for key in _TOLERATED if key not in named)

    def tolerates(self, taint: Taint) -> bool:
        """A toleration that runs out does not count: each new pod would be evicted in its turn."""
        for each in self.spec["tolerations"]:
            key, value = each.get("key", ""), each.get("value", "")
            exists = each.get("operator") == "Exists"
            matches = key in ("", taint.key) if exists else (key, value) == (taint.key, taint.value or "")
            if matches and each.get("effect", "") in ("", taint.effect) and "tolerationSeconds" not in each:
                return True
        return False

    def has_storage_at(self, path: str | PurePosixPath) -> bool:
        """Whether lasting storage is mounted there. A runtime makes any other directory, empty."""
        volumes, root = self.spec.get("volumes", ()), self._mount_point(PurePosixPath(path))
        lasting = {each["name"] for each in volumes if not each.keys() & {"emptyDir", "ephemeral"}}
        return root is not None and self._offered[root]["name"] in lasting

    def run_as_owner(self, spec: Manifest, owner: str | None) -> None:
        """A container's own context wins over its pod's, so the rank's loses what the owner's states."""
        if self.owners is None:
            return
        if owner is None:
            raise Impossible("pods run as their owners here, and the job has none; submit it as a user")
        if (identity := self.owners.get(owner)) is None:
            raise Impossible(
                f"owner {owner!r} has no identity in pods; an operator must add it to --pod-owners"
            )
        spec["securityContext"] = {**spec.get("securityContext", {}), **identity}
        own = self.container.get("securityContext", {})
        spec["containers"][0]["securityContext"] = {
            field: own[field] for field in own if field not in identity
        }

    def volume_mounts(self, wanted: Sequence[str]) -> list[Manifest]:
        """The template's mounts and the job's, which show parts of the former at other paths.

        A job thus reaches nothing new, and the kubelet follows no link out of the volume of a `subPath`.
        """
        offered, mounts = self._offered, dict(self._offered)
        for text in wanted:
            try:
                source, target, read_only = read_mount(text)
            except BadInput as error:
                raise Impossible(str(error)) from None
            if any(
                target.is_relative_to(at) or target in PurePosixPath(at).parents for at in _KEELRACKS_PATHS
            ):
                raise Impossible(f"cannot mount {text!r}: Keelrack's own files are in the way at {target}")
            if not (root := self._mount_point(source)) or not self.has_storage_at(root):
                allowed = ", ".join(str(path) for path in offered if self.has_storage_at(path)) or "nothing"
                raise Impossible(f"cannot mount {text!r}: the site's pod template mounts {allowed} for jobs")
            shown = {target: _part_of(offered[root], source.relative_to(root))}
            shown |= {target / at.relative_to(source): offered[at] for at in offered if source in at.parents}
            for path, mount in shown.items():
                mounts[path] = {**mount, "mountPath": str(path), **({"readOnly": True} if read_only else {})}
        return [mounts[path] for path in sorted(mounts)]  # or a mount would hide one below it

    def _mount_point(self, path: PurePosixPath) -> PurePosixPath | None:
        return next((at for at in (path, *path.parents) if at in self._offered), None)


def _part_of(mount: Manifest, part: PurePosixPath) -> Manifest:
    if not part.name:
        return mount
    if "subPathExpr" in mount:
        return {**mount, "subPathExpr": f"{mount['subPathExpr']}/{str(part).replace('$', '$$')}"}
    return {**mount, "subPath": str(mount.get("subPath", "") / part)}


def _load_owners(path: Path) -> dict[str, Manifest]:
    owners, where = {}, str(path)
    try:
        for owner, entry in msgspec.convert(read_yaml(path), dict[str, Any]).items():
            where = f"{path}, owner {owner!r}"
            owners[owner] = msgspec.to_builtins(msgspec.convert(entry, _Identity))
    except msgspec.ValidationError as error:
        example = "ann: {runAsUser: 1001, runAsGroup: 100}"
        raise BadInput(f"{where}: {error}; write a line such as `{example}` for each owner") from None
    return owners


def _load_template(path: Path) -> Manifest:
    try:
        template: Manifest = _without_nulls(read_yaml(path))
        pod = msgspec.convert(template, _Pod)
    except (msgspec.ValidationError, RecursionError) as error:
        raise BadInput(f"{path}: not a pod's manifest: {error}") from None
    if pod.kind != "Pod":
        raise BadInput(f"{path}: it is a {pod.kind}; a template is written as a Pod")
    if len(pod.spec.containers) > 1:
        advice = "make sidecars initContainers with restartPolicy: Always"
        raise BadInput(f"{path}: it has several containers; {advice}")
    if pod.spec.restartPolicy != "Never":
        raise BadInput(f"{path}: restartPolicy must be Never, since a rank's exit is how a job ends")
    if field := next((field for field in _OURS if field in template.get("spec", ())), None):
        raise BadInput(f"{path}: spec.{field} is Keelrack's to set; remove it")
    return template


def _without_nulls(value: Any) -> Any:
    """To Kubernetes, a key with nothing under it is the same as no key."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
