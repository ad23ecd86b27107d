"""Turns an sbatch script's options into the fields of a job."""

import os
import re
import signal
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from keelrack.events.errors import BadInput
from keelrack.events.hostlist import expand
from keelrack.events.schema import Run, limits
from keelrack.events.textfile import file_name
from keelrack.workers.intake.sbatch.directives import Directives
from keelrack.workers.intake.sbatch.launch import launch_command
from keelrack.workers.intake.sbatch.options import CONTAINER_HARMLESS, HARMLESS, image_name, time_limit_s
from keelrack.workers.intake.task import Accelerator, Obstacle, Task

# Each option, why it cannot be honoured, and the job field that takes its place.
_IMPOSSIBLE = {
    "begin": ("a job cannot wait for a time; give --hold, and release it then", "held"),
    "constraint": ("nodes have no features here; --selector picks racks by label", "selector"),
    "nodelist": ("Keelrack picks the nodes; --selector picks racks, and --on-node one node", "selector"),
    "nodefile": ("Keelrack picks the nodes; --selector picks racks, and --on-node one node", "selector"),
    "qos": ("there are no such classes here; give --priority, and --preemptible if it applies", "priority"),
    "reservation": ("there are no named reservations here; --selector picks racks by label", "selector"),
    "gpus-per-socket": ("Keelrack knows no sockets; write --gpus-per-node", None),
    "ntasks-per-gpu": ("write --ntasks-per-node", None),
    "wrap": ("put the command in the script", None),
}
_SCRIPT_BYTES = limits.RUN_BYTES - 24 * 1024  # the rest is for the program that runs it
_DEPENDENCIES = {"afterok": "after", "afterany": "after_any"}  # to Slurm, a bare id is an `afterany`
_PASSED_ON = {"cpus-per-task": "CPUS_PER_TASK", "partition": "JOB_PARTITION"}
_MPI = re.compile(r"\b(?:mpirun|mpiexec|horovodrun|ibrun|aprun)\b|--mpi[= ](?!none)\w+")
# The node gives these their values. A job that submits a script has them too, and has none to pass on.
_OF_THE_NODE = re.compile(
    r"(SLURMD?|KEELRACK|BASH|LC)_.*|(LD_LIBRARY_|PYTHON)?PATH|HOME|HOSTNAME|USER|LOGNAME|SHELL|LANG|TMPDIR"
    r"|(OLD)?PWD|CUDA_VISIBLE_DEVICES|CONDA_PREFIX|VIRTUAL_ENV|_"
    r"|PET_(NNODES|NODE_RANK|NPROC_PER_NODE|MASTER_ADDR|MASTER_PORT)|SKYPILOT_\w+"
)


def read_script(
    text: str,
    name: str,
    fields: Mapping[str, Any] = {},
    *,
    options: Mapping[str, str] = {},
    ignore: Collection[str] = (),
    shell: Mapping[str, str] = {},
) -> Task:
    """`shell` is the submitter's environment, and `options` are those of `sbatch`'s command line.

    `fields` are the job's from `submit`'s command line. A command there is the script's arguments.
    """
    if len(text) > _SCRIPT_BYTES:
        raise BadInput(f"{name}: a job's script and variables can take {_SCRIPT_BYTES // 1024} KiB at most")
    given, obstacles = Directives(text, name, shell, options), []
    for option, (reason, unless) in _IMPOSSIBLE.items():
        source, value = given.source(option), given.take(option)
        if value is not None and (option, value) != ("qos", "normal"):
            obstacles.append(Obstacle(option, reason + source, unless))
    ignored: list[str] = []
    size = _size(given, fields.get("nodes"), name, obstacles, ignored)
    if "srun" in ignore and size.nodes > 1 and not re.search(r"(?m)^[^#\n]*\bsrun\b", text):
        raise BadInput(  # it was written for every node to run, and would train on the first alone
            f"{name}: a script runs on its first node only; leave out --ignore srun, "
            "and have srun start what every node is to run"
        )
    variables = {"SLURM_GPUS_PER_TASK": str(size.gpus_per_task)} if size.gpus_per_task else {}
    for option, variable in _PASSED_ON.items():
        if value := given.take(option):
            variables[f"SLURM_{variable}"] = value
            ignored.append(f"--{option} (but SLURM_{variable} is set)")
    job_name, dependency, team = given.take("job-name"), given.take("dependency") or "", given.take("account")
    slurm_name = job_name or ("sbatch" if name == file_name("-") else os.path.basename(name))
    is_singleton = "singleton" in dependency.split(",")
    told = {"GPU_BIND": given.take("gpu-bind"), "JOB_ACCOUNT": team, "JOB_NAME": is_singleton and job_name}
    variables |= {f"SLURM_{variable}": str(value) for variable, value in told.items() if value}
    variables |= _exported(given.take("export") or "", shell) | fields.get("env", {})
    obstacles += _missing_on_nodes(text, size.nodes, shell.keys() - variables.keys())
    job: dict[str, Any] = {
        "recovery": "restart",  # a script cannot take in a new node
        "time_limit_s": given.parsed("time", time_limit_s),
        "slice_size": given.parsed("segment", _number),
        "team": team,
        "held": given.take("hold") is not None,
        "exclude": given.parsed("exclude", _excluded),
        **_dependencies(dependency, obstacles),
        # Live jobs cannot share a name, so these get names of their own in a group of that name.
        **({"group": slurm_name, "max_running": 1} if is_singleton else {}),
    }
    run = _run(text, name, given, size, fields, ignore)
    exclusive, array, dry_run = (given.take(option) for option in ("exclusive", "array", "test-only"))
    harmless = HARMLESS | CONTAINER_HARMLESS | {"get-user-env", "wait"}
    harmless |= {"container-name", "container-workdir"} if run.image else set()
    for option in given.rest():
        if option in harmless or ("container" in option and ("container" in ignore or "image" in fields)):
            ignored.append(f"--{option}")
        else:
            obstacles.append(Obstacle(option, f"--{option} has no counterpart here{given.source(option)}"))
    return Task(
        name=None if is_singleton else job_name,
        slurm_name=slurm_name,
        is_singleton=is_singleton,
        nodes=size.nodes,
        accelerators=(size.accelerator,) if size.accelerator else (),
        exclusive=exclusive is not None,
        array=array,
        dry_run=dry_run is not None,
        run=replace(run, env=variables),
        fields={field: value for field, value in job.items() if value},
        obstacles=tuple(obstacles),
        ignored=(*ignored, *given.unread),
    )


