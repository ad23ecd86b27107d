"""A Status as text: totals, the rack map, the jobs and the teams."""

from collections.abc import Sequence

from rich.console import Console

from keelrack.cli.common.output import say
from keelrack.cli.render.lists import Cells, elapsed, print_table, state_word
from keelrack.cli.render.rack_map import job_letters, letter_mark, print_problems, print_rack_map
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
    states = ", ".join(f"{n:,} {state_word(state)}" for state, n in totals.nodes.items() if n)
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
    rows: list[Cells] = [
        {
            "": letter_mark(letters[job.job]) if job.job in letters else "",
            "JOB": job.job,
            "STATE": job.state,
            **_request(job),
            "FOR": elapsed(job.placed_ms, status.time_ms),
            "RACKS": listing(compress(sorted({part.rack for part in job.slices}, key=natural_order)), 4),
            "RECOVERY": None if job.recovery == "restart" else job.recovery,
            "ATTEMPT": job.attempts if job.attempts > 1 else None,
            "RESTARTS": job.restarts or None,
            "PROGRESS": job.progress_ms and f"{elapsed(job.progress_ms, status.time_ms)} ago",
        }
        for job in placed[:most]
    ]
    if rows:
        say(console)
    print_table(console, rows, len(placed), optional=["RECOVERY", "ATTEMPT", "RESTARTS", "PROGRESS"])


def _print_waiting(console: Console, status: Status, most: int | None) -> None:
    rows = [
        {
            "WAITING": job.job,
            **_request(job),
            "AGE": elapsed(job.submitted_ms, status.time_ms),
            "WHY": job.reason,
        }
        for job in [job for job in status.jobs if job.state == "waiting"][:most]
    ]
    if rows:
        say(console)
    print_table(console, rows, status.totals.waiting_jobs)


def _request(job: JobStatus) -> dict[str, str]:
    priority = f"{job.priority}{' preemptible' if job.preemptible else ''}"
    return {"SIZE": job_size(job), "TEAM": job.team, "PRIORITY": priority}


def print_teams(console: Console, teams: Sequence[TeamStatus]) -> None:
    restricted = any((team.max_priority, team.members) != (None, None) for team in teams)
    anyone, no_limit = ("anyone", "-") if restricted else (None, None)
    rows: list[Cells] = [
        {
            "TEAM": team.team,
            "GPUS USED": f"{team.gpus_used:,}",
            "QUOTA": None if team.quota_gpus is None else f"{team.quota_gpus:,}",
            "CAP": None if team.cap_gpus is None else f"{team.cap_gpus:,}",
            "RECENT USE": f"{team.recent_use:.1%}",
            "SHARE": f"{team.share:.1%}",
            "MAX PRIORITY": no_limit if team.max_priority is None else team.max_priority,
            "MEMBERS": anyone if team.members is None else listing(team.members) or "nobody",
            "MAX TIME": team.max_time_limit_s and duration(team.max_time_limit_s),
        }
        for team in teams
    ]
    print_table(console, rows, optional=["MAX PRIORITY", "MEMBERS", "MAX TIME"])


def print_maintenance(
    console: Console, plans: Sequence[MaintenanceStatus], now_ms: int, most: int | None = None
) -> None:
    rows: list[Cells] = [
        {
            "MAINTENANCE": plan.name,
            "CLOSES": f"node {plan.node}" if plan.rack is None else f"rack {plan.rack}",
            "STARTS": instant(plan.starts_ms),
            "ENDS": plan.ends_ms and instant(plan.ends_ms),
            "WHEN": f"in {elapsed(now_ms, plan.starts_ms)}" if plan.starts_ms > now_ms else "under way",
        }
        for plan in sorted(plans, key=lambda plan: (plan.starts_ms, natural_order(plan.name)))[:most]
    ]
    print_table(console, rows, len(plans))
