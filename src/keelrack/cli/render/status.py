"""A Status as text: totals, the rack map, the jobs and the teams."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from keelrack.cli.render.rack_map import job_letters, letter_mark, print_problems, print_rack_map
from keelrack.cli.render.terminal import print_columns, say
from keelrack.events.hostlist import compress, natural_order
from keelrack.events.schema.reports import JobStatus, MaintenanceStatus, Status, TeamStatus, Totals
from keelrack.events.words import count, duration, instant, job_size, listing

MOST_JOBS = 50


def print_status(console: Console, status: Status, most_jobs: int | None = MOST_JOBS) -> None:
    """`most_jobs` bounds the placed and the waiting jobs that are listed; None lists all."""
    _print_totals(console, status.totals, status.time_ms)
    if status.settings.paused:
        say(console, "PAUSED: no command is issued until `keelrack resume`.", "bold yellow")
    say(console)
    if status.racks:
        print_rack_map(console, status)
        print_problems(console, status)
    else:
        say(console, "No racks yet. Register some with `keelrack inventory FILE --publish`.")
    if status.maintenance:
        say(console)
        print_maintenance(console, status.maintenance, status.time_ms, most_jobs)
    _print_placed(console, status, most_jobs)
    _print_waiting(console, status, most_jobs)
    if limited := [team for team in status.teams if (team.quota_gpus, team.cap_gpus) != (None, None)]:
        say(console)
        print_teams(console, limited)


def _print_totals(console: Console, totals: Totals, time_ms: int) -> None:
    share = f" ({totals.gpus_used / totals.gpus:.0%})" if totals.gpus else ""
    states = ", ".join(f"{number:,} {state}" for state, number in totals.nodes.items() if number)
    say(console, f"As of {instant(time_ms)}", "dim")
    say(console, f"{count(totals.racks, 'rack')}, {totals.free_racks:,} empty", "bold")
    say(console, f"{count(sum(totals.nodes.values()), 'node')}{': ' if states else ''}{states}")
    say(console, f"{count(totals.gpus, 'GPU')}, {totals.gpus_used:,} in use{share}")
    say(console, f"{count(totals.placed_jobs, 'job')} placed, {totals.waiting_jobs:,} waiting")


def _print_placed(console: Console, status: Status, most: int | None) -> None:
    letters = job_letters(status)
    placed = [job for job in status.jobs if job.state != "waiting"]
    placed.sort(
        key=lambda job: (job.state == "running" and job.job not in letters, letters.get(job.job, "~"))
    )
    shown = placed[:most]
    extras: dict[str, list[str]] = {
        "RECOVERY": ["" if job.recovery in (None, "restart") else str(job.recovery) for job in shown],
        "ATTEMPT": [str(job.attempts) if job.attempts > 1 else "" for job in shown],
        "RESTARTS": [str(job.restarts or "") for job in shown],
        "PROGRESS": [
            "" if job.progress_ms is None else f"{duration((status.time_ms - job.progress_ms) / 1000)} ago"
            for job in shown
        ],
    }
    # A column that no job has anything to say in would only widen the table.
    extras = {title: cells for title, cells in extras.items() if any(cells)}
    rows: list[list[str | Text]] = [
        [
            letter_mark(letters[job.job]) if job.job in letters else "",
            job.job,
            job.state,
            *_request(job),
            duration((status.time_ms - job.placed_ms) / 1000) if job.placed_ms is not None else "",
            listing(compress(sorted({part.rack for part in job.slices}, key=natural_order)), 4),
            *(cells[at] or "-" for cells in extras.values()),
        ]
        for at, job in enumerate(shown)
    ]
    header = ["", "JOB", "STATE", "SIZE", "TEAM", "PRIORITY", "FOR", "RACKS", *extras]
    _print_jobs(console, header, rows, len(placed))


def _print_waiting(console: Console, status: Status, most: int | None) -> None:
    waiting = [job for job in status.jobs if job.state == "waiting"]
    rows = [
        [job.job, *_request(job), duration((status.time_ms - job.submitted_ms) / 1000), job.reason]
        for job in waiting[:most]
    ]
    _print_jobs(
        console, ["WAITING", "SIZE", "TEAM", "PRIORITY", "AGE", "WHY"], rows, status.totals.waiting_jobs
    )


def _request(job: JobStatus) -> list[str]:
    return [job_size(job), job.team, f"{job.priority}{' preemptible' if job.preemptible else ''}"]


def _print_jobs(
    console: Console, header: list[str], rows: Sequence[Sequence[str | Text]], total: int
) -> None:
    if rows:
        say(console)
        print_columns(console, header, rows)
    if total > len(rows):
        say(console, f"and {total - len(rows):,} more; --all lists them", "dim")


def print_teams(console: Console, teams: Sequence[TeamStatus]) -> None:
    rows = [
        [
            team.team,
            *("-" if n is None else f"{n:,}" for n in (team.gpus_used, team.quota_gpus, team.cap_gpus)),
            f"{team.recent_use:.1%}",
            f"{team.share:.1%}",
        ]
        for team in teams
    ]
    header = ["TEAM", "GPUS USED", "QUOTA", "CAP", "RECENT USE", "SHARE"]
    if any((team.max_priority, team.members) != (None, None) for team in teams):
        header += ["MAX PRIORITY", "MEMBERS"]
        for row, team in zip(rows, teams, strict=True):
            row.append("-" if team.max_priority is None else str(team.max_priority))
            row.append("anyone" if team.members is None else listing(team.members) or "nobody")
    if any(team.max_time_limit_s for team in teams):
        header.append("MAX TIME")
        for row, team in zip(rows, teams, strict=True):
            row.append(duration(team.max_time_limit_s) if team.max_time_limit_s else "-")
    print_columns(console, header, rows)


def print_maintenance(
    console: Console, plans: Sequence[MaintenanceStatus], now_ms: int, most: int | None = None
) -> None:
    rows = [
        [
            plan.name,
            f"node {plan.node}" if plan.rack is None else f"rack {plan.rack}",
            instant(plan.starts_ms),
            "-" if plan.ends_ms is None else instant(plan.ends_ms),
            f"in {duration((plan.starts_ms - now_ms) / 1000)}" if plan.starts_ms > now_ms else "under way",
        ]
        for plan in sorted(plans, key=lambda plan: (plan.starts_ms, natural_order(plan.name)))[:most]
    ]
    print_columns(console, ["MAINTENANCE", "CLOSES", "STARTS", "ENDS", "WHEN"], rows)
    if len(plans) > len(rows):
        say(console, f"and {len(plans) - len(rows):,} more; --all lists them", "dim")