def _run(
    text: str, name: str, given: Directives, size: "_Size", fields: Mapping[str, Any], ignore: Collection[str]
) -> Run:
    directory = given.take("chdir") or given.take("container-workdir")
    warning, to_script = given.parsed("signal", _warning) or ({}, False)
    image = image_name(given.take("container-image") or "")
    mounts = tuple(filter(None, (given.take("container-mounts") or "").split(",")))
    checks_mounts = (image or "image" in fields) and "container" not in ignore
    settings = {
        "file": os.path.abspath(name),
        "tasks": size.tasks,
        "tasks_per_node": size.tasks_per_node,
        "output": given.take("output"),
        "error": given.take("error"),
        "open_mode": given.take("open-mode"),
        "requeue": given.take("no-requeue") is None,
        "signal": warning.get("warn_signal"),
        "signals_script": to_script,
        "image": image,
        "mounts": [*mounts, *fields.get("mounts", ())] if checks_mounts else None,
        # An image from the command line takes the place of every step's too.
        "ignore": sorted({*ignore, "container"} if "image" in fields else ignore),
    }
    command = launch_command(text, fields.get("command", ()), settings)
    workdir = directory and os.path.abspath(directory)
    return Run(command=command, workdir=workdir, image=image or None, mounts=mounts, **warning)


def _missing_on_nodes(text: str, nodes: int, left_behind: Collection[str]) -> Iterator[Obstacle]:
    """Two things that a script would do without, and give another result with no error."""
    code = re.sub(r"(?m)^\s*#.*", "", text)
    if (found := _MPI.search(code)) and (nodes > 1 or found[0].startswith("--")):
        yield Obstacle("mpi", f"`{found[0]}`: tasks get the SLURM_* variables, but no PMI server")
    # `sbatch` hands the job the submitter's whole environment. Keelrack keeps that out of the journal.
    lost = [
        name
        for name in dict.fromkeys(re.findall(r"\$\{?(\w+)", code))
        if name in left_behind
        and not _OF_THE_NODE.fullmatch(name)
        and not re.search(rf"\b{name}=(?![^\s;]*\$\{{?{name}\b)|\bfor {name} in\b", code)
    ]
    if lost:
        remedy = " ".join(f"--env {name}" for name in lost)
        reason = f"the job does not inherit your shell's variables; give {remedy}, or --secret"
        yield Obstacle("environment", reason)


class _Size(NamedTuple):
    """A count that the script does not state is 0."""

    nodes: int
    accelerator: Accelerator | None
    tasks: int
    tasks_per_node: int
    gpus_per_task: int


