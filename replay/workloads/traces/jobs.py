"""Reads a job trace, told apart by its header: ITP, Acme or Helios, Slurm's sacct, or a plain log."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

from keelrack.events.codec import decode_event, encode
from keelrack.events.errors import BadInput, InvalidEvent
from keelrack.events.schema import JobSubmitted, limits
from keelrack.events.textfile import FilePath
from keelrack.replay.workloads.scenario import SECOND_MS, START_MS, Arrival, Costs, Work
from keelrack.replay.workloads.traces import sacct
from keelrack.replay.workloads.traces.entry import Entry, run_time_ms
from keelrack.replay.workloads.traces.table import Row, Table, read_table

_ITP = ("job_id", "submission_time", "duration", "num_gpu")
_ACME = ("job_id", "gpu_num", "submit_time", "start_time", "end_time")
_PLAIN = ("submit_s", "run_s")
_EXPECTED = (
    f"the columns {','.join(_ITP)}, or submit_s,run_s,gpus, or Acme's {','.join(_ACME)}, "
    "or the output of `sacct -P`"
)


class JobTrace(NamedTuple):
    """`start_ms` is when the trace's clock starts. `notes` tell what was read and what was left out."""

    arrivals: list[Arrival]
    start_ms: int
    notes: list[str]


def read_jobs(paths: Sequence[FilePath], gpus_per_node: int, node_gpus: float | None = None) -> JobTrace:
    """Jobs keep their number of GPUs, whatever the nodes were like where the trace was taken.

    Where only a job's nodes are known, each has `node_gpus`, or else is one of ours.
    """
    starts, notes = [], []
    jobs: dict[object, Entry] = {}
    for path in paths:
        table = read_table(path, (*_ITP, *_ACME, *_PLAIN, *sacct.COLUMNS, "State"), _EXPECTED)
        remarks: Counter[str] = Counter()
        kind, entries = _read(table, remarks)
        if node_gpus:
            entries = [
                each if each.gpus else each._replace(gpus=ceil(each.nodes * node_gpus), nodes=1)
                for each in entries
            ]
        _add(jobs, entries, remarks)
        remarks["rows of totals left out"] = table.totals
        said = "".join(f"; {count:,} {what}" for what, count in remarks.items() if count)
        if not entries:
            raise BadInput(f"{table.name}: no job to simulate{said}")
        notes.append(f"{table.name}: {len(entries):,} jobs ({kind}){said}")
        first_ms = min(entry.submitted_ms for entry in entries)
        starts.append(min(START_MS, first_ms) if kind in ("ITP", "plain") else first_ms)
    names: set[str] = set()
    arrivals = [_arrival(entry, _unique(entry.name, names), gpus_per_node) for entry in jobs.values()]
    return JobTrace(sorted(arrivals, key=lambda each: each.at_ms), min(starts), notes)


def _add(jobs: dict[object, Entry], entries: list[Entry], remarks: Counter[str]) -> None:
    """sacct lists a job in each period in which it ran, and only the last may know how long that was."""
    for entry in entries:
        key = (entry.name, entry.submitted_ms, entry.start) if entry.start is not None else len(jobs)
        if known := jobs.get(key):
            remarks["jobs that were listed before, counted once"] += 1
        jobs[key] = known if known and known.run_ms >= entry.run_ms else entry


def _read(table: Table, remarks: Counter[str]) -> tuple[str, list[Entry]]:
    if any(map(table.has, _PLAIN)):
        return "plain", list(_read_plain(table, remarks))
    if table.has("submission_time") or table.has("num_gpu"):
        return "ITP", list(_read_itp(table, remarks))
    if any(map(table.has, _ACME[1:])):
        return "Acme", list(_read_acme(table, remarks))
    if table.has("duration"):
        return "ITP", list(_read_itp(table, remarks))
    return "sacct", list(sacct.read_sacct(table, remarks))


