"""Turns an sbatch script's options into the fields of a job."""

import os
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

from keelrack.events.errors import BadInput
from keelrack.events.hostlist import expand
from keelrack.events.schema import Run, limits
from keelrack.events.times import slurm_seconds
from keelrack.workers.intake.sbatch.directives import Directives
from keelrack.workers.intake.sbatch.launch import launch_command
from keelrack.workers.intake.sbatch.script import script_obstacles
from keelrack.workers.intake.task import Accelerator, Obstacle, Task

# Each option, why it cannot be honoured, and the job field that takes its place.
_IMPOSSIBLE = {
    "begin": ("a job cannot wait for a time; give --hold, and release it then", "held"),
    "no-requeue": ("Keelrack starts the script again when one of its nodes is lost", None),
    "nodelist": ("Keelrack picks the nodes; --selector picks racks, and --on-node one node", "selector"),
    "nodefile": ("Keelrack picks the nodes; --selector picks racks, and --on-node one node", "selector"),
    "gpus-per-socket": ("Keelrack knows no sockets; write --gpus-per-node", None),
    "ntasks-per-gpu": ("write --ntasks-per-node", None),
    "wrap": ("put the command in the script", None),
}
_DEPENDENCIES = {"afterok": "after", "afterany": "after_any"}  # to Slurm, a bare id is an `afterany`
_ADVICE = {"--output": "see `keelrack logs`", "--constraint": "--selector picks racks by label"}
_PASSED_ON = {"cpus-per-task": "CPUS_PER_TASK", "partition": "JOB_PARTITION", "gpu-bind": "GPU_BIND"}


def read_script(
    text: str,
    name: str,
    env: Mapping[str, str] | None = None,
    *,
    nodes: int | None = None,
    arguments: Sequence[str] = (),
    ignore: Collection[str] = (),
    shell: Mapping[str, str] | None = None,
) -> Task:
    """`nodes` takes the place of the script's own, and `shell` is the submitter's environment."""
    if len(text) > limits.RUN_BYTES:
        raise BadInput(
            f"{name}: a job's script and variables can take {limits.RUN_BYTES // 1024} KiB at most"
        )
    command = launch_command(text, name, arguments, ignore)
    given = Directives(text, name)
    obstacles = [
        Obstacle(option, reason, unless)
        for option, (reason, unless) in _IMPOSSIBLE.items()
        if given.take(option) is not None
    ]
    ignored: list[str] = []
    nodes, accelerator, variables = _size(given, nodes, name, obstacles, ignored)
    for option, variable in _PASSED_ON.items():
        if value := given.take(option):
            variables[f"SLURM_{variable}"] = value
            ignored.append(f"--{option} (but SLURM_{variable} is set)")
    if team := given.take("account"):
        variables["SLURM_JOB_ACCOUNT"] = team
    variables |= _exported(given.take("export") or "", shell or {}) | dict(env or {})
    obstacles += script_obstacles(text, nodes, (shell or {}).keys() - variables.keys(), variables)

    # A batch script cannot take in a new node, so it starts again whole, which is what --requeue asks for.
    given.take("requeue")
    fields: dict[str, Any] = {
        "recovery": "restart",
        "time_limit_s": given.parsed("time", _time_limit),
        "slice_size": given.parsed("segment", _number),
        "team": team,
        "held": given.take("hold") is not None,
        "exclude": given.parsed("exclude", _excluded),
        **_dependencies(given.take("dependency"), obstacles),
    }
    directory = given.take("chdir")
    stopping = given.parsed("signal", lambda value: _stopping(value, obstacles)) or {}
    return Task(
        name=given.take("job-name"),
        nodes=nodes,
        accelerators=(accelerator,) if accelerator else (),
        exclusive=given.take("exclusive") is not None,
        priority=0,
        array=given.take("array"),
        run=Run(
            command=command,
            env=variables,
            workdir=directory and os.path.abspath(directory),
            image=given.take("container-image"),
            **stopping,
        ),
        fields={field: value for field, value in fields.items() if value},
        obstacles=tuple(obstacles),
        ignored=(
            *ignored,
            *(f"{each} ({_ADVICE[each]})" if each in _ADVICE else each for each in given.rest()),
        ),
    )


