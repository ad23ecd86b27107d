"""Which of the job's nodes and GPUs each task of a step gets. No I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from keelrack.events.hostlist import compress
from keelrack.workers.intake.sbatch.options import names_in

Options = Mapping[str, str]


class NodeShare(NamedTuple):
    """A step's part of one node: its tasks by number, and the GPUs that it asks for among the job's."""

    rank: int
    tasks: list[int]
    gpus: list[int]


class Allocation(NamedTuple):
    """What the job has. It has `slots` for that many tasks on each node, if the script states its tasks."""

    names: Sequence[str]
    addresses: Sequence[str]
    gpus: int
    slots: Sequence[int]
    fewer_gpus_will_do: bool = False


def hostlist_of(names: Iterable[str]) -> str:
    return ",".join(compress(names))


def spread(tasks: int, nodes: int) -> list[int]:
    return [tasks // nodes + (node < tasks % nodes) for node in range(nodes)]


def lay_out(
    job: Allocation, options: Options, env: Options, busy: Iterable[NodeShare]
) -> "list[NodeShare] | None":
    """None while the step has to wait for others, whose shares are `busy`.

    Steps run side by side, on the least busy nodes. One waits only for the GPUs that it or the job's
    `--gpus-per-task` asks for, or with `--exclusive` or `--exact` also for the job's slots.
    """
    load, taken = [0] * len(job.names), [set[int]() for _ in job.names]
    for share in busy:
        load[share.rank] += len(share.tasks)
        taken[share.rank].update(share.gpus)
    tasks_at: dict[int, list[int]] = {}
    for task, rank in enumerate(_deal(job, options, env, lambda rank: (len(taken[rank]), load[rank]))):
        tasks_at.setdefault(rank, []).append(task)
    alone = job.slots and options.keys() & {"exclusive", "exact"}
    shares = []
    for rank, tasks in sorted(tasks_at.items()):
        wanted = _gpus_wanted(job, options, env, len(tasks_at), len(tasks))
        gpus = sorted(range(job.gpus), key=taken[rank].__contains__)[:wanted]
        is_full = alone and load[rank] and load[rank] + len(tasks) > job.slots[rank]
        if "overlap" not in options and (is_full or taken[rank].intersection(gpus)):
            return None
        shares.append(NodeShare(rank, tasks, sorted(gpus)))
    return shares


def bind_gpus(share: NodeShare, options: Options, env: Options) -> list[tuple[int, list[int]]]:
    """Each task's number and its GPUs. A task with none listed sees all of the job's."""
    binding = options.get("gpu-bind", env.get("SLURM_GPU_BIND", "")).replace("verbose,", "")
    per_task = 0 if binding == "none" else _gpus_per_task(options, env)
    if binding.startswith(("per_task:", "single:1")):
        per_task = _number({"gpu-bind": binding}, "gpu-bind")
    elif binding not in ("", "none", "closest", "verbose"):
        raise ValueError(f"--gpu-bind={binding} has no counterpart here")
    if not per_task:
        return [(task, share.gpus) for task in share.tasks]
    gpus = share.gpus or list(range(int(env["SLURM_GPUS_ON_NODE"])))
    per_task = min(per_task, max(1, len(gpus) // len(share.tasks)))
    dealt = gpus * len(share.tasks)
    return [(task, dealt[local * per_task :][:per_task]) for local, task in enumerate(share.tasks)]


def _deal(
    job: Allocation, options: Options, env: Options, load: Callable[[int], tuple[int, int]]
) -> list[int]:
    """The rank of each task's node. What the step does not say, it takes from the job's variables."""
    listed, distribution = _ranks(job, options.get("nodelist", "")), options.get("distribution", "")
    nodes, tasks, per_node = (_number(options, name) for name in ("nodes", "ntasks", "ntasks-per-node"))
    if not (tasks or per_node):
        per_node = _number(env, "SLURM_NTASKS_PER_NODE")
        tasks = 0 if nodes and per_node else _number(env, "SLURM_NTASKS")
    elif tasks and per_node and not nodes:
        nodes = -(-tasks // per_node)
    excluded, first = set(names_in(options.get("exclude", ""))), _number(options, "relative")
    if listed and distribution.startswith("arbitrary"):
        # Where the numbers disagree, Slurm gives some of them up, and which ones is not documented.
        if tasks > len(listed) or (not tasks and len(listed) != (nodes or len(job.names))):
            raise ValueError(f"the list of hosts names {len(listed)} tasks; give --ntasks={len(listed)}")
        listed = listed[: tasks or None]
        if nodes not in (0, len(set(listed))) or excluded.intersection(job.names[rank] for rank in listed):
            raise ValueError("--nodes or --exclude contradicts the list of hosts")
        return listed
    nodes = nodes or len(job.names)
    tasks = tasks or nodes * (per_node or 1)
    nodes = min(nodes, tasks)
    others = [rank for rank in range(first, len(job.names)) if job.names[rank] not in excluded]
    usable = list(dict.fromkeys([*listed, *(others if "relative" in options else sorted(others, key=load))]))
    if len(usable) < nodes:
        raise ValueError(f"the step asks for {nodes} nodes, and can have only {len(usable)}")
    chosen = sorted(usable[:nodes])
    in_turn = [chosen[task % nodes] for task in range(tasks)]
    return in_turn if distribution.startswith("cyclic") else sorted(in_turn)


def _ranks(job: Allocation, hostlist: str) -> list[int]:
    """A node may be called by its name, its name's first part or its address."""
    known: dict[str, int] = {}
    for names in (job.names, [name.split(".")[0] for name in job.names], job.addresses):
        for rank, name in enumerate(names):
            known.setdefault(name, rank)
    if unknown := [name for name in names_in(hostlist) if name not in known]:
        raise ValueError(f"{unknown[0]} is not one of the job's nodes, {hostlist_of(job.names)}")
    return [known[name] for name in names_in(hostlist)]


def _gpus_wanted(job: Allocation, options: Options, env: Options, nodes: int, tasks: int) -> int:
    """On a node with that many of the step's tasks."""
    gres = next((each for each in options.get("gres", "").split(",") if each.startswith("gpu")), "gpu:0")
    stated = _number({"gres": gres if gres[-1].isdigit() else "1"}, "gres")
    stated = stated or _number(options, "gpus-per-node") or -(-_number(options, "gpus") // nodes)
    wanted = stated or tasks * _gpus_per_task(options, env)
    if wanted > job.gpus and not job.fewer_gpus_will_do:
        raise ValueError(f"the step asks for {wanted} GPUs on a node, and the job has {job.gpus}")
    return min(wanted, job.gpus)


def _gpus_per_task(options: Options, env: Options) -> int:
    is_stated = options.keys() & {"gres", "gpus", "gpus-per-node", "gpus-per-task"}
    return _number(options, "gpus-per-task") if is_stated else _number(env, "SLURM_GPUS_PER_TASK")


def _number(options: Options, name: str) -> int:
    """0 if it is not given. A type of GPU may come before it, and a range counts as its upper end."""
    text = options.get(name, "0").rpartition(":")[2].rpartition("-")[2]
    if not text.isdigit():
        raise ValueError(f"{name}={options[name]} is not a number")
    return int(text)
