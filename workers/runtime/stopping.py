"""The warning that a rank gets before it is stopped: why, by which signal, and how long it has."""

import msgspec
from msgspec import Struct

from keelrack.events.schema import Defrag, LayoutCommand, Place, Run, Stop
from keelrack.workers.runtime.launch import nodes_of
from keelrack.workers.runtime.supervisor import restarts_all

STOP_VERSION = 1
_STALE = "it is stale here"

# Survivors of a lost node sit in a collective that cannot finish, and hung ranks cannot save either.
STUCK_GRACE_S = 2.0


class StopRequest(Struct, frozen=True, kw_only=True):
    """The stop file. `deadline` is when the rank will be killed, in seconds since 1970.

    `reason` is that of a `stop` command, or "drain", "defrag", "recovery" or "stale". `resumes` says
    whether the job is to run again, and `hands_over` whether peers run on that can take this rank's state.
    """

    version: int = STOP_VERSION
    job: str
    reason: str
    detail: str = ""
    resumes: bool = False
    hands_over: bool = False
    signal: str = "TERM"
    grace_s: float
    deadline: float


def grace_of(run: Run | None, default_s: float) -> float:
    """The time from the signal to the kill. `default_s` is the site's, for jobs that state none."""
    return default_s if run is None or run.stop_grace_s is None else run.stop_grace_s


def missed_stop(job: str, generation: int) -> Stop:
    """The order for a rank that runs where it no longer belongs, as on a node that was cut off."""
    return Stop(job=job, generation=generation, reason="cancelled", slices=(), detail=_STALE)


def stop_request(
    command: LayoutCommand | Stop, run: Run | None, *, default_grace_s: float, now: float
) -> StopRequest:
    """What to tell a rank that this command ends. `run` is what the rank was started with."""
    hands_over = False
    if isinstance(command, Stop) and command.detail == _STALE:
        reason, detail, resumes = "stale", "this rank no longer belongs on this node", False
    elif isinstance(command, Stop):
        reason, detail, resumes = str(command.reason), command.detail, command.requeued
    else:
        detail, resumes = command.reason, True
        if isinstance(command, Defrag):
            reason = "defrag"
        else:
            reason = "drain" if command.planned and not isinstance(command, Place) else "recovery"
        if command.recovery == "hot" and reason != "recovery":
            hands_over = not restarts_all(command) and len(nodes_of(command.slices)) > 1
    grace_s = grace_of(run, default_grace_s)
    if reason == "recovery" or (isinstance(command, Stop) and command.cause == "hang"):
        grace_s = min(grace_s, STUCK_GRACE_S)
    return StopRequest(
        job=command.job,
        reason=reason,
        detail=detail,
        resumes=resumes,
        hands_over=hands_over,
        signal=run.stop_signal if run else "TERM",
        grace_s=grace_s,
        deadline=now + grace_s,
    )


def stop_file(request: StopRequest) -> bytes:
    return msgspec.json.encode(request) + b"\n"
