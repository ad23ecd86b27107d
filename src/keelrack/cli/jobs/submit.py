"""`keelrack submit`: a job or an array, from options and a command, a SkyPilot task or an sbatch script."""

import os
import re
import secrets
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, get_args

import click

from keelrack.cli.common.calls import call
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.degrees import degree_options, degrees_of
from keelrack.cli.common.output import json_option
from keelrack.cli.common.values import parse_pairs
from keelrack.cli.jobs import arrays, sending, slurm_habits
from keelrack.cli.jobs.submission import DEPENDENCIES, Submission
from keelrack.cli.jobs.task_file import read_task_file
from keelrack.events.errors import BadInput
from keelrack.events.hostlist import expand
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import Run
from keelrack.events.schema.fields import Recovery
from keelrack.events.textfile import file_name
from keelrack.events.times import parse_duration, parse_time_limit
from keelrack.workers.intake.findings import digest

if TYPE_CHECKING:
    from keelrack.events.client import AsyncClient


class _WithCommand(click.Command):
    """Click forgets where `--` stood, and that is what tells a task file from a command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:at])
        except click.NoSuchOption as error:
            raise slurm_habits.explained(error) from None
        if not ctx.resilient_parsing:
            slurm_habits.check(args[:at], ctx.params)
        ctx.params["command"] = tuple(args[at + 1 :])
        return rest


class _Signal(click.Choice[str]):
    """A signal as `kill` takes it: USR1, SIGUSR1 or usr1."""

    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return str(choice).upper().removeprefix("SIG")


@click.command(cls=_WithCommand)
@click.argument(
    "task_files",
    metavar="[TASK.yaml | JOB.sbatch] [-- COMMAND...]",
    nargs=-1,
    type=click.Path(allow_dash=True),
)
@click.option("--name", "--job", "-n", help="The job's name. Default: the task's, or one made up.")
@click.option("--nodes", "-N", type=int, help="Whole nodes.  [default: 1]")
@click.option("--gpus", type=int, help="GPUs, for a job smaller than a node.")
@click.option("--slice-size", type=int, help="Nodes that must share a rack.")
@degree_options
@click.option("--spares", type=int, help="Spares wanted for each slice.")
@click.option("--priority", type=int, help="Higher goes first.  [default: 0]")
@click.option("--team")
@click.option("--preemptible/--no-preemptible", default=None, help="It may be stopped and requeued.")
@click.option("--movable/--no-movable", default=None, help="Whether defrag may restart it elsewhere.")
@click.option("--time-limit", "time_limit_s", metavar="DURATION", help="Such as 90m, 2h or 1-12:00:00.")
@click.option(
    "--checkpoint-interval", "checkpoint_interval_s", metavar="DURATION", help="How often it saves."
)
@click.option("--after", multiple=True, metavar="JOB,...", help="Start once these jobs or groups succeed.")
@click.option("--after-any", multiple=True, metavar="JOB,...", help="Start once they end, in whatever way.")
@click.option("--hold", "held", is_flag=True, default=None, help="Wait for `keelrack release`.")
@click.option(
    "--array", metavar="INDICES", help="A job for each of 0-99, 1,5,7 or 0-15:4; %4 runs 4 at once."
)
@click.option("--group", metavar="NAME", help="Your jobs that belong with it.  [default: its array]")
@click.option("--max-running", type=int, metavar="N", help="Start only while fewer of its group are placed.")
@click.option(
    "--max-disrupted", type=int, metavar="N", help="Move or drain it only while fewer of its group are down."
)
@click.option(
    "--exclude", multiple=True, metavar="NAMES", help="Nodes or racks that it never gets: n[01-04]."
)
@click.option("--selector", multiple=True, metavar="LABEL=VALUE", help="Only racks with this label.")
@click.option("--same", metavar="LABEL", help="All slices share this label's value.")
@click.option("--spread", is_flag=True, default=None, help="No two slices on one rack.")
@click.option("--on-node", metavar="NODE", help="Run on this node, even a cordoned one: for a burn-in.")
@click.option(
    "--recovery",
    type=click.Choice(get_args(Recovery), case_sensitive=False),
    help="What starts again after a lost node: every rank, only its replacement, or its slice.",
)
@click.option(
    "--warm-spares", is_flag=True, default=None, help="Idle spares start its command ahead of a hot swap."
)
@click.option("--retries", type=int, help="How often to run it again if it fails or hangs.  [default: 0]")
@click.option("--stop-grace", "stop_grace_s", metavar="DURATION", help="Time to save before it is killed.")
@click.option(
    "--stop-signal",
    type=_Signal(get_args(Run.__annotations__["stop_signal"])),
    help="What tells it to save and end.  [default: TERM]",
)
@click.option(
    "--warn-before", "warn_before_s", metavar="DURATION", help="Signal it so long before its limit."
)
@click.option(
    "--warn-signal", type=_Signal(get_args(Run.__annotations__["warn_signal"])), help="[default: USR1]"
)
@click.option(
    "--hang-after", "hang_after_s", metavar="DURATION", help="It has failed after so long without progress."
)
@click.option("--hang-start", "hang_start_s", metavar="DURATION", help="Time for its first progress.")
@click.option(
    "--progress",
    type=click.Choice(get_args(Run.__annotations__["progress"]), case_sensitive=False),
    help="What counts as progress.  [default: output]",
)
@click.option("--progress-pattern", metavar="REGEX", help="Only output that matches counts as progress.")
@click.option(
    "--env", "-e", multiple=True, metavar="NAME[=VALUE]", help="Kept in the journal, so not for secrets."
)
@click.option(
    "--secret", "secret_names", multiple=True, metavar="NAME", help="One that the executor looks up."
)
@click.option("--image", help="Container image.")
@click.option(
    "--mount", "mounts", multiple=True, metavar="SOURCE[:TARGET[:ro]]", help="A path for the image."
)
@click.option("--workdir", help="Directory on the nodes.  [default: this one, where a node has it]")
@click.option("--ignore", multiple=True, metavar="PART,...", help="Submit a file without what was refused.")
@click.option("--id", help="With the same id, a repeated submission changes nothing.")
@click.option("--wait", is_flag=True, help="Follow the job to its end, and exit with 1 unless it succeeds.")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and submit nothing.")
@json_option
@connection_options
def submit(
    task_files: tuple[str, ...],
    name: str | None,
    array: str | None,
    ignore: tuple[str, ...],
    wait: bool,
    dry_run: bool,
    as_json: bool,
    endpoint: Endpoint,
    **options: Any,
) -> None:
    """Submit a job: a command after `--`, a SkyPilot task or an sbatch script. Options override the file.

    \b
      keelrack submit --nodes 16 --time-limit 12h -- torchrun train.py
      keelrack submit task.yaml --after prepare
      keelrack submit job.sbatch --array 0-9
    """
    degrees = degrees_of(options.pop("tp"), options.pop("ep"), options.pop("pp"))
    given, ignore = _given(options), _listed(ignore)
    if not (task_files or given or name or degrees or array):
        raise click.UsageError("give a task file, or options such as --nodes and a command after `--`")
    if degrees and "gpus" in given:
        raise BadInput("--tp, --ep and --pp are for jobs of whole nodes, so leave --gpus out")
    task = read_task_file(task_files, given, ignore) if task_files else None
    if name is None:
        name = (task and task.name) or _made_up_name(task_files or given.get("command", ()), given.get("id"))
    job = Submission(name, given, task, file_name(task_files[0]) if task else "", ignore, array)

    async def work(client: "AsyncClient") -> bool:
        await job.fit(client, degrees)
        if dry_run or (task and task.dry_run):
            await sending.rehearse(client, name, job.fields, job.indices, as_json)
            return True
        if job.indices is None:
            return await sending.send_job(client, name, job.fields, wait, as_json)
        members = arrays.members(name, job.indices, job.fields)
        return await sending.send_array(client, name, members, wait, as_json)

    if not call(endpoint, work):
        raise SystemExit(1)


def _listed(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(part.strip() for value in values for part in value.split(","))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, under the names of the job's fields."""
    options["secrets"] = options.pop("secret_names")
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    for name in [name for name in given if name.endswith("_s")]:
        try:
            given[name] = (parse_time_limit if name == "time_limit_s" else parse_duration)(given[name])
        except BadInput as error:
            raise BadInput(f"--{name.removesuffix('_s').replace('_', '-')}: {error}") from None
    for kind in given.keys() & DEPENDENCIES:
        given[kind] = _listed(given[kind])
    if "exclude" in given:
        given["exclude"] = tuple(dict.fromkeys(node for each in given["exclude"] for node in expand(each)))
    if "selector" in given:
        given["selector"] = parse_pairs(given["selector"], "--selector")
    if "env" in given:
        given["env"] = parse_pairs(map(_with_value, given["env"]), "--env")
    if not all(re.fullmatch(r"[^=]+", name) for name in given.get("secrets", ())):
        raise BadInput(
            "--secret takes only a name: the executor looks the value up, to keep it out of the journal"
        )
    return given


def _with_value(variable: str) -> str:
    if "=" in variable:
        return variable
    if variable not in os.environ:
        raise BadInput(f"--env {variable}: it is not set here; write {variable}=VALUE")
    return f"{variable}={os.environ[variable]}"


def _made_up_name(words: tuple[str, ...], event_id: str | None) -> str:
    """A submission that is repeated under its id gets the same name, and so finds its job."""
    suffix = secrets.token_hex(3) if event_id is None else digest(event_id)[:6]
    stem = re.sub(r"[^A-Za-z0-9]+", "-", PurePath(words[0]).stem)[:40].strip("-") if words else ""
    return f"{stem or 'job'}-{suffix}"
