"""Decides, from what is seen of a job's ranks, which of them start again and what the scheduler is told.

Agents and pods differ only in how they look and how they act. Each describes a rank as an `Observation`
and asks four questions here. Nothing here does I/O or reads a clock: times come in as ages.

1. A command has come. Which ranks keep their processes? `stays` answers for one, `to_start` for a job.
2. Is the job over? `ending` gives the `job.completed` to publish.
3. Has it progressed or saved? `news` gives the few signs that are worth a place in the journal.
4. When is a rank warned of the time limit? `warning_after_s` says.

No rank that has peers starts again without a command. They learn of a newcomer only from a higher generation
in the members file, and only the scheduler issues those. So a crash is always reported, and the report says
what would mend it: this rank alone (`rank`), the whole job at no fault of its own (`state_lost`), or a retry.

A crash or a hang may be the first sign that a peer's node has died. The executor therefore publishes a
failure only when each of the job's nodes has answered since it was first seen.
"""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from keelrack.events.schema import (
    JobCheckpointed,
    JobCompleted,
    JobProgressed,
    LayoutCommand,
    Run,
    Swap,
    limits,
)
from keelrack.workers.runtime.launch import nodes_of

PROGRESS_EVERY_S = 60.0  # each `job.progressed` goes into the journal
SWAP_GRACE_S = 900.0  # a collective gives up on a dead peer after 10 minutes, long after the swap is done

_CHECKPOINT_EVERY_S = 5.0  # many ranks may each report the same checkpoint
_CHECKPOINT_FRESH_S = 30.0  # the scheduler dates it by its arrival, so a late one overstates what is saved
_SAME_SIGN_S = 1.0  # two looks at one sign date it a little differently
_START_FACTOR = 5
_LEAST_START_S = 60.0
_MOST_CRASHES = 8
_TIME_TO_LISTEN_S = 30.0

Phase = Literal["starting", "running", "succeeded", "crashed", "lost"]
News = JobProgressed | JobCheckpointed


class Observation(Struct, frozen=True, kw_only=True):
    """What an executor sees of one rank.

    A rank has `crashed` if it exited with an error or could not be started. It is `lost` if it ended
    through no act of its own, or if its node cannot be seen; a repair will then follow.
    """

    node: str
    phase: Phase
    born: int = 0  # the generation under which its process started
    exit_code: int | None = None  # a negative one is a signal
    detail: str = ""  # more about its crash, in words
    restart_request: str = ""  # what it wrote to its restart file
    stalled: bool = False  # its stall file exists
    started_ago_s: float = 0  # since it started, or was told of new members
    progress_ago_s: float | None = None
    checkpoint_ago_s: float | None = None


class Told(Struct, frozen=True):
    """When the scheduler last got each kind of news of a job, and when those signs were given."""

    confirmed: int = 0
    progress: tuple[float, float] = (-math.inf, -math.inf)
    checkpoint: tuple[float, float] = (-math.inf, -math.inf)


def _oldest_generations(command: LayoutCommand) -> list[int]:
    """For each rank, the oldest generation under which a process may have started and still run on."""
    by_slice = command.slice_generations or [command.restart_generation] * len(command.slices)
    oldest = [least for least, part in zip(by_slice, command.slices, strict=True) for _ in part.nodes]
    for rank, generation in command.rank_generations:
        oldest[rank] = max(oldest[rank], generation)
    return oldest


def restarts_all(command: LayoutCommand) -> bool:
    """Whether this very command has every rank start again, wherever it ran."""
    return min(_oldest_generations(command)) >= command.generation


def stays(command: LayoutCommand, rank: int, seen: Observation) -> bool:
    """Whether the process that has been this rank so far goes on being it under the command."""
    return _stays(command, nodes_of(command.slices)[rank], _oldest_generations(command)[rank], seen)


def to_start(command: LayoutCommand, ranks: Sequence[Observation]) -> set[int]:
    """The ranks that need a new process. Under "slice" they take the rest of their slices with them."""
    places = zip(nodes_of(command.slices), _oldest_generations(command), ranks, strict=True)
    again = {rank for rank, place in enumerate(places) if not _stays(command, *place)}
    if command.recovery != "slice":
        return again
    slice_of = [index for index, part in enumerate(command.slices) for _ in part.nodes]
    broken = {slice_of[rank] for rank in again}
    return {rank for rank, index in enumerate(slice_of) if index in broken}


