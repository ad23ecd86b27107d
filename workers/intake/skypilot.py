"""A SkyPilot task file as the fields of a job, with an account of whatever in it Keelrack cannot do."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from string import Template
from typing import Any

from msgspec import Struct

from keelrack.events.errors import BadInput
from keelrack.events.schema import Run, limits
from keelrack.workers.intake.documents import convert, yaml_documents
from keelrack.workers.intake.task import Accelerator, Obstacle, Task

_HEADING = {"name", "execution"}  # all that the first document of a pipeline holds
_READ = ("name", "num_nodes", "resources", "priority", "envs", "secrets", "workdir", "setup", "run")
_IMPOSSIBLE = {
    "file_mounts": "Keelrack copies no files and mounts no buckets, so those paths must be on the nodes",
    "volumes": "Keelrack mounts no volumes, so those paths must be on the nodes",
    "service": "Keelrack runs a task once, with no replicas and no load balancer",
    "pool": "Keelrack keeps no pools of workers",
    "managed_secrets": "Keelrack looks secrets up on the nodes; name each with --secret",
}

# As in SkyPilot, `setup` has a shell of its own, and `run` starts only if that ends well.
_SETUP_THEN_RUN = """\
SKYPILOT_SETUP_NODE_RANK=$SKYPILOT_NODE_RANK SKYPILOT_SETUP_NODE_IPS=$SKYPILOT_NODE_IPS \\
SKYPILOT_SETUP_NUM_GPUS_PER_NODE=$SKYPILOT_NUM_GPUS_PER_NODE bash -c "$1" setup || {
  code=$?; echo "keelrack: setup exited with $code" >&2; exit $code
}
shift; exec "$@"
"""
# SkyPilot gives each node a directory of its own, and a `setup` that fetches or builds counts on that.
_FILLS_ITS_DIRECTORY = re.compile(r"\b(git clone|(uv|-m) venv|virtualenv|uv sync|wget|unzip|tar -?\w*x)")
_OWN_DIRECTORY = 'own=$(mktemp -d) && cd "$own" || exit; echo "keelrack: the task runs in $own" >&2\n'
_VARIABLE = re.compile(r"\$\{?(SKY(?:PILOT)?_\w+)\b(?!:?[-=+])")
_GIVEN = re.compile(r"SKYPILOT_((SETUP_)?(NODE_RANK|NODE_IPS|NUM_GPUS_PER_NODE)|NUM_NODES|TASK_ID)")
_CONDA = '. "$(conda info --base)/etc/profile.d/conda.sh"; '  # SkyPilot's shells can `conda activate`
# SkyPilot's shells have what ~/.bashrc exports. Most such files do nothing unless the shell is interactive.
_BASHRC = """eval "$(bash +m -ic 'export -p >&3' 3>&1 &>/dev/null </dev/null)"; """


class _Fields(Struct):
    name: str | None = None
    num_nodes: int | None = None
    priority: int | None = None
    resources: dict[str, Any] | None = None
    envs: dict[str, str | None] | None = None
    secrets: dict[str, str | None] | list[str] | None = None
    workdir: str | dict[str, Any] | None = None
    setup: str | None = None
    run: str | None = None


class _JobRecovery(Struct):
    max_restarts_on_errors: int | None = None
    recover_on_exit_codes: int | list[int] | None = None


def read_task(
    text: str,
    name: str,
    env: Mapping[str, str] | None = None,
    *,
    nodes: int | None = None,
    command: Sequence[str] = (),
    workdir: str | None = None,
) -> Task:
    """`env` adds to the task's `envs`, and must fill those that it leaves null. Raises BadInput.

    `nodes`, `command` and `workdir` take the place of the task's `num_nodes`, `run` and `workdir`.
    """
    if len(text) > limits.EVENT_BYTES:
        raise BadInput(f"{name}: a task file may have {limits.EVENT_BYTES // 1024} KiB at most")
    given = _document(text, name)
    fields: _Fields = convert(given, _Fields, name)
    if nodes is None:
        nodes = 1 if fields.num_nodes is None else fields.num_nodes
    ignored = [key for key in given if key not in (*_READ, *_IMPOSSIBLE)]
    obstacles = [Obstacle(key, reason) for key, reason in _IMPOSSIBLE.items() if given.get(key)]
    variables = _environment({**(fields.envs or {}), **(env or {})}, name)
    obstacles += _script_obstacles(fields.setup or "", "" if command else fields.run or "", nodes, variables)
    workdir = workdir or _workdir(fields.workdir, variables, obstacles)
    fills = _FILLS_ITS_DIRECTORY.search(_code(fields.setup or "")) if nodes > 1 else None
    if fills and workdir:
        reason = f"all nodes would run `{fills[0]}` in one `workdir` at once; do that beforehand"
        obstacles.append(Obstacle("shared-workdir", reason))
    if isinstance(fields.secrets, dict) and any(fields.secrets.values()):
        ignored.append(
            "the values in secrets (the executor looks up their names, so that no value is journalled)"
        )

    resources, accelerators = _resources(_lower_keys(fields.resources or {}), name, ignored)
    priority = convert(resources.pop("priority", None), int | None, f"{name}: resources.priority")
    image = resources.pop("image_id") if str(resources.get("image_id")).startswith("docker:") else None
    job = _recovery(resources.pop("job_recovery", None), name, obstacles)
    if convert(resources.pop("use_spot", None), bool | None, f"{name}: resources.use_spot"):
        job["preemptible"] = True
    if resources.pop("volumes", None):
        obstacles.append(Obstacle("volumes", _IMPOSSIBLE["volumes"]))
    ignored += (f"resources.{key}" for key in resources)

    run = Run(
        command=_command(
            fields.setup, tuple(command) or _shell(fields.run), apart=bool(fills and not workdir)
        ),
        env=variables,
        secrets=tuple(fields.secrets or ()),
        image=image and image.removeprefix("docker:"),
        workdir=workdir,
    )
    return Task(
        name=fields.name,
        nodes=nodes,
        accelerators=accelerators,
        priority=(fields.priority or 0) if priority is None else priority,
        run=run,
        fields=job,
        ignored=tuple(dict.fromkeys(ignored)),
        obstacles=tuple(obstacles),
    )


def _document(text: str, name: str) -> dict[str, Any]:
    documents = yaml_documents(text, name)
    if len(documents) > 1 and isinstance(documents[0], dict) and _lower_keys(documents[0]).keys() <= _HEADING:
        heading, *documents = documents
        if isinstance(documents[0], dict) and not _lower_keys(documents[0]).get("name"):
            documents[0] = {**documents[0], "name": _lower_keys(heading).get("name")}
    if len(documents) > 1:
        raise BadInput(
            f"{name}: it holds a pipeline of {len(documents)} documents; "
            "submit each task by itself, with --after and the name of the one before"
        )
    given = _lower_keys(documents[0]) if documents and isinstance(documents[0], dict) else {}
    if not given.keys() & {*_READ, *_IMPOSSIBLE, "config"}:
        raise BadInput(f"{name}: not a SkyPilot task: it has none of {', '.join(_READ)}")
    return given


def _lower_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in mapping.items()}


def _environment(envs: Mapping[str, str | None], name: str) -> dict[str, str]:
    if missing := [key for key, value in envs.items() if value is None]:
        raise BadInput(f"{name}: envs.{missing[0]} has no value; give one with --env {missing[0]}=VALUE")
    return {key: value or "" for key, value in envs.items()}


def _shell(script: str | None) -> tuple[str, ...]:
    if not script:
        return ()
    return "bash", "-c", _BASHRC + (_CONDA if "conda activate" in _code(script) else "") + script


def _command(setup: str | None, run: tuple[str, ...], *, apart: bool) -> tuple[str, ...]:
    """`setup` is part of the command, so every executor runs it wherever a rank starts."""
    if not setup:
        return run
    return (
        "bash",
        "-c",
        _OWN_DIRECTORY * apart + _SETUP_THEN_RUN,
        "task",
        _shell(setup)[-1],
        *(run or ("true",)),
    )


def _code(script: str) -> str:
    """The script without its comment lines, and with continued lines joined."""
    return re.sub(r"(?m)^\s*#.*$", "", script).replace("\\\n", " ")


def _script_obstacles(setup: str, run: str, nodes: int, env: Mapping[str, str]) -> Iterator[Obstacle]:
    """What the scripts expect of a cluster that SkyPilot has set up."""
    code = _code(f"{setup}\n{run}")
    if "sky_workdir" in code:
        yield Obstacle("sky_workdir", "the task names ~/sky_workdir, but runs in its `workdir`; write $PWD")
    for variable in _VARIABLE.findall(code):
        if not _GIVEN.fullmatch(variable) and variable not in env and f"{variable}=" not in code:
            yield Obstacle("variables", f"Keelrack does not set ${variable}; give it a value with --env")
    if nodes == 1:
        return
    if found := re.search(r"\b(mpirun|mpiexec|horovodrun|pdsh)\b|--hostfile\b|(?m:^\s*ssh\s)", _code(run)):
        yield Obstacle(
            "ssh", f"`{found[0].strip()}` needs ssh between the nodes, which Keelrack does not set up"
        )
    if re.search(r"\bray start\b(?!.*--block).*--address|\bstart_cluster\b", code):
        yield Obstacle(
            "ray", "a Ray worker is stopped as soon as `run` ends on its node, so `run` has to wait there"
        )


def _workdir(workdir: object, env: Mapping[str, str], obstacles: list[Obstacle]) -> str | None:
    """The same path on the nodes as here. As in SkyPilot, it counts from the current directory."""
    if not workdir:
        return None
    if not isinstance(workdir, str):
        reason = "Keelrack clones no repository; clone it to a shared file system and give --workdir"
        obstacles.append(Obstacle("workdir", reason))
        return None
    return os.path.abspath(os.path.expanduser(Template(workdir).safe_substitute(env)))


def _recovery(value: object, name: str, obstacles: list[Obstacle]) -> dict[str, Any]:
    """Every strategy of SkyPilot's starts the whole job again."""
    if not value or str(value).lower() == "none":
        return {}
    if isinstance(value, str):
        return {"recovery": "restart"}
    recovery: _JobRecovery = convert(value, _JobRecovery, f"{name}: resources.job_recovery")
    if recovery.recover_on_exit_codes:
        reason = "Keelrack retries after any exit code but 0, as often as --retries says"
        obstacles.append(Obstacle("recover_on_exit_codes", reason, unless="retries"))
    return {"recovery": "restart", "retries": recovery.max_restarts_on_errors or 0}


