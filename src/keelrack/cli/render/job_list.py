"""Jobs as a table, one line each."""

from collections.abc import Sequence

from rich.console import Console

from keelrack.cli.render.terminal import print_columns
from keelrack.events.schema.reports import JobStatus
from keelrack.events.words import duration, job_size

_HEADER = ("ID", "JOB", "OWNER", "TEAM", "STATE", "SIZE", "ELAPSED", "ATTEMPTS", "EXIT", "REASON")


def print_jobs(console: Console, jobs: Sequence[JobStatus], now_ms: int) -> None:
    header, rows = list(_HEADER), [_row(job, now_ms) for job in jobs]
    if any(job.group for job in jobs):
        header.insert(2, "GROUP")
        for row, job in zip(rows, jobs, strict=True):
            row.insert(2, job.group or "-")
    print_columns(console, header, rows)


def _row(job: JobStatus, now_ms: int) -> list[str]:
    return [
        str(job.job_id or "-"),
        job.job,
        job.user or "-",
        job.team,
        job.outcome or ("held" if job.held and job.state == "waiting" else job.state),
        job_size(job),
        _elapsed(job, now_ms),
        str(job.attempts),
        "-" if job.exit_code is None else str(job.exit_code),
        "" if job.reason == job.outcome else job.reason,
    ]


def _elapsed(job: JobStatus, now_ms: int) -> str:
    """For a waiting job the time since its submission, and for any other the length of its last attempt."""
    start_ms = job.submitted_ms if job.state == "waiting" else job.placed_ms
    end_ms = job.ended_ms if job.state == "ended" else now_ms
    return "-" if start_ms is None or end_ms is None else duration((end_ms - start_ms) / 1000)
