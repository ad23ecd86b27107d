"""One line on why a job is where it is. It is cheap enough to give for every job in a listing."""

from keelrack.core.books.jobs import Job
from keelrack.core.books.lifecycle import phase_of
from keelrack.core.books.state import Books
from keelrack.core.policy.actions.start import refusal_of
from keelrack.core.policy.plan import Refusal
from keelrack.core.policy.rules import gate, windows
from keelrack.core.policy.search.diagnosis import and_more
from keelrack.events.schema import Stop, format_time


def reason_for(books: Books, job: Job) -> str:
    command, phase = job.orders.command, phase_of(job)
    stopped = f"{command.reason}: {command.detail}".removesuffix(": ") if isinstance(command, Stop) else ""
    if phase in ("blocked", "queued", "clearing"):
        saving = "; racks are being saved up for it" if job.hold and phase == "queued" else ""
        return why_waiting(books, job).reason + saving + (f" (requeued after {stopped})" if stopped else "")
    if phase == "stopping":
        return f"{job.trouble.stop_due}; its stop waits for the cluster to resume" if job.layout else stopped
    if phase == "repairing":
        prospect = "room is being made" if job.hold else "no repair is in sight"
        if books.settings.paused:
            prospect = "the cluster is paused"
        return f"it lost {job.lost[0][0]}{and_more(len(job.lost))}; {prospect}"
    if phase == "failing":
        return "it reported failure, and waits for word of a failed node"
    if job.leave_by_ms is not None and not gate.may_disturb(books, job, "closing"):
        down = list(gate.down(books, job))
        waits = f"until {down[0]}{and_more(len(down))} of its group {job.spec.group} is up again"
        return f"its nodes are to close, and `max_disrupted` keeps it there {waits}"
    if job.leave_by_ms is not None:
        return _of_draining(books, job, job.leave_by_ms)
    return command.reason if command else ""


def _of_draining(books: Books, job: Job, by_ms: int) -> str:
    if windows.why_leaving(books, job) == "drain":
        return "it is on a draining node, and moves when room appears"
    by_ms += job.grace_ms
    prospect = "ends" if windows.gone_by_ms(job, books.now_ms) <= by_ms else "is moved, if there is room,"
    return f"it {prospect} before maintenance starts at {format_time(by_ms)}"


def why_waiting(books: Books, job: Job) -> Refusal:
    """Of a job in the state "waiting"."""
    if job.imposed.held:
        return Refusal("held", "it is held until an operator releases it")
    if job.spec.held:
        return Refusal("held", "it is held until it is released")
    if awaits := job.wait.awaits:
        return Refusal("dependency", f"it runs after {awaits[0][1]}{and_more(len(awaits))}")
    if job.retry_ms is not None:
        return Refusal("back-off", f"backing off until {format_time(job.retry_ms)}")
    if job.claim is not None and not books.settings.paused:
        return Refusal("fragmentation" if job.claim.moves else "capacity", "room is being made for it")
    return refusal_of(books, job)