def _resources(
    resources: dict[str, Any], name: str, ignored: list[str]
) -> tuple[dict[str, Any], tuple[Accelerator, ...]]:
    """The accelerators of every entry of `any_of` or `ordered`, and the rest where all entries agree."""
    listed = resources.pop("ordered", None) or resources.pop("any_of", None) or [{}]
    entries = convert(listed, list[dict[str, Any] | None], f"{name}: resources.any_of or ordered")
    choices = [resources | _lower_keys(entry or {}) for entry in entries]
    accelerators: list[Accelerator] = []
    for choice in choices:
        accelerators += _accelerators(
            choice.pop("accelerators", None) or choice.pop("gpus", None), name, ignored
        )
    agreed = {key: value for key, value in choices[0].items() if all(c.get(key) == value for c in choices)}
    ignored += (f"resources.{key}" for choice in choices for key in choice if key not in agreed)
    return agreed, tuple(dict.fromkeys(accelerators))


def _accelerators(value: Any, name: str, ignored: list[str]) -> list[Accelerator]:
    """From `GB200:4`, `GB200`, `{GB200: 4}`, or a list or set of them."""
    if not value:
        return []
    if isinstance(value, dict):
        value = [kind if number is None else f"{kind}:{number}" for kind, number in value.items()]
    if isinstance(value, list):
        return [each for choice in value for each in _accelerators(choice, name, ignored)]
    found = re.fullmatch(r"([^:]*?)\s*(?::\s*([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+))?", str(value).strip())
    if not found or found[1].isdecimal() or not float(found[2] or 1):
        raise BadInput(f"{name}: accelerators must be a type and a count such as GB200:4, not {value!r}")
    number = float(found[2] or 1)
    if not number.is_integer():
        ignored.append(f"the fraction in {value} (GPUs are whole, so it gets {math.ceil(number)})")
    return [Accelerator(found[1] or None, math.ceil(number))]