def _stays(command: LayoutCommand, node: str, oldest: int, seen: Observation) -> bool:
    replaced = isinstance(command, Swap) and command.failed == node and seen.born < command.generation
    if seen.node != node or seen.born < oldest or replaced:
        return False
    # A slice that has finished stays so. Any other rank that has ended is needed again by its peers.
    return seen.phase in ("starting", "running") or (seen.phase, command.recovery) == ("succeeded", "slice")


def ending(
    command: LayoutCommand,
    ranks: Sequence[Observation],
    *,
    commanded_ago_s: float = math.inf,
    retries_left: int = 0,
    swap_grace_s: float = SWAP_GRACE_S,
) -> JobCompleted | None:
    """The report that the job has ended by itself, if it has. Its `id` is the same from every executor.

    `command` is the job's newest, confirmed `commanded_ago_s` ago, and `ranks` has all its ranks in order.
    """
    phases = {seen.phase for seen in ranks}
    if phases == {"succeeded"}:
        report = JobCompleted(job=command.job, exit_code=0)
    elif "lost" in phases:
        return None  # its peers' troubles prove nothing
    elif "crashed" in phases:
        after_swap = _took_in_a_newcomer(command) and commanded_ago_s < swap_grace_s
        report = _crash(command, ranks, after_swap=after_swap, may_retry=retries_left > 0)
    elif "starting" not in phases and (reason := _hang_reason(command.run or Run(), ranks)):
        rank = _hanging_rank(command.run or Run(), ranks)
        reason += "" if rank is None else f"; the others wait for rank {rank} on {ranks[rank].node}"
        report = JobCompleted(job=command.job, outcome="failed", reason=reason, cause="hang", rank=rank)
    else:
        return None
    return replace(
        report,
        id=f"{command.generation}-{report.cause or report.outcome}",
        generation=command.generation,
        reason=report.reason[: limits.REASON_CHARS],
    )


def _took_in_a_newcomer(command: LayoutCommand) -> bool:
    """Whether the command changed a hot job's nodes under ranks that ran on."""
    lone_restart = any(generation == command.generation for _, generation in command.rank_generations)
    return command.recovery == "hot" and not lone_restart and not restarts_all(command)


def _crash(
    command: LayoutCommand, ranks: Sequence[Observation], *, after_swap: bool, may_retry: bool
) -> JobCompleted:
    crashed = [(rank, seen) for rank, seen in enumerate(ranks) if seen.phase == "crashed"]
    rank, first = next((each for each in crashed if each[1].restart_request.strip()), crashed[0])
    listed = [{"rank": rank, "node": seen.node, "exit_code": seen.exit_code} for rank, seen in crashed]
    report = JobCompleted(
        job=command.job,
        outcome="failed",
        exit_code=first.exit_code,
        reason=f"rank {rank} on {first.node} {_how_it_ended(first)}",
        metadata={"crashed": listed[:_MOST_CRASHES]},
    )
    if (request := " ".join(first.restart_request.split())) == "requeue":
        return replace(report, cause="requeue", reason=f"rank {rank} on {first.node} asked for a requeue")
    if request:
        reason = f"rank {rank} on {first.node} needs the whole job to start again: {request}"
        return replace(report, cause="state_lost", reason=reason)
    running = sum(seen.phase == "running" for seen in ranks)
    alone = command.recovery == "hot" and 0 < running == len(ranks) - 1
    if after_swap and not (alone and may_retry):
        # A survivor has timed out on its lost peer, or the newcomer on the survivors. A node is to blame.
        return replace(report, cause="state_lost", reason=f"{report.reason}, soon after a swap")
    return replace(report, rank=rank) if alone else report


def _how_it_ended(seen: Observation) -> str:
    if seen.exit_code is None:
        return f"could not run: {seen.detail}"
    return exit_words(seen.exit_code) + (f" ({seen.detail})" if seen.detail else "")


