"""An Explanation, or the plans of a defrag, as text."""

from collections.abc import Sequence

from rich.console import Console

from keelrack.cli.common.output import print_columns, say
from keelrack.events.schema.reports import Explanation, JobStatus, NearRack, Plan
from keelrack.events.words import count, duration, instant, job_size, listing, node_list, slice_words

_MOST_SLICES = 16


def print_explanation(
    console: Console, explanation: Explanation, now_ms: int, *, dry_run: bool = False
) -> None:
    """With `dry_run`, it speaks of a job that has not been submitted."""
    job = explanation.job
    say(console, _verdict(job) if dry_run else _headline(job, now_ms), "bold")
    preemptible = ", preemptible" if job.preemptible else ""
    owner = f", owner {job.user}" if job.user else ""
    job_id = f", id {job.job_id}" if job.job_id and not dry_run else ""
    say(
        console,
        f"{job_size(job)}, team {job.team}, priority {job.priority}{preemptible}{owner}{job_id}",
        "dim",
    )
    if not dry_run and (story := _story(job, now_ms)):
        say(console, story, "dim")
    if job.reason and job.reason != job.outcome:
        say(console, f"Why: {job.reason}")
    if explanation.ahead:
        say(console, f"Ahead of it in the queue: {count(explanation.ahead, 'job')}")
    for part in job.slices[:_MOST_SLICES]:
        say(console, f"  {slice_words(part)}")
    if len(job.slices) > _MOST_SLICES:
        say(console, f"  and {count(len(job.slices) - _MOST_SLICES, 'more slice')}")
    verdicts = explanation.racks | {"has room": explanation.racks_with_room}
    if rows := [[f"{racks:,}", why] for why, racks in verdicts.items() if racks]:
        say(console)
        print_columns(console, ["RACKS", "FOR THIS JOB"], rows)
    if explanation.nearest:
        say(console)
        rows = [[n.rack, str(n.free), str(n.needed), _obstacles(n, job.job)] for n in explanation.nearest]
        print_columns(console, ["NEAREST", "FREE", "NEEDS", "IN THE WAY"], rows)
    if explanation.remedy:
        say(console)
        say(console, f"Remedy: {explanation.remedy}")
    if explanation.plan:
        _print_plan(console, explanation.plan)
    if (start_ms := explanation.expected_start_ms) is not None:
        basis = "estimated run times" if explanation.start_is_estimated else "time limits"
        wait = duration((start_ms - now_ms) / 1000)
        say(console, f"Expected start: about {instant(start_ms)}, in {wait}, going by {basis}")
    elif explanation.start_unknown:
        say(console, f"Expected start: unknown, since {explanation.start_unknown}")
    if explanation.estimate_s is not None:
        say(console, f"Expected to run for about {duration(explanation.estimate_s)}")


def print_plans(console: Console, plans: Sequence[Plan]) -> None:
    if not plans:
        say(console, "Nothing to move: no move would start a waiting job or free a rack.")
    for plan in plans:
        say(console, f"For {plan.for_job}:" if plan.for_job else "To keep a rack free:", "bold")
        _print_plan(console, plan)


def _headline(job: JobStatus, now_ms: int) -> str:
    if job.state == "ended":
        code = f", exit code {job.exit_code}" if job.exit_code else ""
        return f"{job.job} has ended: {job.outcome}{code}"
    if job.state == "waiting" or job.placed_ms is None:
        return f"{job.job} is {job.state}, submitted {duration((now_ms - job.submitted_ms) / 1000)} ago"
    return f"{job.job} is {job.state}, placed {duration((now_ms - job.placed_ms) / 1000)} ago"


def _story(job: JobStatus, now_ms: int) -> str:
    parts = [
        f"recovery {job.recovery}" if job.recovery else "",
        f"placed {job.attempts:,} times" if job.attempts > 1 else "",
        f"{count(job.restarts, 'restart')} for repairs or moves" if job.restarts else "",
    ]
    if job.progress_ms is not None:
        parts.append(f"last progress {duration((now_ms - job.progress_ms) / 1000)} ago")
    return ", ".join(filter(None, parts))


def _verdict(job: JobStatus) -> str:
    return f"{job.job} would {'start at once' if job.slices else 'wait'} (dry run: nothing was submitted)"


def _obstacles(near: NearRack, name: str) -> str:
    others = [job for job in near.held_for if job != name]
    if near.free >= near.needed and not others:
        return "nothing"
    parts = [
        listing([f"{job} ({count(nodes, 'node')})" for job, nodes in near.jobs.items()], 5),
        count(near.spares, "spare") if near.spares else "",
        f"reserved for {listing(others)}" if others else "",
        f"down: {node_list(near.down)}" if near.down else "",
        f"closed: {node_list(near.closed)}" if near.closed else "",
    ]
    return "; ".join(filter(None, parts)) or "nothing"


def _print_plan(console: Console, plan: Plan) -> None:
    for move in plan.moves:
        say(console, f"  move   {move.job}, slice {move.index}, to {slice_words(move.to)}")
    if plan.stops:
        say(console, f"  stop   {', '.join(plan.stops)}")
    for part in plan.frees:
        say(console, f"  frees  {slice_words(part)}")
    seconds = plan.cost_gpu_s
    cost = f"{seconds / 3600:,.1f} GPU-hours" if seconds >= 3600 else count(seconds, "GPU-second")
    say(console, f"  costs  {cost} of lost work")
