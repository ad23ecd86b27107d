"""Which of the job's nodes and GPUs a step gets, and what each of its tasks is told. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from keelrack.workers.intake.sbatch.inside.spelling import Refusal, counts_of, hostlist_of, names_in, spread

Options = Mapping[str, str]


class Share(NamedTuple):
    """A step's part of one node. `gpus` count within the job's, and are none if the step asks for none."""

    rank: int
    tasks: int
    gpus: tuple[int, ...]


class Allocation(NamedTuple):
    """What the job has. It has `slots` for that many tasks on each node, if the script states its tasks."""

    names: Sequence[str]
    addresses: Sequence[str]
    gpus: int
    slots: Sequence[int]
    fewer_gpus_will_do: bool = False


def _number(options: Options, name: str) -> int:
    """0 if it is not given. A type of GPU may come before it, and a range counts as its upper end."""
    text = options.get(name, "0").rpartition(":")[2].rpartition("-")[2]
    if not text.isdigit():
        raise Refusal(f"--{name}={options[name]} is not a number")
    return int(text)


def _ranks(job: Allocation, hostlist: str) -> list[int]:
    ranks = []
    for name in names_in(hostlist):
        known = [n for n, each in enumerate(job.names) if name in (each, each.split(".")[0])]
        if not (known := known or [n for n, each in enumerate(job.addresses) if each == name]):
            raise Refusal(f"{name} is not one of the job's nodes, {hostlist_of(job.names)}")
        ranks += known[:1]
    return list(dict.fromkeys(ranks))


def _size(job: Allocation, options: Options, env: Mapping[str, str]) -> tuple[int, int]:
    """Nodes and tasks. What the step does not say, it takes from the job's variables."""
    inherited = {"ntasks": env.get("SLURM_NTASKS", "0"), "per-node": env.get("SLURM_NTASKS_PER_NODE", "0")}
    nodes, tasks, per_node = (_number(options, name) for name in ("nodes", "ntasks", "ntasks-per-node"))
    if not (tasks or per_node):
        per_node = _number(inherited, "per-node")
        tasks = 0 if nodes and per_node else _number(inherited, "ntasks")
    elif tasks and per_node and not nodes:
        nodes = -(-tasks // per_node)
    nodes = nodes or len(job.names)
    tasks = tasks or nodes * (per_node or 1)
    return min(nodes, tasks), tasks


def _gpus_wanted(job: Allocation, options: Options, env: Mapping[str, str], nodes: int, tasks: int) -> int:
    """On a node with that many of the step's tasks."""
    gres = next((each for each in options.get("gres", "").split(",") if each.startswith("gpu")), "gpu:0")
    stated = _number({"gres": gres if gres[-1].isdigit() else "1"}, "gres") or _number(
        options, "gpus-per-node"
    )
    stated = stated or -(-_number(options, "gpus") // nodes)
    wanted = stated or tasks * _number({"gpus-per-task": _gpus_per_task(options, env)}, "gpus-per-task")
    if wanted > job.gpus and not job.fewer_gpus_will_do:
        raise Refusal(f"the step asks for {wanted} GPUs on a node, and the job has {job.gpus}")
    return min(wanted, job.gpus)


def _gpus_per_task(options: Options, env: Mapping[str, str]) -> str:
    states_others = options.keys() & {"gres", "gpus", "gpus-per-node"}
    return options.get("gpus-per-task", "0" if states_others else env.get("SLURM_GPUS_PER_TASK", "0"))


def lay_out(
    job: Allocation, options: Options, env: Mapping[str, str], busy: Iterable[Share]
) -> "list[Share] | None":
    """None while the step has to wait for others, whose shares are `busy`.

    Steps run side by side, on the least busy nodes. One waits only for the GPUs that it or the job's
    `--gpus-per-task` asks for, or with `--exclusive` or `--exact` also for the job's slots.
    """
    nodes, tasks = _size(job, options, env)
    wanted = _ranks(job, options.get("nodelist", ""))[:nodes]
    barred = {
        *wanted,
        *(n for n, name in enumerate(job.names) if name in names_in(options.get("exclude", ""))),
    }
    others = [rank for rank in range(_number(options, "relative"), len(job.names)) if rank not in barred]
    if len(wanted) + len(others) < nodes:
        raise Refusal(f"the step asks for {nodes} nodes, and can have only {len(wanted) + len(others)}")
    load, taken = [0] * len(job.names), {rank: set[int]() for rank in range(len(job.names))}
    for share in busy:
        load[share.rank] += share.tasks
        taken[share.rank].update(share.gpus)
    if "relative" not in options:
        others.sort(key=lambda rank: (len(taken[rank]), load[rank]))
    alone = "overlap" not in options and bool(options.keys() & {"exclusive", "exact"})
    shares = []
    for index, rank in enumerate(sorted([*wanted, *others][:nodes])):
        count = spread(tasks, nodes)[index]
        gpus = sorted(range(job.gpus), key=taken[rank].__contains__)[
            : _gpus_wanted(job, options, env, nodes, count)
        ]
        if "overlap" not in options and taken[rank].intersection(gpus):
            return None
        if alone and job.slots and load[rank] and load[rank] + count > job.slots[rank]:
            return None
        shares.append(Share(rank, count, tuple(sorted(gpus))))
    return shares


def step_variables(job: Allocation, number: int, shares: Sequence[Share], options: Options) -> dict[str, str]:
    counts = [share.tasks for share in shares]
    values = {
        "NTASKS NPROCS STEP_NUM_TASKS": sum(counts),
        "NNODES STEP_NUM_NODES": len(shares),
        "TASKS_PER_NODE STEP_TASKS_PER_NODE": counts_of(counts),
        "STEP_ID STEPID": number,
        "STEP_NODELIST": hostlist_of([job.names[share.rank] for share in shares]),
        "LAUNCH_NODE_IPADDR SRUN_COMM_HOST": job.addresses[0],
        "NTASKS_PER_NODE": options.get("ntasks-per-node"),
        "CPUS_PER_TASK": options.get("cpus-per-task"),
        "JOB_NAME": options.get("job-name"),
    }
    return {
        f"SLURM_{name}": str(value)
        for names, value in values.items()
        if value is not None
        for name in names.split()
    }


def tasks_of(
    shares: Sequence[Share], index: int, options: Options, env: Mapping[str, str]
) -> list[tuple[int, list[int]]]:
    """The number and the GPUs of each task on the step's node with that index."""
    share, binding = (
        shares[index],
        options.get("gpu-bind", env.get("SLURM_GPU_BIND", "")).replace("verbose,", ""),
    )
    numbers = range(first := sum(each.tasks for each in shares[:index]), first + share.tasks)
    if options.get("distribution", "").startswith("cyclic"):
        numbers = range(index, sum(each.tasks for each in shares), len(shares))
    per_task = _number({"gpus-per-task": _gpus_per_task(options, env)}, "gpus-per-task")
    if binding.startswith(("per_task:", "single:1")):
        per_task = _number({"gpu-bind": binding}, "gpu-bind")
    elif binding == "none":
        per_task = 0
    elif binding not in ("", "closest", "verbose"):
        raise Refusal(f"--gpu-bind={binding} has no counterpart here")
    gpus = list(share.gpus or range(int(env["SLURM_GPUS_ON_NODE"])) if per_task else share.gpus)
    per_task = min(per_task, max(1, len(gpus) // share.tasks))
    return [
        (number, (gpus * share.tasks)[local * per_task :][:per_task] if per_task else gpus)
        for local, number in enumerate(numbers)
    ]
