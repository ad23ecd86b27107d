"""A SkyPilot task file as the fields of a job, with an account of whatever in it Keelrack cannot do."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from string import Template
from typing import Any

from msgspec import Struct

from keelrack.events.errors import BadInput
from keelrack.events.schema import Run, limits
from keelrack.events.textfile import located
from keelrack.workers.intake.documents import convert, yaml_documents
from keelrack.workers.intake.task import Accelerator, Obstacle, Task

_HEADING = {"name", "execution"}  # all that the first document of a pipeline holds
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


def read_task(text: str, name: str, given: Mapping[str, Any] = {}) -> Task:
    """`given` are the job's fields from the command line. Raises BadInput.

    Its `env` adds to the task's `envs`, and must fill those that the task leaves null. Its `nodes`, `command`
    and `workdir` take the place of the task's `num_nodes`, `run` and `workdir`.
    """
    if len(text) > limits.EVENT_BYTES:
        raise BadInput(f"{name}: a task file may have {limits.EVENT_BYTES // 1024} KiB at most")
    documents = yaml_documents(text, name)
    with located(name):
        return _task(_only_task(documents), given)


def _task(document: dict[str, Any], given: Mapping[str, Any]) -> Task:
    fields: _Fields = convert(document, _Fields, "the task")
    nodes = given.get("nodes", 1 if fields.num_nodes is None else fields.num_nodes)
    command = tuple(given.get("command", ()))
    ignored = [key for key in document if key not in (*_Fields.__struct_fields__, *_IMPOSSIBLE)]
    obstacles = [Obstacle(key, reason) for key, reason in _IMPOSSIBLE.items() if document.get(key)]
    variables = {**(fields.envs or {}), **given.get("env", {})}
    if missing := [key for key, value in variables.items() if value is None]:
        raise BadInput(f"envs.{missing[0]} has no value; give one with --env {missing[0]}=VALUE")
    obstacles += _script_obstacles(fields.setup or "", "" if command else fields.run or "", nodes, variables)
    workdir = given.get("workdir") or _workdir(fields.workdir, variables, obstacles)
    fills = _FILLS_ITS_DIRECTORY.search(_code(fields.setup or "")) if nodes > 1 else None
    if fills and workdir:
        reason = f"all nodes would run `{fills[0]}` in one `workdir` at once; do that beforehand"
        obstacles.append(Obstacle("shared-workdir", reason))
    if isinstance(fields.secrets, dict) and any(fields.secrets.values()):
        ignored.append("the values in secrets (the executor looks them up, so that none is journalled)")

    resources, accelerators = _resources(_lower_keys(fields.resources or {}), ignored)
    priority = convert(resources.pop("priority", None), int | None, "resources.priority")
    image = resources.pop("image_id") if str(resources.get("image_id")).startswith("docker:") else None
    job = _recovery(resources.pop("job_recovery", None), obstacles)
    if convert(resources.pop("use_spot", None), bool | None, "resources.use_spot"):
        job["preemptible"] = True
    if resources.pop("volumes", None):
        obstacles.append(Obstacle("volumes", _IMPOSSIBLE["volumes"]))
    ignored += (f"resources.{key}" for key in resources)

    command = command or _shell(fields.run)
    if fields.setup:  # it is part of the command, so every executor runs it wherever a rank starts
        start = (_OWN_DIRECTORY if fills and not workdir else "") + _SETUP_THEN_RUN
        command = "bash", "-c", start, "task", _shell(fields.setup)[-1], *(command or ("true",))
    run = Run(
        command=command,
        env=variables,
        secrets=tuple(fields.secrets or ()),
        image=image and image.removeprefix("docker:"),
        workdir=workdir,
    )
    return Task(
        name=fields.name,
        nodes=nodes,
        accelerators=tuple(dict.fromkeys(accelerators)),
        priority=(fields.priority or 0) if priority is None else priority,
        run=run,
        fields=job,
        ignored=tuple(dict.fromkeys(ignored)),
        obstacles=tuple(obstacles),
    )


def _only_task(documents: list[Any]) -> dict[str, Any]:
    if len(documents) > 1 and isinstance(documents[0], dict) and _lower_keys(documents[0]).keys() <= _HEADING:
        heading, *documents = documents
        if isinstance(documents[0], dict) and not _lower_keys(documents[0]).get("name"):
            documents[0] = {**documents[0], "name": _lower_keys(heading).get("name")}
    if len(documents) > 1:
        raise BadInput(
            f"it holds a pipeline of {len(documents)} documents; "
            "submit each task by itself, with --after and the name of the one before"
        )
    document = _lower_keys(documents[0]) if documents and isinstance(documents[0], dict) else {}
    if not document.keys() & {*_Fields.__struct_fields__, *_IMPOSSIBLE, "config"}:
        raise BadInput(f"not a SkyPilot task: it has none of {', '.join(_Fields.__struct_fields__)}")
    return document


def _lower_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in mapping.items()}


def _shell(script: str | None) -> tuple[str, ...]:
    if not script:
        return ()
    return "bash", "-c", _BASHRC + (_CONDA if "conda activate" in _code(script) else "") + script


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
        yield Obstacle("ssh", f"`{found[0].strip()}` needs ssh between nodes, which Keelrack does not set up")
    if re.search(r"\bray start\b(?!.*--block).*--address|\bstart_cluster\b", code):
        yield Obstacle(
            "ray", "a Ray worker is stopped when `run` ends on its node, so `run` has to wait there"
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


def _recovery(value: object, obstacles: list[Obstacle]) -> dict[str, Any]:
    """Every strategy of SkyPilot's starts the whole job again."""
    if not value or str(value).lower() == "none":
        return {}
    if isinstance(value, str):
        return {"recovery": "restart"}
    recovery: _JobRecovery = convert(value, _JobRecovery, "resources.job_recovery")
    if recovery.recover_on_exit_codes:
        reason = "Keelrack retries after any exit code but 0, as often as --retries says"
        obstacles.append(Obstacle("recover_on_exit_codes", reason, unless="retries"))
    return {"recovery": "restart", "retries": recovery.max_restarts_on_errors or 0}


