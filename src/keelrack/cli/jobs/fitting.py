"""Fits what a job asks for to the racks, nodes and jobs that the cluster has."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from keelrack.cli.common.output import note
from keelrack.cli.jobs.naming import every_job
from keelrack.events.client import AsyncClient
from keelrack.events.errors import BadInput
from keelrack.events.schema.reports import JobStatus, RackStatus, Status
from keelrack.events.words import count, listing
from keelrack.replay.capacity import model
from keelrack.replay.capacity.parallelism import Degrees
from keelrack.workers.intake.racks import NVL72_GPUS_PER_NODE
from keelrack.workers.intake.task import Accelerator, Obstacle, Task

SLURM_NAME = "slurm_name"  # the key in `metadata` of the name that `sbatch` was given
LIVE = ("waiting", "starting", "running", "repairing", "stopping")

_LIMITS = ("quota_gpus", "cap_gpus", "members", "max_priority", "max_time_limit_s")
_PRODUCT = "nvidia.com/gpu.product"


def racks_for(status: Status | None, selector: Mapping[str, str]) -> list[RackStatus]:
    """The racks that a job may use. It is empty if there are none yet, or if no scheduler says."""
    racks = status.racks if status else ()
    return [rack for rack in racks if rack.nodes and selector.items() <= rack.labels.items()]


def nodes_named(status: Status | None, names: Sequence[str]) -> tuple[str, ...]:
    """For `exclude`, which knows only nodes. A rack's name or a typing error there would exclude nothing."""
    if status is None:
        return tuple(names)
    meanings = {rack.rack: [node.node for node in rack.nodes] for rack in status.racks}
    meanings |= {node.node: [node.node] for rack in status.racks for node in rack.nodes}
    if unknown := [name for name in names if name not in meanings]:
        note(f"no node or rack is called {listing(unknown)} yet, which the job excludes")
    return tuple(dict.fromkeys(node for name in names for node in meanings.get(name, [name])))


def note_unknown_team(status: Status, team: str) -> None:
    """Any name makes a team, so a typing error would silently cost the job its team's quota."""
    known = [each.team for each in status.teams if any(getattr(each, name) is not None for name in _LIMITS)]
    if known and team not in known:
        note(f"the team {team} has no quota or limits; those that have are {listing(known)}")


def slurm_name(job: JobStatus) -> str:
    metadata = job.metadata or {}
    return str(metadata.get(SLURM_NAME) or metadata.get("array") or job.job)


async def namesakes(client: AsyncClient, name: str) -> list[str]:
    """The user's live jobs that Slurm would call by this name. A singleton waits for them all."""
    jobs = await every_job(client, {"user": [client.user] if client.user else [], "state": LIVE})
    return [job.job for job in jobs if job.user == client.user and name in (slurm_name(job), job.group)]


def check_gpus(gpus: int, racks: Sequence[RackStatus]) -> None:
    """In Slurm, `--gpus` may span nodes. Here such a job would wait for ever."""
    if racks and gpus > (most := max(rack.gpus_per_node for rack in racks)):
        raise BadInput(
            f"--gpus is for a job on one node, and a node has {most} at most; "
            f"for {gpus} GPUs give --nodes {-(-gpus // most)}"
        )


def fit_task(
    task: Task, fields: Mapping[str, Any], racks: Sequence[RackStatus], ignore: Collection[str]
) -> tuple[dict[str, Any], list[Obstacle]]:
    """The fields that give the job the first of its choices that the cluster has, or else what is amiss."""
    any_type = "gpu-type" in ignore or _PRODUCT in fields.get("selector", ())
    tries = [
        _fit(Accelerator(None, wanted.count) if any_type else wanted, task, fields, racks)
        for wanted in task.accelerators
    ]
    changes, obstacles, remarks = min(tries, key=lambda each: len(each[1]))
    for remark in remarks:
        note(remark)
    return changes, obstacles


