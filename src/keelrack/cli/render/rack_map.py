"""The cluster as rows of characters: a rack a row, a node a character. Colour only repeats what they say."""

from collections import defaultdict
from itertools import groupby
from textwrap import shorten

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from keelrack.cli.common.output import print_columns, printable, say
from keelrack.events.schema.reports import NodeStatus, RackStatus, Status
from keelrack.events.words import node_list

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWYZ"  # no X, which marks a node that is down
_JOB_COLOURS = ("cyan", "green", "magenta", "blue", "bright_cyan", "bright_green", "bright_magenta")
_MARKS = {
    "busy": ("#", "cyan"),
    "shared": (":", "cyan"),
    "lent": ("~", "cyan"),
    "free": (".", "dim"),
    "spare": ("+", "yellow"),
    "held": ("=", "yellow"),
    "cordoned": ("-", "bright_yellow"),
    "quarantined": ("?", "red"),
    "down": ("X", "bold red"),
}
_MEANINGS = {"busy": "another job", "shared": "small jobs", "lent": "lent spare", "held": "reserved"}
_ONE_COLUMN_RACKS = 32
_MOST_PROBLEMS = 12
_LONGEST_REASON = 80


def job_letters(status: Status) -> dict[str, str]:
    """The largest placed jobs get a letter each, in the order in which they were submitted."""
    whole = [job for job in status.jobs if job.slices and job.gpus is None]
    largest = sorted(whole, key=lambda job: -job.nodes)[: len(_LETTERS)]
    largest.sort(key=lambda job: (job.submitted_ms, job.job))
    return {job.job: letter for job, letter in zip(largest, _LETTERS, strict=False)}


def letter_mark(letter: str) -> Text:
    return Text(letter, _JOB_COLOURS[_LETTERS.index(letter) % len(_JOB_COLOURS)])


def print_rack_map(console: Console, status: Status) -> None:
    """The map, and a key to the characters that it uses."""
    letters = job_letters(status)
    small = {job.job for job in status.jobs if job.gpus is not None}
    used: dict[str, str] = {}
    rows: list[list[str | Text]] = []
    for rack in status.racks:
        marks = [_mark(node, letters, small) for node in rack.nodes]
        used.update((character, meaning) for character, _, meaning in marks)
        runs = [(mark[0] * len(list(run)), mark[1]) for mark, run in groupby(marks)]
        rows.append([rack.rack, Text.assemble(*runs), str(sum(node.state == "free" for node in rack.nodes))])
    header = ["RACK", "NODES", "FREE"]
    across = 1 if len(rows) <= _ONE_COLUMN_RACKS else _racks_across(console, status.racks)
    height = -(-len(rows) // across)
    rows += [["", "", ""]] * (height * across - len(rows))
    print_columns(
        console, header * across, ([cell for row in rows[at::height] for cell in row] for at in range(height))
    )
    order = sorted(used, key=lambda character: (not character.isalpha() or character == "X", character))
    say(console, "   ".join(f"{character} {used[character]}" for character in order), "dim")


def print_problems(console: Console, status: Status) -> None:
    """Name the nodes that are out of service, grouped by cause."""
    nodes = defaultdict(list)
    for rack in status.racks:
        for node in rack.nodes:
            if node.faults:
                nodes[f"Down ({', '.join(node.faults)})"].append(node.node)
            if node.quarantined:
                nodes["Quarantined"].append(node.node)
            if node.cordoned and not rack.cordoned:
                nodes[_with_reason("Cordoned", node.cordon_reason)].append(node.node)
        if rack.cordoned:
            nodes[_with_reason("Cordoned racks", rack.cordon_reason)].append(rack.rack)
    for cause in sorted(nodes)[:_MOST_PROBLEMS]:
        say(console, f"{cause}: {node_list(nodes[cause])}")
    if len(nodes) > _MOST_PROBLEMS:
        say(console, f"and {len(nodes) - _MOST_PROBLEMS:,} more causes; --json has them all", "dim")


def _with_reason(cause: str, reason: str) -> str:
    return f"{cause} ({shorten(reason, _LONGEST_REASON, placeholder='...')})" if reason else cause


def _mark(node: NodeStatus, letters: dict[str, str], small: set[str]) -> tuple[str, str, str]:
    """The node's character, its colour and its meaning."""
    job = next((job for job in node.jobs if job in letters), None)
    if job is not None and node.state in ("busy", "lent"):
        colour = str(letter_mark(letters[job]).style)
        if node.state == "lent":
            return letters[job].lower(), colour, f"{job} on a spare"
        return letters[job], colour, job
    kind = "shared" if node.state == "busy" and small.intersection(node.jobs) else node.state
    return *_MARKS[kind], _MEANINGS.get(kind, kind)


def _racks_across(console: Console, racks: tuple[RackStatus, ...]) -> int:
    name = max(cell_len(printable(rack.rack)) for rack in racks)
    nodes = max(len(rack.nodes) for rack in racks)
    return max(1, console.width // (max(name, len("RACK")) + max(nodes, len("NODES")) + len("  FREE    ")))
