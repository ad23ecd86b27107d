"""Reads the jobs in the output of Slurm's `sacct -P`."""

import re
from collections import Counter
from collections.abc import Iterator
from math import ceil

from keelrack.events.schema import JobSubmitted, limits
from keelrack.replay.workloads.scenario import Arrival, Work
from keelrack.replay.workloads.traces.sacct_rows import split_rows
from keelrack.replay.workloads.traces.table import Row, TextTable

COLUMNS = ("JobID", "JobIDRaw", "Submit", "Start", "End", "Elapsed", "ElapsedRaw", "AllocTRES", "NNodes")
EXPORT = (
    "sacct -a -X -D --array --noconvert -P "
    "-o JobID,User,Account,Priority,Submit,Start,End,Elapsed,Timelimit,AllocTRES"
)

_DURATION = re.compile(r"(?:(\d{1,9})-)?(?:(\d{1,9}):)?(\d{1,9}):(\d{1,9}(?:\.\d+)?)")
_COUNT = re.compile(r"(\d{1,9}(?:\.\d+(?=[KM])|\.00?)?)([KM]?)", re.IGNORECASE)
_UNITS = {"": 1, "K": 1024, "M": 1024**2}


def read_sacct(table: TextTable, remarks: Counter[str]) -> Iterator[tuple[Row, Arrival]]:
    """Each run of a requeued job, array task or part of a heterogeneous job counts as a job."""
    table.require(
        "sacct output",
        ("JobID", "JobIDRaw"),
        ("Submit",),
        ("End", "Elapsed", "ElapsedRaw"),
        ("Start", "Elapsed", "ElapsedRaw"),
        ("AllocTRES", "ReqTRES", "NNodes", "AllocNodes"),
        advice=f". Export with: {EXPORT}",
    )
    as_written = table.delimiter.startswith("|") and not table.quoted  # else a spreadsheet saved it
    for row in split_rows(table, remarks) if as_written else table.rows():
        name = row.text("JobID") or row.text("JobIDRaw") or ""
        if "." in name:
            remarks["job steps left out"] += 1
        elif (run_ms := _run_ms(row)) is None:
            remarks["jobs left out that never ran"] += 1
        elif (submitted_ms := row.time_ms("Submit")) is None:
            raise row.error("`Submit` is empty")
        elif (job := _job(row, name)).gpus == 0:
            remarks["jobs left out that use no GPU"] += 1
        else:
            remarks["jobs with 0 GPUs on record, run on whole nodes"] += job.gpus is None
            yield row, Arrival(submitted_ms, job, Work(run_ms))


def _job(row: Row, name: str) -> JobSubmitted:
    column = "AllocTRES" if row.text("AllocTRES") else "ReqTRES"
    resources = dict(part.partition("=")[::2] for part in (row.text(column) or "").lower().split(",") if part)
    if any(kind[:1].isdigit() for kind in resources):
        cell = row.cell(column)[:60]
        raise row.error(f"`{column}` holds a grouped number: {cell!r}; write it without grouping")
    # The untyped entry is the total; typed ones, such as gres/gpu:gb200, repeat it.
    typed = [amount for kind, amount in resources.items() if kind.startswith("gres/gpu:")]
    gpus = [resources["gres/gpu"]] if "gres/gpu" in resources else typed
    nodes = row.text("NNodes") or row.text("AllocNodes") or resources.get("node")
    if nodes is None and not resources:
        raise row.error("the job has neither `AllocTRES` nor `NNodes`")
    segment = row.text("SegmentSize")
    return JobSubmitted(
        job=name,
        gpus=sum(_count(row, column, each) for each in gpus) if resources else None,
        nodes=max(1, _count(row, "NNodes", nodes or "1")),
        team=row.text("Account") or "default",
        user=row.text("User"),
        priority=min(row.whole("Priority") or 0, limits.PRIORITY),
        time_limit_s=_time_limit_s(row),
        slice_size=_count(row, "SegmentSize", segment) or None if segment else None,
    )


def _run_ms(row: Row) -> int | None:
    """Elapsed time comes first: it leaves out suspensions, and no change of the clocks can bend it."""
    if row.table.has("Start") and row.text("Start") is None:
        return None
    if row.whole("ElapsedRaw") is not None:
        return row.count("ElapsedRaw") * 1000 or None
    if row.text("Elapsed"):
        return round(_seconds(row, "Elapsed") * 1000) or None
    return row.span_ms("Start", "End") or None


def _time_limit_s(row: Row) -> int | None:
    """Words such as UNLIMITED and Partition_Limit state no limit."""
    if (row.text("TimelimitRaw") or "x")[0].isdigit():
        return min((row.whole("TimelimitRaw") or 0) * 60, limits.SECONDS) or None
    if (row.text("Timelimit") or "x")[0].isdigit():
        return min(ceil(_seconds(row, "Timelimit")), limits.SECONDS) or None
    return None


def _seconds(row: Row, column: str) -> float:
    if (found := _DURATION.fullmatch(row.text(column) or "")) is None:
        raise row.error(f"`{column}` is not a duration such as 1-02:30:00: {row.text(column)!r}")
    days, hours, minutes, seconds = (float(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _count(row: Row, column: str, text: str) -> int:
    if (found := _COUNT.fullmatch(text.strip())) is None:
        raise row.error(f"`{column}` has {text[:60]!r} where a count should be, such as 1024 or 1K")
    return round(float(found[1]) * _UNITS[found[2].upper()])