def _size(
    given: Directives, nodes: int | None, name: str, obstacles: list[Obstacle], ignored: list[str]
) -> _Size:
    tasks, per_node = given.parsed("ntasks", _number) or 0, given.parsed("ntasks-per-node", _number) or 0
    each_node = _gpus_of_each_node(given, obstacles, ignored)
    each_task, total = given.parsed("gpus-per-task", _gpus), given.parsed("gpus", _gpus)
    stated = given.parsed("nodes", lambda text: _nodes(text, obstacles))
    own = stated or (-(-tasks // per_node) if per_node else 0)
    nodes = nodes or own or (max(1, total.count // each_node.count) if total and each_node else 1)
    if tasks and own and own != nodes:  # on another number of nodes, each keeps its number of tasks
        tasks = -(-tasks * nodes // own)
    nodes = min(nodes, tasks or nodes)
    if each_task and not (tasks or per_node) and (whole := each_node or total):
        per_node = max(1, whole.count // (1 if each_node else nodes) // each_task.count)
    if total and not each_node:
        if total.count % nodes:
            raise BadInput(f"{name}: --gpus={total.count} cannot be spread evenly over {nodes} nodes")
        each_node = Accelerator(total.kind, total.count // nodes)
    if each_task and not each_node:
        each_node = Accelerator(each_task.kind, each_task.count * (-(-tasks // nodes) or per_node or 1))
    return _Size(nodes, each_node, tasks, per_node, each_task.count if each_task else 0)


def _gpus_of_each_node(
    given: Directives, obstacles: list[Obstacle], ignored: list[str]
) -> Accelerator | None:
    """Many scripts say it twice, and only one of the two may name the type."""
    sources = given.source("gres") or given.source("gpus-per-node")
    gres = given.parsed("gres", lambda text: _gres(text, ignored))
    stated = given.parsed("gpus-per-node", _gpus)
    if not (gres and stated):
        return gres or stated
    kind = stated.kind or gres.kind
    if gres.count != stated.count or gres.kind not in (None, kind):
        obstacles.append(Obstacle("gres", f"--gres and --gpus-per-node ask for different GPUs{sources}"))
    return Accelerator(kind, stated.count)


def _number(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        hint = "; Slurm expands no variables here either" if "$" in text else ""
        raise BadInput(f"{text!r} is not a whole number above 0{hint}")
    return int(text)


def _nodes(text: str, obstacles: list[Obstacle]) -> int:
    least, _, most = text.partition("-")
    if most and _number(most) != _number(least):
        obstacles.append(Obstacle("nodes", f"a job has one size, not {text}; give --nodes", unless="nodes"))
    return _number(least)


def _gpus(text: str) -> Accelerator | None:
    """From `4`, `h100:4` or `h100`."""
    if "," in text:
        raise BadInput("a job gets one type of GPU")
    kind, _, number = text.rpartition(":")
    if not kind and re.fullmatch(r"\w*[A-Za-z][\w.-]*", number):
        kind, number = number, "1"
    return None if number == "0" else Accelerator(kind or None, _number(number))


def _gres(text: str, ignored: list[str]) -> Accelerator | None:
    gpus = []
    for resource in text.split(","):
        kind, _, rest = resource.removeprefix("gres:").removeprefix("gres/").partition(":")
        if kind.lower() == "gpu":
            gpus.append(rest or "1")
        elif re.fullmatch(r"(?i)gpu\W.*", kind):
            raise BadInput(f"write gpu:4 or gpu:TYPE:4, not {resource!r}")
        else:
            ignored.append(f"--gres={resource}")
    return _gpus(",".join(gpus)) if gpus else None


def _exported(text: str, shell: Mapping[str, str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in text.split(","))
    return {name: value if sign else shell[name] for name, sign, value in pairs if sign or name in shell}


def _excluded(text: str) -> tuple[str, ...]:
    if "/" in text:  # which Slurm takes for a file's name
        raise BadInput("name the nodes themselves, such as n[01-04], and not a file of them")
    return tuple(dict.fromkeys(expand(text)))


def _dependencies(text: str, obstacles: list[Obstacle]) -> dict[str, tuple[str, ...]]:
    fields: dict[str, tuple[str, ...]] = {}
    for condition in text.split(",") if text else ():
        kind, *jobs = ("afterany", condition) if condition.isdecimal() else condition.split(":")
        if (field := _DEPENDENCIES.get(kind)) and jobs and "?" not in condition:
            fields[field] = (*fields.get(field, ()), *jobs)
        elif kind != "singleton":
            reason = f"a job can wait for others with afterok or afterany, not with {condition!r}"
            obstacles.append(Obstacle("dependency", reason, unless="after"))
    return fields


def _warning(text: str) -> tuple[dict[str, Any], bool]:
    """The fields of `run`, and whether the signal is for the script's shell and not for the tasks."""
    choices = get_args(Run.__annotations__["warn_signal"])
    found = re.fullmatch(r"(?:([RB]{1,2}):)?(?:SIG)?(\w+)(?:@([0-9]{1,5}))?", text.upper())
    numbered = {str(signal.Signals[f"SIG{each}"].value): each for each in choices}
    if not found or (chosen := numbered.get(found[2], found[2])) not in choices:
        raise BadInput(f"write a signal and seconds, such as USR1@120; the signals are {', '.join(choices)}")
    before_s, to_script = max(1, int(found[3] or 60)), "B" in (found[1] or "")
    return {"warn_signal": chosen, "warn_before_s": before_s, "stop_grace_s": before_s}, to_script