def _resources(resources: dict[str, Any], ignored: list[str]) -> tuple[dict[str, Any], list[Accelerator]]:
    """The accelerators of every entry of `any_of` or `ordered`, and the rest where all entries agree."""
    listed = resources.pop("ordered", None) or resources.pop("any_of", None) or [{}]
    entries = convert(listed, list[dict[str, Any] | None], "resources.any_of or ordered")
    choices = [resources | _lower_keys(entry or {}) for entry in entries]
    accelerators: list[Accelerator] = []
    for choice in choices:
        accelerators += _accelerators(choice.pop("accelerators", None) or choice.pop("gpus", None), ignored)
    agreed = {key: value for key, value in choices[0].items() if all(c.get(key) == value for c in choices)}
    ignored += (f"resources.{key}" for choice in choices for key in choice if key not in agreed)
    return agreed, accelerators


def _accelerators(value: Any, ignored: list[str]) -> list[Accelerator]:
    """From `GB200:4`, `GB200`, `{GB200: 4}`, or a list or set of them."""
    if not value:
        return []
    if isinstance(value, dict):
        value = [kind if number is None else f"{kind}:{number}" for kind, number in value.items()]
    if isinstance(value, list):
        return [each for choice in value for each in _accelerators(choice, ignored)]
    found = re.fullmatch(r"([^:]*?)\s*(?::\s*([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+))?", str(value).strip())
    if not found or found[1].isdecimal() or not float(found[2] or 1):
        raise BadInput(f"accelerators must be a type and a count such as GB200:4, not {value!r}")
    number = float(found[2] or 1)
    if not number.is_integer():
        ignored.append(f"the fraction in {value} (GPUs are whole, so it gets {math.ceil(number)})")
    return [Accelerator(found[1] or None, math.ceil(number))]
