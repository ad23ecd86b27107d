"""`keelrack submit`: a job or an array, from options and a command, a SkyPilot task or an sbatch script."""

import asyncio
import os
import re
import secrets
import shlex
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, cast

import click
from msgspec import inspect, to_builtins

from keelrack.cli.common.cluster import call, cluster_command
from keelrack.cli.common.degrees import degree_options
from keelrack.cli.common.options import Function
from keelrack.cli.common.output import note, show, tell
from keelrack.cli.common.values import listed, parse_pairs
from keelrack.cli.jobs import slurm_habits
from keelrack.cli.jobs.submission import DEPENDENCIES, Submission, send_jobs
from keelrack.cli.jobs.task_file import read_task_file
from keelrack.events.client import AsyncClient, Receipt
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.hostlist import expand
from keelrack.events.schema import JobSubmitted, Run
from keelrack.events.schema.reports import JobStatus
from keelrack.events.textfile import file_name, located
from keelrack.events.times import parse_duration, parse_time_limit
from keelrack.events.words import count, duration, listing, node_list
from keelrack.workers.intake.findings import digest

_FIELDS = {
    field.name: field for kind in (JobSubmitted, Run) for field in cast(Any, inspect.type_info(kind)).fields
}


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


def _field(
    name: str, meaning: str, *flags: str, metavar: str | None = None
) -> Callable[[Function], Function]:
    """The option for a field of a job. Its type and the default in its help come from the schema."""
    default, how = _FIELDS[name].default, dict[str, Any](metavar=metavar)
    match _type_of(name):
        case inspect.BoolType():
            how |= {"is_flag": True, "default": None}
        case inspect.IntType() if name.endswith("_s"):
            how["metavar"] = "DURATION"
        case inspect.IntType(ge=least, le=most):
            how |= {"type": click.IntRange(least, most), "metavar": "N"}
        case inspect.LiteralType(values=words):
            choice = _Signal if name.endswith("_signal") else click.Choice
            how["type"] = choice([*map(str, words)], case_sensitive=False)
        case inspect.VarTupleType() | inspect.DictType():
            how["multiple"], meaning = True, f"{meaning} May be repeated."
    if type(default) in (int, str):
        meaning += f"  [default: {default}]"
    return click.option(*flags or [_flag(name)], name, help=meaning, **how)


def _type_of(name: str) -> Any:
    """Of a field that may be left out, the type that it has when it is given."""
    kind = _FIELDS[name].type
    return kind.types[0] if isinstance(kind, inspect.UnionType) else kind


def _flag(name: str) -> str:
    return f"--{name.removesuffix('_s').replace('_', '-')}"


@cluster_command(cls=_WithCommand, epilog="A DURATION is written 30s, 90m, 1d12h, or as in Slurm 1-12:00:00.")
@click.argument(
    "files", metavar="[TASK.yaml | JOB.sbatch] [-- COMMAND...]", nargs=-1, type=click.Path(allow_dash=True)
)
@click.option("--name", "--job", "-n", help="The job's name.  [default: the task's, or one made up]")
@_field("nodes", "Whole nodes.", "--nodes", "-N")
@_field("gpus", "GPUs, for a job that shares a node with others.  [default: whole nodes]")
@_field("slice_size", "Nodes that must share a rack.  [default: all if a rack can, else the policy's size]")
@degree_options
@_field("spares", "Spare nodes for each slice.  [default: the policy's for over half a rack, else 0]")
@_field("priority", "Higher goes first.")
@_field("team", "The team whose quota and share it uses.")
@_field("preemptible", "It may be requeued, and may borrow.  [default: no]", "--preemptible/--no-preemptible")
@_field("movable", "Defrag may restart it elsewhere.  [default: the policy's]", "--movable/--no-movable")
@_field("time_limit_s", "Stop it so long after it got its nodes.  [default: its team's most, or none]")
@_field("checkpoint_interval_s", "How often it saves, to judge what a restart loses.  [default: unknown]")
@_field("after", "Start once these jobs or groups succeed.", metavar="JOB,...")
@_field("after_any", "Start once these jobs or groups end, in whatever way.", metavar="JOB,...")
@_field("held", "Wait for `keelrack release`.", "--hold")
@click.option(
    "--array", metavar="INDICES", help="A job for each of 0-99, 1,5,7 or 0-15:4; %4 runs 4 at once."
)
@_field("group", "A name for your jobs that belong with it.  [default: its array's]", metavar="NAME")
@_field("max_running", "Start only while fewer jobs of its group are placed.  [default: no limit]")
@_field("max_disrupted", "Move or drain it only while fewer jobs of its group are down.  [default: no limit]")
@_field("exclude", "Nodes or racks that it never gets, such as n[01-04].", metavar="NAMES")
@_field("selector", "Only racks with this label.", metavar="LABEL=VALUE")
@_field("same", "All its racks have one value of this label.", metavar="LABEL")
@_field("spread", "No two slices on one rack.")
@_field("on_node", "Run on this node, even a cordoned one: for a burn-in.", metavar="NODE")
@_field("recovery", "What a lost node restarts: its rank, all, or its slice.  [default: the policy's]")
@_field("warm_spares", "Idle spares start its command ahead of a hot swap.")
@_field("retries", "How often to run it again if it fails or hangs.")
@_field("stop_grace_s", "Time to save before it is killed.  [default: the executor's]")
@_field("stop_signal", "What tells it to save and end.")
@_field("warn_before_s", "Signal it so long before its time limit.  [default: no warning]")
@_field("warn_signal", "The signal of --warn-before.")
@_field("hang_after_s", "It has failed after so long without progress.  [default: never]")
@_field("hang_start_s", "Time for its first progress.  [default: 5 times --hang-after, at least 60s]")
@_field("progress", "What counts as progress for --hang-after.")
@_field("progress_pattern", "Only output that matches counts as progress.", metavar="REGEX")
@_field("env", "A variable; the journal keeps it, so no secret.", "--env", "-e", metavar="NAME[=VALUE]")
@_field("secrets", "A variable whose value the executor looks up.", "--secret", metavar="NAME")
@_field("image", "The container image that it runs in.")
@_field("mounts", "A path of the node that the image gets.", "--mount", metavar="SOURCE[:TARGET[:ro]]")
@_field("workdir", "Its directory on the nodes.  [default: this one, where a node has it]")
@click.option("--ignore", multiple=True, metavar="PART,...", help="Submit a file without what was refused.")
@_field("id", "With the same id, a repeated submission changes nothing.")
@click.option("--wait", is_flag=True, help="Follow the job to its end, and exit with 1 unless it succeeds.")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and submit nothing.")
def submit(
    files: tuple[str, ...], name: str | None, array: str | None, wait: bool, dry_run: bool, **options: Any
) -> None:
    """Submit a job: a command after `--`, a SkyPilot task or an sbatch script. Options override the file.

    \b
      keelrack submit --nodes 16 --time-limit 12h -- torchrun train.py
      keelrack submit task.yaml --after prepare
      keelrack submit job.sbatch --array 0-9
    """
    degrees = options.pop("degrees")
    ignore, given = listed(options.pop("ignore")), _given(options)
    if not (files or given or name or degrees or array):
        raise click.UsageError("give a task file, or options such as --nodes and a command after `--`")
    if degrees and "gpus" in given:
        raise BadInput("--tp, --ep and --pp are for jobs of whole nodes, so leave --gpus out")
    task = read_task_file(files, given, ignore) if files else None
    if name is None:
        name = (task and task.name) or _made_up_name(files or given.get("command", ()), given.get("id"))
    job = Submission(name, given, task, file_name(files[0]) if task else "", ignore, array)

    async def work(client: AsyncClient) -> bool:
        await job.fit(client, degrees)
        if dry_run or (task and task.dry_run):
            await job.rehearse(client)
            return True
        ends = await (_send_array if job.indices else _send_job)(client, job, wait)
        return not wait or all(status and status.outcome == "succeeded" for status in ends)

    if not call(work):
        raise SystemExit(1)


