"""Jobs and nodes as tables, with a line for each."""

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.text import Text

from keelrack.cli.common.output import print_columns, say
from keelrack.events.schema.reports import (
    Closure,
    JobStatus,
    NodeStatus,
    RackStatus,
    Status,
)
from keelrack.events.words import duration, job_size, listing

Cells = Mapping[str, str | Text | int | None]  # by the titles of their columns


def print_table(
    console: Console, rows: Sequence[Cells], total: int = 0, optional: Sequence[str] = ()
) -> None:
    """None shows as a dash. An `optional` column that no row has anything to say in is left out."""
    if rows:
        titles = [
            each for each in rows[0] if each not in optional or any(row[each] is not None for row in rows)
        ]
        print_columns(console, titles, ([_cell(row[each]) for each in titles] for row in rows))
    if total > len(rows):
        say(console, f"and {total - len(rows):,} more; --all lists them", "dim")


def _cell(value: str | Text | int | None) -> str | Text:
    return "-" if value is None else str(value) if isinstance(value, int) else value


def elapsed(since_ms: int | None, until_ms: int | None) -> str | None:
    return None if since_ms is None or until_ms is None else duration((until_ms - since_ms) / 1000)


def print_jobs(console: Console, jobs: Sequence[JobStatus], now_ms: int) -> None:
    print_table(console, [job_cells(job, now_ms) for job in jobs], optional=["GROUP"])


def job_cells(job: JobStatus, now_ms: int) -> Cells:
    """ELAPSED is the time since a waiting job's submission, and the length of any other's last attempt."""
    start_ms = job.submitted_ms if job.state == "waiting" else job.placed_ms
    return {
        "ID": job.job_id or None,
        "JOB": job.job,
        "GROUP": job.group,
        "OWNER": job.user,
        "TEAM": job.team,
        "STATE": job.outcome or ("held" if job.held and job.state == "waiting" else job.state),
        "SIZE": job_size(job),
        "ELAPSED": elapsed(start_ms, job.ended_ms if job.state == "ended" else now_ms),
        "ATTEMPTS": job.attempts,
        "EXIT": job.exit_code,
        "REASON": "" if job.reason == job.outcome else job.reason,
    }


def state_word(state: str) -> str:
    """People read "reserved" for a node that is kept for a waiting job, as a "held" job is another thing."""
    return "reserved" if state == "held" else state


def print_nodes(console: Console, nodes: Iterable[tuple[RackStatus, NodeStatus]], status: Status) -> None:
    placed_ms = {job.job: job.placed_ms for job in status.jobs if job.placed_ms is not None}
    rows = []
    for rack, node in nodes:
        reason, since_ms = why_closed(node), node.since_ms
        if node.jobs and not reason:
            since_ms = min((placed_ms[job] for job in node.jobs if job in placed_ms), default=None)
        elif not (node.faults or node.cordoned or node.quarantined or node.cordon_reason):
            since_ms = None  # the books do not say when a node became idle, or its rack was closed
        since, gpus = elapsed(since_ms, status.time_ms) or "-", f"{node.gpus_used}/{rack.gpus_per_node}"
        state = state_word(node.state)
        rows.append([node.node, rack.rack, state, since, gpus, listing(node.jobs, 4) or "-", reason])
    print_columns(console, ("NODE", "RACK", "STATE", "FOR", "GPUS", "JOBS", "REASON"), rows)


def why_closed(node: NodeStatus) -> str:
    return "; ".join(map(_reason, node.closures))


def _reason(closure: Closure) -> str:
    """The column STATE says already that a node is down."""
    said = closure.condition == "down" and closure.reason
    return said or ": ".join(filter(None, (closure.condition, closure.reason)))