def _fit(
    wanted: Accelerator, task: Task, fields: Mapping[str, Any], racks: Sequence[RackStatus]
) -> tuple[dict[str, Any], list[Obstacle], list[str]]:
    changes: dict[str, Any] = {}
    obstacles, remarks = [], []
    products = sorted(set(filter(None, map(_product, racks))))
    if wanted.kind and not products:
        remarks.append(f"the GPU type {wanted.kind} is not checked, since no rack has the label {_PRODUCT}")
    elif wanted.kind and (product := _best_product(wanted, racks)):
        changes["selector"] = {**fields.get("selector", {}), _PRODUCT: product}
        racks = [rack for rack in racks if _product(rack) == product]
    elif wanted.kind:
        reason = f"it asks for {wanted.kind}, and the racks have {listing(products)}"
        obstacles.append(Obstacle("gpu-type", reason))
    if "gpus" in fields:
        return changes, obstacles, remarks

    nodes, sizes = fields["nodes"], sorted({rack.gpus_per_node for rack in racks}) or [NVL72_GPUS_PER_NODE]
    shares = nodes == 1 and not task.exclusive and "on_node" not in fields
    if sizes == [wanted.count]:
        pass
    elif shares and (wanted.count <= sizes[-1] or not racks):
        changes["gpus"] = wanted.count
    elif wanted.count > sizes[0]:
        obstacles.append(Obstacle("gpu-count", _too_few(wanted.count, nodes, sizes, known=bool(racks))))
    else:
        remarks.append(f"the job holds whole nodes, and uses {count(wanted.count, 'GPU')} of each")
        if "command" in fields:
            changes["command"] = (*_narrowed(wanted.count, fields.get("env", {})), *fields["command"])
    return changes, obstacles, remarks


def _best_product(wanted: Accelerator, racks: Sequence[RackStatus]) -> str | None:
    """H100 names NVIDIA-H100-80GB-HBM3, but B200 does not name NVIDIA-GB200. The most nodes win."""
    nodes: Counter[tuple[bool, str]] = Counter()
    for rack in racks:
        if _product(rack) and _words(wanted.kind or "") <= _words(_product(rack)):
            nodes[rack.gpus_per_node >= wanted.count, _product(rack)] += len(rack.nodes)
    return max(nodes, key=lambda each: (each[0], nodes[each]))[1] if nodes else None


def _product(rack: RackStatus) -> str:
    return rack.labels.get(_PRODUCT, "")


def _words(product: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", product.lower()))


def _too_few(wanted: int, nodes: int, sizes: list[int], *, known: bool) -> str:
    asked = f"it asks for {wanted} GPUs a node"
    if wanted <= sizes[-1]:
        return f"{asked}, and some racks have {sizes[0]}; pick the others with --selector"
    have = "nodes here have" if known else "no racks are known, so nodes are taken to have"
    return (
        f"{asked}, and {have} {sizes[-1]}; as many GPUs in all are --nodes {-(-wanted * nodes // sizes[-1])}"
    )


def _narrowed(gpus: int, env: Mapping[str, str]) -> tuple[str, ...]:
    """A prefix to the command. An executor would overwrite these variables in `run.env`."""
    return (
        "env",
        f"CUDA_VISIBLE_DEVICES={','.join(map(str, range(gpus)))}",
        f"SKYPILOT_NUM_GPUS_PER_NODE={gpus}",
        f"PET_NPROC_PER_NODE={env.get('PET_NPROC_PER_NODE', gpus)}",
    )


def fit_degrees(
    degrees: Degrees, fields: Mapping[str, Any], racks: Sequence[RackStatus], used: int | None
) -> dict[str, Any]:
    """The job's `nodes` and `slice_size`, if it has `used` GPUs of a node or all. It says what that costs."""
    if not racks:
        raise BadInput("--tp, --ep and --pp need to know the racks, and none is known; give --slice-size")
    if len(sizes := {rack.gpus_per_node for rack in racks}) > 1:
        have = " or ".join(map(str, sorted(sizes)))
        raise BadInput(f"nodes here have {have} GPUs, so the slice depends on the rack; give --selector")
    gpus_per_node = min(*sizes, used) if used else min(sizes)
    least = degrees.slice_size(gpus_per_node, max(len(rack.nodes) for rack in racks))
    replica = degrees.replica_nodes(gpus_per_node)
    nodes, size = fields.get("nodes", replica), fields.get("slice_size", least)
    if nodes % replica:
        raise BadInput(f"these degrees need a multiple of {replica} nodes, not {nodes}; see --nodes")
    if size % least:
        raise BadInput(f"--slice-size {size} would cut a group in two; give a multiple of {least}")

    shapes = Counter(len(rack.nodes) for rack in racks)
    usable, healthy = (
        sum(model.usable_nodes(number, shape, each, model.UNAVAILABLE) for shape, number in shapes.items())
        for each in (min(size, nodes), 1)
    )
    note(
        f"{count(nodes, 'node')} in slices of {min(size, nodes)} keep each tensor and expert group "
        f"on one rack. With {model.UNAVAILABLE:.0%} of nodes down, such slices can use "
        f"{usable:,.0f} of {healthy:,.0f} healthy nodes ({usable / healthy:.0%})"
    )
    return {"nodes": nodes, "slice_size": size}
