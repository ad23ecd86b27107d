"""What a user of Slurm may type after `keelrack submit` that means something else here, or nothing."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import click

from keelrack.cli.common.output import note
from keelrack.events.errors import BadInput
from keelrack.events.times import parse_time_limit
from keelrack.events.words import duration

_INSTEAD = {
    "--time -t": "write --time-limit",
    "--job-name -J": "write --name",
    "--account -A": "write --team",
    "--dependency -d": "write --after JOB or --after-any JOB",
    "-x": "write --exclude",
    "-a": "write --array",
    "--segment": "write --slice-size",
    "--chdir -D": "write --workdir",
    "--export": "write --env",
    "--wrap": "put the command after `--`",
    "--partition -p --constraint -C": "--selector picks racks by label",
    "--gres --gpus-per-node --gpus-per-task -G": "--nodes gives whole nodes, and --gpus part of one",
    "--ntasks --ntasks-per-node": "a command runs once on each node; an sbatch script can start more tasks",
    "--mem --cpus-per-task -c": "Keelrack counts only GPUs, so leave it out",
    "--output -o --error": "`keelrack logs` shows a job's output",
}


def explained(error: click.NoSuchOption) -> click.UsageError:
    for options, advice in _INSTEAD.items():
        if error.option_name in options.split():
            return click.UsageError(f"{error.option_name} is an option of Slurm's; {advice}", error.ctx)
    return error


def check(words: Sequence[str], options: Mapping[str, Any]) -> None:
    """Refuse what has no meaning here, and say how the rest was read where Slurm reads it otherwise."""
    nodes, gpus = options["nodes"] or 1, options["gpus"]
    if nodes > 1 and gpus is not None:
        raise BadInput(
            f"--gpus is for a job smaller than a node, and --nodes {nodes} gets every GPU of its nodes; "
            "give one of the two"
        )
    if re.search(r"(?m)^-n\n?[0-9]+$", "\n".join(words)):
        note(f"-n {options['name']} is the job's name here, not a number of tasks")
    limit = (options["time_limit_s"] or "").strip()
    if re.fullmatch(r"[0-9]{1,9}:[0-9]{1,9}", limit):
        note(f"--time-limit {limit} is {duration(parse_time_limit(limit))}, as in Slurm")