def _size(
    given: Directives, nodes: int | None, name: str, obstacles: list[Obstacle], ignored: list[str]
) -> tuple[int, Accelerator | None, dict[str, str]]:
    """The nodes, the GPUs on each, and the variables that tell `srun` how many tasks share them."""
    tasks, per_node = given.parsed("ntasks", _number), given.parsed("ntasks-per-node", _number)
    each_node = given.parsed("gpus-per-node", _gpus) or given.parsed(
        "gres", lambda text: _gres(text, ignored)
    )
    each_task, total = given.parsed("gpus-per-task", _gpus), given.parsed("gpus", _gpus)
    stated = given.parsed("nodes", lambda text: _nodes(text, obstacles))
    nodes = nodes or stated
    if not nodes and tasks and per_node:
        nodes = -(-tasks // per_node)
    nodes = nodes or (max(1, total.count // each_node.count) if total and each_node else 1)
    if tasks:  # on another number of nodes than the script's, each keeps its number of tasks
        own = stated or (-(-tasks // per_node) if per_node else nodes)
        if tasks % own:
            raise BadInput(f"{name}: --ntasks={tasks} cannot be spread evenly over {own} nodes")
        per_node = tasks // own
    if each_task and not per_node and (whole := each_node or total):
        per_node = max(1, whole.count // (1 if each_node else nodes) // each_task.count)
    if total and not each_node:
        if total.count % nodes:
            raise BadInput(f"{name}: --gpus={total.count} cannot be spread evenly over {nodes} nodes")
        each_node = Accelerator(total.kind, total.count // nodes)
    variables = {"SLURM_NTASKS_PER_NODE": str(per_node)} if per_node else {}
    if each_task:
        variables["SLURM_GPUS_PER_TASK"] = str(each_task.count)
        each_node = each_node or Accelerator(each_task.kind, each_task.count * (per_node or 1))
    return nodes, each_node, variables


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


def _time_limit(text: str) -> int:
    """0 stands for no limit, as it does in Slurm."""
    return 0 if text.lower() in ("unlimited", "infinite", "-1") else slurm_seconds(text)


def _exported(text: str, shell: Mapping[str, str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in text.split(","))
    return {
        name: value if equals else shell[name] for name, equals, value in pairs if equals or name in shell
    }


def _excluded(text: str) -> tuple[str, ...]:
    if "/" in text:  # which Slurm takes for a file's name
        raise BadInput("name the nodes themselves, such as n[01-04], and not a file of them")
    return tuple(dict.fromkeys(expand(text)))


def _dependencies(text: str | None, obstacles: list[Obstacle]) -> dict[str, tuple[str, ...]]:
    fields: dict[str, tuple[str, ...]] = {}
    for condition in text.split(",") if text else ():
        kind, *jobs = ("afterany", condition) if condition.isdecimal() else condition.split(":")
        if (field := _DEPENDENCIES.get(kind)) and jobs and "?" not in condition:
            fields[field] = (*fields.get(field, ()), *jobs)
        elif kind != "singleton":  # no two jobs have one name at a time anyway
            reason = f"a job can wait for others with afterok or afterany, not with {condition!r}"
            obstacles.append(Obstacle("dependency", reason, unless="after"))
    return fields


def _stopping(text: str, obstacles: list[Obstacle]) -> dict[str, Any]:
    """Slurm warns that long before the time limit. Keelrack warns at the limit, and then waits that long."""
    choices = get_args(Run.__annotations__["stop_signal"])
    found = re.fullmatch(r"(?:([RB]{1,2}):)?(?:SIG)?(\w+)(?:@([0-9]{1,5}))?", text.upper())
    numbered = {str(signal.Signals[f"SIG{each}"].value): each for each in choices}
    if not found or (chosen := numbered.get(found[2], found[2])) not in choices:
        raise BadInput(f"write a signal and seconds, such as USR1@120; the signals are {', '.join(choices)}")
    if "B" in (found[1] or ""):
        reason = f"all the job's processes get {chosen}, not the script's shell alone"
        obstacles.append(Obstacle("signal", reason, unless="stop_signal"))
    return {"stop_signal": chosen, "stop_grace_s": int(found[3] or 60)}
