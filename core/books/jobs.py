"""A job's record, and what follows from it alone."""

from collections.abc import Hashable

from msgspec import Struct
from msgspec.structs import replace

from keelrack.core.bits import mask_of
from keelrack.core.books.racks import Held, Stay
from keelrack.events.schema import Command, Hold, JobSubmitted, Outcome, Settings, Slice, StopReason

Rank = tuple[int, int, str, int | None]
"""Place in the queue: priority negated, then age. The name and the time limit ride along."""


class Leaving(Struct, frozen=True, gc=False):
    """Nodes that the job was ordered off, which stay its own until that command is confirmed."""

    generation: int
    slices: tuple[Slice, ...]


class Job(Struct, frozen=True, omit_defaults=True, gc=False):
    """A job from its submission until it has ended and left its nodes."""

    name: str
    number: int
    spec: JobSubmitted
    submitted_ms: int
    queued_ms: int
    queued_generation: int  # the cluster's, when the job last joined the queue
    unplaceable: bool = False
    hold: Hold | None = None

    layout: tuple[Slice, ...] = ()
    leaving: tuple[Leaving, ...] = ()
    gpus: int = 0  # in its layout
    placed_ms: int = 0
    placed_generation: int = 0
    restarted_ms: int = 0  # by its latest place, relocate or defrag
    restart_generation: int = 0
    working_ms: int = 0  # when that was confirmed
    checkpointed_ms: int | None = None
    announced: bool = False  # job_started went out for this placement

    command: Command | None = None  # its newest
    issued: tuple[int, ...] = ()  # the generations of its newest commands
    confirmed: int = 0
    asked_ms: int | None = None  # the command's timeout runs from here
    moving: int = 0  # nodes in its unconfirmed defrag moves
    failures: int = 0  # of commands that start ranks, in a row
    stop_failures: int = 0

    lost: tuple[tuple[str, int], ...] = ()  # nodes of its layout that failed or went, and when
    draining: bool = False
    failing_ms: int | None = None  # it reported failure then, and waits for word of a failed node
    stop_due: StopReason | None = None
    detail: str = ""  # why the stop is due
    retry_ms: int | None = None  # neither a stop nor a start is tried again before then
    outcome: Outcome | None = None

    # Index entries, which the ledger works out and snapshots leave out.
    stays: tuple[Stay, ...] = ()
    held: tuple[Held, ...] = ()
    young_until_ms: int | None = None

    @property
    def rank(self) -> Rank:
        spec = self.spec
        return -spec.priority, self.number, self.name, spec.time_limit_s

    @property
    def generation(self) -> int:
        return self.issued[-1] if self.issued else 0

    @property
    def unconfirmed(self) -> bool:
        return self.confirmed < self.generation

    @property
    def running(self) -> bool:
        """It has a layout, and is meant to keep it."""
        return bool(self.layout) and self.stop_due is None

    @property
    def interrupted(self) -> bool:
        """Of a waiting job: it was running, and never agreed to be stopped."""
        return bool(self.issued) and not self.spec.preemptible

    @property
    def claim(self) -> Hold | None:
        return self.hold if self.hold is not None and self.hold.kind == "claim" else None

    @property
    def paid_for_room(self) -> bool:
        """Its claim is a repair, or disturbs others. One that only waits for nodes being left is neither."""
        return self.claim is not None and bool(self.layout or self.claim.disturbs)

    def movable(self, settings: Settings) -> bool:
        spec = self.spec
        return (spec.preemptible or settings.movable_by_default) if spec.movable is None else spec.movable

    def bare(self) -> "Job":
        """Without its index entries."""
        return replace(self, stays=(), held=(), young_until_ms=None)

    def held_racks(self) -> int:
        return mask_of([held.rack for held in self.held])

    def unsaved_ms(self, now_ms: int, warm_up_ms: int = 0) -> int:
        """The work that a restart now would lose. A checkpoint interval counts from after the warm-up."""
        interval_s = self.spec.checkpoint_interval_s
        if self.checkpointed_ms is not None or interval_s is None:
            return now_ms - max(self.working_ms, self.checkpointed_ms or 0)
        return max(0, now_ms - self.working_ms - warm_up_ms) % (1000 * interval_s)


class Ended(Struct, frozen=True, gc=False):
    """What is remembered of a job that is over. `spec` has no `run`."""

    spec: JobSubmitted
    outcome: Outcome
    reason: str
    submitted_ms: int
    placed_ms: int | None
    generation: int


def shape_of(spec: JobSubmitted, team_has_limits: bool) -> Hashable:
    """Jobs of one shape fit in the same places, so the queue tries only the first of each."""
    return (
        spec.nodes,
        spec.gpus,
        spec.slice_size,
        spec.spares,
        spec.preemptible,
        spec.movable,
        spec.spread,
        spec.same,
        tuple(sorted(spec.selector.items())) if spec.selector else None,
        spec.team if team_has_limits else None,
    )


def timeouts(job: Job, settings: Settings) -> list[tuple[int, StopReason]]:
    """When each running timeout of the job ends, and the reason for which it is then stopped."""
    due: list[tuple[int, StopReason]] = []
    if job.stop_due is not None:
        return due
    if job.asked_ms is not None and job.failing_ms is None:  # a requeue would forget the failure
        due.append((job.asked_ms + 1000 * settings.command_timeout_s, "command_failed"))
    if job.layout:
        if (limit_s := job.spec.time_limit_s) is not None:
            due.append((job.placed_ms + 1000 * limit_s, "time_limit"))
        if job.failing_ms is not None:
            due.append((job.failing_ms + 1000 * settings.failure_grace_s, "failed"))
        if job.lost and job.hold is None:
            due.append((job.lost[0][1] + 1000 * settings.repair_wait_s, "no_capacity"))
    return due
