"""The file that `keelrack submit` is given: its kind, and whether it can be submitted as it stands."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import msgspec

from keelrack.events.errors import BadInput
from keelrack.events.textfile import file_name, read_text
from keelrack.workers.intake.task import Obstacle, Task


def read_task_file(files: Sequence[str], given: Mapping[str, Any], ignore: Collection[str]) -> Task:
    """`given` are the job fields from the command line. A command there is a script's arguments."""
    if len(files) > 1 or not (files[0] == "-" or os.path.exists(files[0])):
        cause = "one task file at a time" if len(files) > 1 else "no such task file"
        raise BadInput(
            f"{files[-1]}: {cause}; a command or a script's argument goes after `--`, "
            "and a job's name after --name"
        )
    text, name = read_text(files[0]), file_name(files[0])
    suffix = PurePath(name).suffix.lower()
    if suffix in (".yaml", ".yml") or not re.search(r"\A\s*#!|^#SBATCH", text, re.MULTILINE):
        if suffix in (".sbatch", ".slurm", ".sh", ".py"):
            raise BadInput(f"{name}: a batch script begins with #!/bin/bash; a command goes after `--`")
        from keelrack.workers.intake.skypilot import read_task  # few submissions need to load YAML

        return read_task(text, name, given)
    from keelrack.workers.intake.sbatch.reader import read_script

    shell = {key: value for key, value in os.environ.items() if key not in given.get("secrets", ())}
    return read_script(text, name, given, ignore=ignore, shell=shell)


def task_fields(task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
    """Options override the file, but add to its variables and its lists of names and paths."""
    fields = {"nodes": task.nodes, "priority": task.priority, **msgspec.to_builtins(task.run), **task.fields}
    for name, value in given.items():
        if name in ("secrets", "after", "after_any", "exclude", "mounts"):
            fields[name] = tuple(dict.fromkeys((*fields.get(name, ()), *value)))
        elif name not in ("env", "command"):  # the reader has taken these in
            fields[name] = value
    return fields


def refuse_obstacles(
    file: str, obstacles: Sequence[Obstacle], given: Collection[str], ignore: Collection[str]
) -> None:
    """Name them all at once, so that one more try is enough."""
    reasons: dict[str, str] = {}
    for obstacle in obstacles:
        if obstacle.part not in ignore and obstacle.unless not in given:
            reasons.setdefault(obstacle.part, obstacle.reason)
    if reasons:
        lines = "".join(f"  {part}: {reason}\n" for part, reason in reasons.items())
        raise BadInput(
            f"{file} would not run here as it is written:\n{lines}"
            f"To submit it all the same, add --ignore {','.join(reasons)}"
        )
