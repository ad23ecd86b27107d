"""A job as any trace tells of it, before it is fitted to a fleet."""

from typing import NamedTuple

from keelrack.replay.workloads.traces.table import Row


class Entry(NamedTuple):
    """`gpus` is the whole job's total, or None where only its `nodes` are known."""

    row: Row
    name: str
    submitted_ms: int
    run_ms: int
    gpus: int | None
    nodes: int = 1
    team: str | None = None
    priority: int = 0
    time_limit_s: int | None = None
    slice_size: int | None = None
    user: str | None = None
    start: str | None = None  # with its name and submission, this tells one of sacct's runs from another


def run_time_ms(row: Row, start: str, end: str) -> int | None:
    start_ms, end_ms = row.time_ms(start), row.time_ms(end)
    if start_ms is None or end_ms is None:
        return None
    if end_ms < start_ms:
        raise row.error(f"`{end}` is before `{start}`")
    return end_ms - start_ms
