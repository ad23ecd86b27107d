"""What a site lets a job's pod have: its owner's Unix identity, and the mounts that the job asks for."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from keelrack.events.errors import BadInput
from keelrack.workers.kubernetes import hooks
from keelrack.workers.kubernetes.api import Impossible, Manifest, read_yaml
from keelrack.workers.kubernetes.template import PodTemplate
from keelrack.workers.runtime.mounts import read_mount

Owners = Mapping[str, Manifest]

_Id = Annotated[int, Meta(ge=0, lt=2**31)]
_KEELRACKS_PATHS = (hooks.CONFIG_DIR, hooks.REQUEST_DIR, hooks.RUN_DIR, hooks.RESTART_FILE)


class _Identity(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Part of a pod's `securityContext`. With no `runAsGroup`, a runtime would give the group of root."""

    runAsUser: _Id
    runAsGroup: _Id
    supplementalGroups: list[_Id] | None = None
    supplementalGroupsPolicy: Literal["Merge", "Strict"] | None = None
    fsGroup: _Id | None = None
    fsGroupChangePolicy: Literal["OnRootMismatch", "Always"] | None = None
    seLinuxOptions: dict[str, str] | None = None


def load_owners(path: Path | None) -> Owners | None:
    if path is None:
        return None
    owners, where = {}, str(path)
    try:
        for owner, entry in msgspec.convert(read_yaml(path), dict[str, Any]).items():
            where = f"{path}, owner {owner!r}"
            owners[owner] = msgspec.to_builtins(msgspec.convert(entry, _Identity))
    except msgspec.ValidationError as error:
        example = "ann: {runAsUser: 1001, runAsGroup: 100}"
        raise BadInput(f"{where}: {error}; write a line such as `{example}` for each owner") from None
    return owners


def run_as_owner(spec: Manifest, owners: Owners, owner: str | None) -> None:
    """A container's own context wins over its pod's, so the rank's loses what the owner's states."""
    if owner is None:
        raise Impossible("pods run as their owners here, and the job has none; submit it as a user")
    if (identity := owners.get(owner)) is None:
        raise Impossible(f"owner {owner!r} has no identity in pods; an operator must add it to --pod-owners")
    spec["securityContext"] = {**spec.get("securityContext", {}), **identity}
    container = spec["containers"][0]
    own = container.get("securityContext", {})
    container["securityContext"] = {field: value for field, value in own.items() if field not in identity}


def volume_mounts(template: PodTemplate, wanted: Sequence[str]) -> list[Manifest]:
    """The template's mounts and the job's, which show parts of the former at other paths.

    A job thus reaches nothing new, and the kubelet follows no link out of the volume of a `subPath`.
    """
    offered = {PurePosixPath(each["mountPath"]): each for each in template.container.get("volumeMounts", ())}
    mounts = dict(offered)
    for text in wanted:
        try:
            source, target, read_only = read_mount(text)
        except BadInput as error:
            raise Impossible(str(error)) from None
        if any(
            target.is_relative_to(path) or target in PurePosixPath(path).parents for path in _KEELRACKS_PATHS
        ):
            raise Impossible(f"cannot mount {text!r}: Keelrack's own files are in the way at {target}")
        if not template.has_storage_at(source):
            allowed = ", ".join(str(path) for path in offered if template.has_storage_at(path)) or "nothing"
            raise Impossible(f"cannot mount {text!r}: the site's pod template mounts {allowed} for jobs")
        root = next(path for path in (source, *source.parents) if path in offered)
        shown = {target: _part_of(offered[root], source.relative_to(root))}
        shown |= {target / at.relative_to(source): offered[at] for at in offered if source in at.parents}
        for path, mount in shown.items():
            mounts[path] = {**mount, "mountPath": str(path), **({"readOnly": True} if read_only else {})}
    return [mounts[path] for path in sorted(mounts)]  # or a mount would hide one below it


def _part_of(mount: Manifest, part: PurePosixPath) -> Manifest:
    if not part.name:
        return mount
    if "subPathExpr" in mount:
        return {**mount, "subPathExpr": f"{mount['subPathExpr']}/{str(part).replace('$', '$$')}"}
    return {**mount, "subPath": str(mount.get("subPath", "") / part)}