def exit_words(code: int) -> str:
    return f"exited with {code}" if code >= 0 else f"was ended by signal {-code}"


def _hang_reason(run: Run, ranks: Sequence[Observation]) -> str | None:
    """Any rank's sign counts for all, since in many jobs only one rank prints."""
    if run.hang_after_s is None:
        return None
    started_ago_s, silent_s = min(seen.started_ago_s for seen in ranks), min(map(_silent_s, ranks))
    if silent_s <= started_ago_s:
        return f"hung: no progress for {run.hang_after_s:g} s" if silent_s > run.hang_after_s else None
    allowed_s = run.hang_start_s or max(_START_FACTOR * run.hang_after_s, _LEAST_START_S)
    return f"hung: no progress within {allowed_s:g} s of starting" if started_ago_s > allowed_s else None


def _hanging_rank(run: Run, ranks: Sequence[Observation]) -> int | None:
    """The one rank that says of no peer that it waits for it, or else the one that fell silent first."""
    running = {rank: seen for rank, seen in enumerate(ranks) if seen.phase == "running"}
    if len(running) < 2:
        return None
    if len(moving := [rank for rank, seen in running.items() if not seen.stalled]) == 1:
        return moving[0]
    (first_s, rank), (second_s, _), *rest = sorted(
        ((_silent_s(seen), rank) for rank, seen in running.items()), reverse=True
    )
    if first_s == math.inf:  # in a pair, it may simply be the rank that never speaks
        return rank if rest and second_s < math.inf else None
    # If the others went on for long without it, they were not waiting for it.
    return rank if _SAME_SIGN_S < first_s - second_s <= (run.hang_after_s or 0) else None


def _silent_s(seen: Observation) -> float:
    """A checkpoint is progress too."""
    return min(
        (age for age in (seen.progress_ago_s, seen.checkpoint_ago_s) if age is not None), default=math.inf
    )


def news(
    job: str, ranks: Sequence[Observation], told: Told, now_s: float, confirmed: int = 0
) -> tuple[list[News], Told]:
    """The events that are due, and the `told` for the next call. `now_s` is by any steady clock.

    `confirmed` is the generation that the scheduler knows to be in force. It counts a job as down until
    the first progress after that, so that one is not held back, and no sign from before a start counts.
    """
    if confirmed != told.confirmed:
        told = Told(confirmed, checkpoint=told.checkpoint)

    def is_due(last: tuple[float, float], ago_s: float, every_s: float) -> bool:
        return now_s - last[0] >= every_s and now_s - ago_s - last[1] >= _SAME_SIGN_S

    events: list[News] = []
    signs = (_silent_s(seen) for seen in ranks if _silent_s(seen) <= seen.started_ago_s)
    silent_s = min(signs, default=math.inf)
    if silent_s < math.inf and is_due(told.progress, silent_s, PROGRESS_EVERY_S):
        events.append(JobProgressed(job=job, ago_s=max(int(silent_s), 0)))
        told = replace(told, progress=(now_s, now_s - silent_s))
    saves = (seen.checkpoint_ago_s for seen in ranks if seen.checkpoint_ago_s is not None)
    saved_s = min(saves, default=math.inf)
    if is_fresh(saved_s) and is_due(told.checkpoint, saved_s, _CHECKPOINT_EVERY_S):
        events.append(JobCheckpointed(job=job))
        told = replace(told, checkpoint=(now_s, now_s - saved_s))
    return events, told


def is_fresh(checkpoint_ago_s: float) -> bool:
    """Whether a checkpoint of this age may still be reported."""
    return checkpoint_ago_s < _CHECKPOINT_FRESH_S


def warning_after_s(run: Run, time_left_s: float | None) -> float | None:
    """How long after its start a rank's own process gets `run.warn_signal`, which it does only once.

    `time_left_s` is from that start to the job's present limit, which can change with no command.
    A rank that starts when the warning is already due first gets some time to set up its handler.
    """
    if run.warn_before_s is None or time_left_s is None:
        return None
    if time_left_s > run.warn_before_s:
        return time_left_s - run.warn_before_s
    return min(_TIME_TO_LISTEN_S, time_left_s / 2)
