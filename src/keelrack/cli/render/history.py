"""Stories, findings, comparisons, changes and verifications as text."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import TypeVar

import click
from msgspec.structs import astuple
from rich.console import Console

from keelrack.cli.common.output import print_columns, printable, say
from keelrack.events.codec import encode
from keelrack.events.schema import Decision
from keelrack.events.schema.reports import JobStatus, NodeStatus, TeamStatus
from keelrack.events.words import count, listing, node_list
from keelrack.replay.journal.verify import Verification
from keelrack.replay.stories.changes import Changed, Changes, RackFacts
from keelrack.replay.stories.conditions import Finding
from keelrack.replay.stories.story import StoryEntry, Subject
from keelrack.replay.whatif.comparison import Comparison, WordedCommand

_MOST_ROWS = 40
_MOST_JOBS_COMPARED = 10
_MOST_COMMANDS = 4
_LONGEST_JSON = 2_000

T = TypeVar("T")


def print_entry(entry: StoryEntry) -> None:
    """Through click, since a story may run to many thousands of lines and rich takes its time over each."""
    stamp = f"{entry.time[:19]}{'Z' if entry.time.endswith('Z') else entry.time[-6:]} {entry.seq:>7} "
    mark = click.style("!", fg="red", bold=True) if entry.incident else " "
    lines = [f"{click.style(stamp, dim=True)}{mark} {printable(entry.text)}"]
    lines += [f"{' ' * len(stamp)}  -> {printable(line.text)}" for line in entry.decisions]
    click.echo("\n".join(lines))


def print_finding(console: Console, found: Finding | None, conditions: str, subject: Subject | None) -> None:
    asked = f"{conditions} {f'of {subject.kind} {subject.name}' if subject else 'of the cluster'}"
    if found is None:
        say(console, f"At no record does {asked} hold.")
        return
    when = f"already holds at record {found.seq}, where the search starts" if found.already else ""
    say(console, f"{asked} {when or f'first holds at record {found.seq}'}.", "bold")
    if found.entry and not found.already:
        print_entry(found.entry)


def print_comparison(console: Console, result: Comparison, everything: bool) -> None:
    versions = listing([str(each) for each in result.recorded_policies]) or "unknown"
    change = f", with {', '.join(words)}" if (words := result.change.in_words()) else ""
    again = f"run again under version {result.policy}{change}"
    say(console, f"Recorded under policy version {versions}; {again}.")
    differences, jobs = result.differences, count(result.jobs, "job")
    if not differences:
        say(console, f"The commands are the same for {'all ' * (result.jobs > 1)}{jobs}.", "bold")
        return
    moved = sum(each.only_nodes for each in differences)
    only = f", for {moved:,} of them only in the choice of nodes" if moved else ""
    say(console, f"The commands differ for {len(differences):,} of {jobs}{only}.", "bold")
    shown = differences if everything else differences[:_MOST_JOBS_COMPARED]
    for each in shown:
        say(console)
        say(console, f"Job {each.job}", "bold")
        _print_commands("recorded", each.recorded, None if everything else _MOST_COMMANDS)
        _print_commands("today", each.today, None if everything else _MOST_COMMANDS)
    if left := len(differences) - len(shown):
        say(console)
        say(console, f"and {count(left, 'more job')}; --all lists them, and --job picks one", "dim")


def _print_commands(side: str, commands: Sequence[WordedCommand], most: int | None) -> None:
    lines = [f"{each.time[:19]}Z  {printable(each.text)}" for each in commands[:most]]
    if most and len(commands) > most:
        lines.append(f"and {len(commands) - most:,} more")
    for label, line in zip_longest([side], lines or ["no further command"], fillvalue=""):
        click.echo(f"  {label:<8}  {line}")


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.items()) or "none"


def print_verification(console: Console, result: Verification) -> None:
    if difference := result.difference:
        say(console, f"Record {difference.seq} differs ({difference.where}, {difference.time}).", "bold red")
        say(console, f"  event     {_json(difference.event)}")
        _print_decisions(console, "recorded", difference.recorded, difference.replayed)
        _print_decisions(console, "replayed", difference.replayed, difference.recorded)
        say(console, f"{count(result.passed, 'record')} passed before it.")
    elif result.passed:
        passed = count(result.passed, "record")
        say(console, f"Verified {passed}: the policy decides each as recorded.", "bold")
    else:
        say(console, "No record could be checked.", "bold yellow")
    if result.skipped:
        others = ", ".join(map(str, result.other_policies))
        skipped = f"{count(result.skipped, 'record')} skipped"
        say(console, f"{skipped}: decided by policy version {others}; this is version {result.policy}.")


def _print_decisions(
    console: Console, side: str, ours: Sequence[Decision], theirs: Sequence[Decision]
) -> None:
    """From the first one that differs."""
    same = next(at for at, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b)
    for decision in ours[same : same + 3]:
        say(console, f"  {side}  {_json(decision)}")
    if len(ours) <= same:
        say(console, f"  {side}  nothing{' more' if same else ''}")


def _json(value: object) -> str:
    text = encode(value).decode()
    return text if len(text) <= _LONGEST_JSON else f"{text[:_LONGEST_JSON]}... (--json has all of it)"


def print_changes(console: Console, changes: Changes, everything: bool) -> None:
    start, end, most_rows = changes.start, changes.end, None if everything else _MOST_ROWS
    if start.seq == end.seq:
        say(console, f"Nothing changed: no record lies in that stretch. The last before it is {end.seq}.")
        return
    say(console, f"What records {start.seq + 1} to {end.seq} changed, up to {end.time}", "bold")
    say(console, f"Events: {tally(changes.events)}")
    say(console, f"Decisions: {tally(changes.decisions)}")
    tables = {
        "SETTING": [[each.name, _json(each.before), _json(each.after)] for each in changes.settings],
        "TOTAL": [
            [_total(each.name), f"{each.before or 0:,}", f"{each.after or 0:,}"] for each in changes.totals
        ],
        "RACK": _rows(changes.racks, _rack),
        "NODES": _node_rows(changes.nodes),
        "JOB": [[name, _job(old, new), _job(new, old)] for name, old, new in map(astuple, changes.jobs)],
        "TEAM": _rows(changes.teams, _team),
    }
    for title, rows in tables.items():
        if rows:
            say(console)
            print_columns(console, [title, "BEFORE", "AFTER"], rows[:most_rows])
        if most_rows and len(rows) > most_rows:
            say(console, f"and {len(rows) - most_rows:,} more; --all lists them", "dim")


def _rows(changes: Iterable[Changed[T]], words: Callable[[T], str]) -> list[list[str]]:
    return [
        [name, *(words(side) if side else "-" for side in sides)] for name, *sides in map(astuple, changes)
    ]


def _total(name: str) -> str:
    return name.replace("_", " ").replace("gpus", "GPUs")


def _rack(rack: RackFacts) -> str:
    parts = [f"{count(len(rack.nodes), 'node')} of {count(rack.gpus_per_node, 'GPU')}"]
    parts += [f"{label}={value}" for label, value in rack.labels.items()]
    return ", ".join(parts + ["cordoned"] * rack.cordoned)


def _node_rows(changes: Iterable[Changed[NodeStatus]]) -> list[list[str]]:
    """Nodes that changed alike share a row, and those that went down or came back go first."""
    groups = defaultdict(list)
    for name, before, after in _rows(changes, _node):
        if before != after:  # else it differs only in what these words leave out
            groups[before, after].append(name)
    order = sorted(groups, key=lambda pair: not any(side.startswith("down") for side in pair))
    return [[node_list(groups[pair]), *pair] for pair in order]


def _node(node: NodeStatus) -> str:
    faults = f" ({', '.join(node.faults)})" if node.faults else ""
    cordoned = ", cordoned" if node.cordoned and node.state != "cordoned" else ""
    return f"{node.state}{faults}{cordoned}{': ' if node.jobs else ''}{listing(node.jobs, 4)}"


def _job(job: JobStatus | None, other: JobStatus | None) -> str:
    """Its state, and whatever tells it from the other side."""
    if job is None:
        return "-"
    theirs = {node for part in other.slices for node in part.nodes} if other else set()
    ours = [node for part in job.slices for node in part.nodes]
    own = [node for node in ours if node not in theirs]
    text = f"ended: {job.outcome}" if job.state == "ended" else job.state
    if own:
        text += f"{' on' if own == ours else ', with'} {node_list(own)}"
    if other and other.priority != job.priority:
        text += f", priority {job.priority}"
    if other and other.generation != job.generation and other.slices == job.slices:
        text += f", command {job.generation}"
    return text


def _team(team: TeamStatus) -> str:
    given = ("quota", team.quota_gpus), ("cap", team.cap_gpus)
    limits = [f"{name} {gpus:,}" for name, gpus in given if gpus is not None]
    return ", ".join([f"{count(team.gpus_used, 'GPU')} in use", *limits])