def _read_plain(table: Table, remarks: Counter[str]) -> Iterator[Entry]:
    table.require("a plain log", ("submit_s",), ("run_s",), ("gpus", "nodes"))
    for number, row in enumerate(table.rows(), 1):
        gpus = row.count("gpus") if row.text("gpus") or not table.has("nodes") else None
        nodes = row.count("nodes") if gpus is None else 1
        if gpus == 0 or nodes == 0:
            remarks["jobs left out that use no GPU"] += 1
        else:
            name, run_ms = row.text("job_id") or str(number), round(row.amount("run_s") * SECOND_MS)
            yield _with_owner_and_limit(Entry(row, name, _time_ms(row, "submit_s"), run_ms, gpus, nodes))


def _with_owner_and_limit(entry: Entry) -> Entry:
    """From the columns that any log may have."""
    row = entry.row
    limit_s = ceil(row.amount("limit_s")) if row.text("limit_s") else 0
    team = next(filter(None, map(row.text, ("team", "project", "vc"))), entry.team)
    return entry._replace(user=row.text("user"), team=team, time_limit_s=min(limit_s, limits.SECONDS) or None)


def _read_itp(table: Table, remarks: Counter[str]) -> Iterator[Entry]:
    table.require("an ITP trace", *((column,) for column in _ITP))
    for row in table.rows():
        at_ms, run_s, gpus = _time_ms(row, "submission_time"), row.amount("duration"), row.count("num_gpu")
        if not gpus:
            remarks["jobs left out that use no GPU"] += 1
            continue
        yield _with_owner_and_limit(Entry(row, row.cell("job_id"), at_ms, round(run_s * SECOND_MS), gpus))


def _read_acme(table: Table, remarks: Counter[str]) -> Iterator[Entry]:
    table.require("an Acme trace", *((column,) for column in _ACME))
    for row in table.rows():
        if not (gpus := row.count("gpu_num")):
            remarks["jobs left out that use no GPU"] += 1
        elif (run_ms := run_time_ms(row, "start_time", "end_time")) is None:
            remarks["jobs left out that have no start or no end"] += 1
        elif (at_ms := row.time_ms("submit_time")) is None:
            raise row.error("`submit_time` is empty")
        else:
            yield _with_owner_and_limit(
                Entry(row, row.cell("job_id"), at_ms, run_ms, gpus, team=row.text("user"))
            )


def _time_ms(row: Row, column: str) -> int:
    """Seconds from the trace's start. More of them than any trace lasts are a date."""
    at_s = row.amount(column)
    return (row.time_ms(column) if at_s > limits.SECONDS else None) or START_MS + round(at_s * SECOND_MS)


def _unique(name: str, taken: set[str]) -> str:
    unique = f"{name}#{len(taken) + 1}" if name in taken else name
    taken.add(unique)
    return unique


def _arrival(entry: Entry, name: str, gpus_per_node: int) -> Arrival:
    if entry.run_ms > limits.SECONDS * SECOND_MS:
        raise entry.row.error("the job runs for over ten years; durations are in seconds")
    nodes = max(entry.nodes, -(-(entry.gpus or 0) // gpus_per_node))
    job = JobSubmitted(
        job=name,
        nodes=nodes,
        gpus=entry.gpus if nodes == 1 and entry.gpus != gpus_per_node else None,
        slice_size=entry.slice_size if entry.slice_size and nodes % entry.slice_size == 0 else None,
        team=entry.team or "default",
        user=entry.user,
        priority=entry.priority,
        time_limit_s=entry.time_limit_s,
        checkpoint_interval_s=Costs().checkpoint_ms // SECOND_MS,
    )
    try:
        decode_event(encode(job))
    except (InvalidEvent, OverflowError) as error:
        raise entry.row.error(f"not a job that can be submitted: {error}") from None
    return Arrival(entry.submitted_ms, job, Work(entry.run_ms))
