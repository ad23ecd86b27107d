"""`keelrack replay`: its options, and which of them go together. `time_machine` does the work."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from keelrack.cli.common.options import passed_as
from keelrack.cli.common.output import json_option
from keelrack.cli.common.values import parse_pairs, set_option
from keelrack.cli.history.time_machine import TimeMachine
from keelrack.events.errors import BadInput
from keelrack.events.schema import SettingsChange, limits
from keelrack.replay.journal.rebuild import Until, parse_until
from keelrack.replay.stories.story import Subject
from keelrack.replay.whatif.alteration import Change

_EXAMPLES = """\b
Examples:
  keelrack replay out.jsonl --until 2026-03-01T12:00:00Z   status at a time
  keelrack replay out.jsonl --since 100 --until 120        what changed
  keelrack replay out.jsonl --node r1-n03                  a node's story
  keelrack replay out.jsonl --job train --find no-spare    when it began
  keelrack replay out.jsonl --what-if --set spares=0       other settings
  keelrack replay out.jsonl --compare --since 100          today's policy
  keelrack replay out.jsonl --serve                        the dashboard
"""


def _point(_: click.Context, __: click.Parameter, text: str | None) -> Until | None:
    try:
        return None if text is None else parse_until(text)
    except BadInput as error:
        raise click.BadParameter(str(error)) from None


@passed_as("change")
@set_option
@click.option(
    "--quota", "quotas", metavar="TEAM=GPUS", multiple=True, help="A change: this quota, or 'none'."
)
@click.option(
    "--drop-fault",
    "drop_faults",
    metavar="NODE|RACK|SEQ",
    multiple=True,
    help="A change: no fault there, or at that record.",
)
@click.option(
    "--drop-job", "drop_jobs", metavar="JOB", multiple=True, help="A change: no job of this name or id."
)
@click.option(
    "--add-racks",
    type=click.IntRange(-limits.CLUSTER_RACKS, limits.CLUSTER_RACKS),
    metavar="N",
    help="A change: more racks, or fewer if negative.",
)
def _change_options(settings: SettingsChange | None, quotas: tuple[str, ...], **others: Any) -> Change | None:
    """None if no change is asked for. Adding no racks is a change, so that a script can count up from 0."""
    given = {name: value for name, value in others.items() if value not in (None, ())}
    if settings is None and not quotas and not given:
        return None
    return Change(settings=settings or SettingsChange(), quotas=_quotas(quotas), **given)


@click.command(epilog=_EXAMPLES)
@click.argument("file", type=click.Path(allow_dash=True))
@click.option("--until", metavar="SEQ_OR_TIME", callback=_point, help="Stop after this record or time (UTC).")
@click.option(
    "--since",
    metavar="SEQ_OR_TIME",
    callback=_point,
    help="Start at this record or time. By itself, show what changed from there on.",
)
@click.option("--verify", is_flag=True, help="Run the policy again, and name the first record that differs.")
@click.option("--job", metavar="JOB", help="Tell the story of a job.")
@click.option("--node", metavar="NODE", help="Tell the story of a node.")
@click.option("--rack", metavar="RACK", help="Tell the story of a rack.")
@click.option("--log", is_flag=True, help="Tell every record.")
@click.option("--explain", metavar="JOB", help="Say why a job waited, or was moved or stopped.")
@click.option(
    "--find",
    metavar="CONDITION",
    multiple=True,
    help="Find the first record at which this holds, such as no-spare or 'down>=3'. May be repeated.",
)
@click.option("--what-if", is_flag=True, help="Run the past again, with any changes, and compare figures.")
@click.option("--compare", is_flag=True, help="Run the past again, with any changes, and compare commands.")
@_change_options
@click.option("--transcript", is_flag=True, help="Cut the last command down to a test of the policy.")
@click.option(
    "--journal",
    "out",
    type=click.Path(allow_dash=True),
    help="Write the records, or a what-if's, as a journal.",
)
@click.option("--redact", is_flag=True, help="Write them without commands, environments and metadata.")
@click.option("--serve", is_flag=True, help="Serve the dashboard on 127.0.0.1.")
@click.option("--port", type=click.IntRange(0, 65535), help="For --serve. Default: any free port.")
@click.option(
    "--all", "everything", is_flag=True, help="Cut nothing: list every job and change, however many."
)
@json_option
def replay(
    file: str,
    *,
    until: Until | None,
    since: Until | None,
    verify: bool,
    job: str | None,
    node: str | None,
    rack: str | None,
    log: bool,
    explain: str | None,
    find: tuple[str, ...],
    what_if: bool,
    compare: bool,
    change: Change | None,
    transcript: bool,
    out: str | None,
    redact: bool,
    serve: bool,
    port: int | None,
    everything: bool,
    as_json: bool,
) -> None:
    """Rebuild, verify or look into a journal, with no server.

    FILE is a journal file, an event file (which is decided first) or a directory of archived segments.
    It may be gzipped, and - is standard input. With no option, print the status at its end.
    """
    named: dict[Any, str | None] = {"job": job, "node": node, "rack": rack}
    subjects = [Subject(kind, name) for kind, name in named.items() if name is not None]
    machine = TimeMachine(file, since, until, subjects[0] if subjects else None, everything)
    what_if |= change is not None and not compare
    if redact or out is not None:
        out = out or "-"
    change, writing = change or Change(), "--redact" if redact else "--journal"
    questions: list[tuple[object, str, Callable[[], None]]] = [
        (verify, "--verify", machine.verify),
        (log, "--log", machine.story),
        (explain is not None, "--explain", partial(machine.explain, explain or "")),
        (find, "--find", partial(machine.find, find)),
        (what_if, "--what-if", partial(machine.what_if, change, out, redact)),
        (compare, "--compare", partial(machine.compare, change, job)),
        (transcript, "--transcript", partial(machine.transcript, job)),
        (out and not what_if, writing, partial(machine.write, out or "-", redact)),
        (serve, "--serve", partial(machine.serve, port or 0)),
    ]
    asked = [(name, answer) for given, name, answer in questions if given]
    # By itself a job, node or rack asks for its story. With these it says whom the question is about.
    about = bool(serve or find or ((compare or transcript) and job is not None))
    asked += [(f"--{each.kind}", machine.story) for each in subjects[about:]]
    if len(asked) > 1:
        raise click.UsageError(f"{asked[0][0]} and {asked[1][0]} are separate questions; ask one at a time")
    task, answer = asked[0] if asked else (None, partial(machine.changes, since) if since else machine.status)
    if since and task in ("--verify", "--explain"):
        raise click.UsageError(f"{task} goes through the file from its start; it takes --until, not --since")
    if port is not None and not serve:
        raise click.UsageError("--port is for --serve")
    if out not in (None, "-") and os.path.realpath(str(out)) == os.path.realpath(file):
        raise click.UsageError(f"--journal would overwrite {file}, which is being read; choose another name")
    answer()


def _quotas(pairs: tuple[str, ...]) -> dict[str, int | None]:
    quotas: dict[str, int | None] = {}
    for team, text in parse_pairs(pairs, "--quota").items():
        if not re.fullmatch(r"[0-9]{1,9}|none", gpus := text.strip().lower()):
            raise BadInput(f"the quota of {team!r} is a whole number of GPUs or 'none', not {text!r}")
        quotas[team] = None if gpus == "none" else int(gpus)
    return quotas
