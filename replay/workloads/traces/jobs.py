"""Reads a job trace, told apart by its header: ITP, Acme or Helios, Slurm's sacct, or a plain log.

Each format's reader yields a job as its row tells of it: `gpus` is the whole job's total, or None where only
its `nodes` are known. `_fitted` then makes that a submission for the simulated fleet.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from keelrack.events.codec import decode_event, encode
from keelrack.events.errors import BadInput, InvalidEvent
from keelrack.events.schema import JobSubmitted, limits
from keelrack.events.textfile import FilePath
from keelrack.replay.workloads.scenario import SECOND_MS, START_MS, Arrival, Costs, Work
from keelrack.replay.workloads.traces import sacct
from keelrack.replay.workloads.traces.table import Row, TextTable, read_table

_ITP = ("job_id", "submission_time", "duration", "num_gpu")
_ACME = ("job_id", "gpu_num", "submit_time", "start_time", "end_time")
_PLAIN = ("submit_s", "run_s")
_EXPECTED = (
    f"the columns {','.join(_ITP)}, or submit_s,run_s,gpus, or Acme's {','.join(_ACME)}, "
    "or the output of `sacct -P`"
)

_Logged = tuple[Row, Arrival]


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
    jobs: dict[object, _Logged] = {}
    for path in paths:
        table = read_table(path, (*_ITP, *_ACME, *_PLAIN, *sacct.COLUMNS, "State"), _EXPECTED)
        remarks: Counter[str] = Counter()
        kind, read = _format(table)
        logged = list(read(table, remarks))
        for row, arrival in logged:
            # sacct lists a job in each period in which it ran, and only the last may know how long that was.
            key = (arrival.job.job, arrival.at_ms, row.time_ms("Start")) if kind == "sacct" else len(jobs)
            remarks["jobs that were listed before, counted once"] += key in jobs
            jobs[key] = max(jobs.get(key, (row, arrival)), (row, arrival), key=_run_ms)
        remarks["rows of totals left out"] = table.totals
        said = "".join(f"; {count:,} {what}" for what, count in remarks.items() if count)
        if not logged:
            raise BadInput(f"{table.name}: no job to simulate{said}")
        notes.append(f"{table.name}: {len(logged):,} jobs ({kind}){said}")
        first_ms = min(arrival.at_ms for _, arrival in logged)
        starts.append(min(START_MS, first_ms) if kind in ("ITP", "plain") else first_ms)
    names: set[str] = set()
    arrivals = [_fitted(each, names, gpus_per_node, node_gpus) for each in jobs.values()]
    return JobTrace(sorted(arrivals, key=lambda each: each.at_ms), min(starts), notes)


def _read_plain(table: TextTable, remarks: Counter[str]) -> Iterator[_Logged]:
    table.require("a plain log", ("submit_s",), ("run_s",), ("gpus", "nodes"))
    for number, row in enumerate(table.rows(), 1):
        gpus = row.count("gpus") if row.text("gpus") or not table.has("nodes") else None
        nodes = row.count("nodes") if gpus is None else 1
        if gpus == 0 or nodes == 0:
            remarks["jobs left out that use no GPU"] += 1
        else:
            job = JobSubmitted(job=row.text("job_id") or str(number), gpus=gpus, nodes=nodes)
            yield _logged(row, job, _time_ms(row, "submit_s"), round(row.amount("run_s") * SECOND_MS))


def _read_itp(table: TextTable, remarks: Counter[str]) -> Iterator[_Logged]:
    table.require("an ITP trace", *((column,) for column in _ITP))
    for row in table.rows():
        at_ms, run_s = _time_ms(row, "submission_time"), row.amount("duration")
        if gpus := row.count("num_gpu"):
            job = JobSubmitted(job=row.cell("job_id"), gpus=gpus)
            yield _logged(row, job, at_ms, round(run_s * SECOND_MS))
        else:
            remarks["jobs left out that use no GPU"] += 1


def _read_acme(table: TextTable, remarks: Counter[str]) -> Iterator[_Logged]:
    table.require("an Acme trace", *((column,) for column in _ACME))
    for row in table.rows():
        if not (gpus := row.count("gpu_num")):
            remarks["jobs left out that use no GPU"] += 1
        elif (run_ms := row.span_ms("start_time", "end_time")) is None:
            remarks["jobs left out that have no start or no end"] += 1
        elif (at_ms := row.time_ms("submit_time")) is None:
            raise row.error("`submit_time` is empty")
        else:
            job = JobSubmitted(job=row.cell("job_id"), gpus=gpus, team=row.text("user") or "default")
            yield _logged(row, job, at_ms, run_ms)


def _format(table: TextTable) -> tuple[str, Callable[[TextTable, Counter[str]], Iterator[_Logged]]]:
    if any(map(table.has, _PLAIN)):
        return "plain", _read_plain
    if table.has("submission_time") or table.has("num_gpu"):
        return "ITP", _read_itp
    if any(map(table.has, _ACME[1:])):  # which has a `duration` too
        return "Acme", _read_acme
    return ("ITP", _read_itp) if table.has("duration") else ("sacct", sacct.read_sacct)


def _logged(row: Row, job: JobSubmitted, at_ms: int, run_ms: int) -> _Logged:
    """With the owner and the time limit, from the columns that any log may have."""
    limit_s = min(ceil(row.amount("limit_s")), limits.SECONDS) if row.text("limit_s") else 0
    team = next(filter(None, map(row.text, ("team", "project", "vc"))), job.team)
    job = replace(job, user=row.text("user"), team=team, time_limit_s=limit_s or None)
    return row, Arrival(at_ms, job, Work(run_ms))


def _run_ms(logged: _Logged) -> int:
    return logged[1].work.run_ms or 0


def _time_ms(row: Row, column: str) -> int:
    """Seconds from the trace's start. More of them than any trace lasts are a date."""
    at_s = row.amount(column)
    return (row.time_ms(column) if at_s > limits.SECONDS else None) or START_MS + round(at_s * SECOND_MS)


def _fitted(logged: _Logged, names: set[str], gpus_per_node: int, node_gpus: float | None) -> Arrival:
    """The job gets a name that is not among `names`, and adds it to them."""
    row, arrival = logged
    if _run_ms(logged) > limits.SECONDS * SECOND_MS:
        raise row.error("the job runs for over ten years; durations are in seconds")
    job, gpus, nodes = arrival.job, arrival.job.gpus, arrival.job.nodes
    if node_gpus and not gpus:
        gpus, nodes = ceil(nodes * node_gpus), 1
    nodes = max(nodes, -(-(gpus or 0) // gpus_per_node))
    job = replace(
        job,
        job=f"{job.job}#{len(names) + 1}" if job.job in names else job.job,
        nodes=nodes,
        gpus=gpus if nodes == 1 and gpus != gpus_per_node else None,
        slice_size=job.slice_size if job.slice_size and nodes % job.slice_size == 0 else None,
        checkpoint_interval_s=Costs().checkpoint_ms // SECOND_MS,
    )
    names.add(job.job)
    try:
        decode_event(encode(job))
    except (InvalidEvent, OverflowError) as error:
        raise row.error(f"not a job that can be submitted: {error}") from None
    return replace(arrival, job=job)