async def _send_job(client: AsyncClient, job: Submission, wait: bool) -> list[JobStatus | None]:
    receipt = await client.submit(job.name, **job.fields)
    tell(_submitted(job.name, [receipt]))
    # By now a later job may have the name of one that was submitted before.
    status, run = None, (receipt.outcome == "duplicate" and receipt.job_id) or job.name
    if wait:
        async for status in client.watch(run):
            tell(_progress(status))
    else:
        try:
            tell(_progress(status := await client.job(run)))
        except KeelrackError as error:
            note(f"the job is submitted, but its state is unknown: {error}")
    show({"job": job.name, **to_builtins(receipt), "status": status})
    return [status]


async def _send_array(client: AsyncClient, array: Submission, wait: bool) -> list[JobStatus | None]:
    receipts = await send_jobs(client, jobs := array.jobs())
    tell(f"{_submitted(array.name, receipts)}: {count(len(jobs), 'job')}, {node_list(jobs)}")
    rows = [
        {"job": job, **to_builtins(each), "status": None} for job, each in zip(jobs, receipts, strict=True)
    ]

    async def await_end(row: dict[str, Any], receipt: Receipt) -> None:
        row["status"] = await client.wait(receipt.job_id or row["job"])
        tell(_progress(row["status"]))

    if wait:  # all at once, or the scheduler may have forgotten a job by the time that its turn comes
        await asyncio.gather(*map(await_end, rows, receipts))
    show(rows)
    return [row["status"] for row in rows]


def _submitted(name: str, receipts: list[Receipt]) -> str:
    return f"Submitted {name}" + " before, under that id" * all(
        each.outcome == "duplicate" for each in receipts
    )


def _progress(job: JobStatus) -> str:
    """Its state and, where something has gone wrong, why and what the user can do."""
    logs = f"; `keelrack logs {shlex.quote(job.job)}` shows its output"
    if job.state == "ended":
        why = f"{': ' if job.reason else ''}{job.reason}{logs}" if job.outcome == "failed" else ""
        return f"{job.job} has ended: {job.outcome}{why}"
    racks = listing(list(dict.fromkeys(part.rack for part in job.slices)))
    line = f"{job.job} is {job.state}{' on ' if racks else ''}{racks}"
    if job.reason and job.state not in ("starting", "running"):
        line += f": {job.reason}"
    if job.state == "stopping" and job.exit_code:
        return f"{line} (exit code {job.exit_code}){logs}"
    if job.state == "waiting" and job.attempts:
        return f"{line}; it will be tried again, unless you `keelrack cancel {shlex.quote(job.job)}`"
    return line


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, under the names of the job's fields."""
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    given |= {name: _seconds(name, text) for name, text in given.items() if name.endswith("_s")}
    for kind in given.keys() & DEPENDENCIES:
        given[kind] = listed(given[kind])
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


def _seconds(name: str, text: str) -> int:
    parse, bounds = parse_time_limit if name == "time_limit_s" else parse_duration, _type_of(name)
    with located(_flag(name)):
        seconds = parse(text)
        if not bounds.ge <= seconds <= bounds.le:
            raise BadInput(f"{text!r} is not in the range from {bounds.ge}s to {duration(bounds.le)}")
    return seconds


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
