"""A job's record, and what follows from it alone."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from keelrack.core.bits import NO_RACKS, RackMask, mask_of
from keelrack.core.books.racks import NEVER_MS, HoldPart, Stay
from keelrack.events.schema import Command, Hold, JobSubmitted, Outcome, Recovery, Settings, Slice, StopReason

Seniority = tuple[int, int, str]
"""Sorts by priority, then age: the priority negated, the id, and the name."""

Owner = tuple[str, str | None]
"""A team, and the user if the job names one."""

Group = tuple[str, str, str]
"""A team or else a user, and the name of one of its groups."""


class Leaving(Struct, frozen=True, gc=False):
    """Nodes that the job was ordered off, which stay its own until that command is confirmed."""

    generation: int
    slices: tuple[Slice, ...]


class Wait(Struct, frozen=True, omit_defaults=True, gc=False):
    """The job's standing in the queue."""

    since_ms: int  # when it was first free to start, which a requeue does not change
    queued_ms: int  # when it last joined the queue
    queued_generation: int  # the cluster's at that time
    unplaceable: bool = False  # it was told that it can never fit
    awaits: tuple[tuple[int, str], ...] = ()  # the id and name of each job that has to end first
    avoids: tuple[str, ...] = ()  # the nodes on which its last starts failed
    went_first: bool = False  # longer jobs were stopped for it, under `short_jobs_first`


class Placement(Struct, frozen=True, omit_defaults=True, gc=False):
    """The job's time on nodes, from its latest `place`."""

    placed_ms: int = 0
    placed_generation: int = 0
    recovery: Recovery | None = None
    announced: bool = False  # job_started has gone out
    restarted_ms: int = 0  # by the latest command that moved it or restarted it
    restart_generation: int = 0
    slice_generations: tuple[int, ...] = ()
    rank_generations: tuple[tuple[int, int], ...] = ()
    working_ms: int = 0  # from when its work is unsaved, if it has not checkpointed since
    checkpointed_ms: int | None = None
    progress_ms: int | None = None
    confirmed_ms: int = 0  # of its latest command, where `max_disrupted` needs to know
    attempts: int = 0  # its places, this one included
    restarts: int = 0
    estimate_s: int | None = None
    kind: str | None = None  # the account of jobs like it


class Orders(Struct, frozen=True, omit_defaults=True, gc=False):
    """The job's commands, and how far workers have come with them."""

    command: Command | None = None  # the newest
    issued: tuple[int, ...] = ()  # the generations of the newest ones
    confirmed: int = 0
    asked_ms: int | None = None  # the command's timeout runs from here
    moving: int = 0  # nodes in unconfirmed defrag moves
    failures: int = 0  # of commands that start ranks, in a row
    stop_failures: int = 0
    warm_ms: int | None = None  # after its latest command, it counts as down until then or until progress


class Trouble(Struct, frozen=True, omit_defaults=True, gc=False):
    """What is wrong with a placed job. A stop clears it."""

    lost: tuple[tuple[str, int], ...] = ()  # nodes of its layout that failed or went, and when
    failing_ms: int | None = None  # it reported failure then, and waits for word of a failed node
    stop_due: StopReason | None = None
    detail: str = ""  # in words, why it failed or the stop is due
    rank: int | None = None  # the one that failed, where the worker could tell
    cause: Literal["hang", "state_lost", "requeue"] | None = None


NO_TROUBLE = Trouble()


class Imposed(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a trusted sender has set. The owner cannot release that hold, nor go above those values."""

    held: bool = False
    priority: int | None = None
    time_limit_s: int | None = None


class Job(Struct, frozen=True, omit_defaults=True, gc=False):
    """A job from its submission until it has ended and left its nodes. `lifecycle` gives its phase."""

    name: str
    number: int  # its id
    spec: JobSubmitted
    submitted_ms: int
    wait: Wait
    placement: Placement = field(default_factory=Placement, name="stint")
    orders: Orders = field(default_factory=Orders)
    trouble: Trouble = field(default_factory=Trouble)
    imposed: Imposed = Imposed()
    hold: Hold | None = None
    layout: tuple[Slice, ...] = ()
    leaving: tuple[Leaving, ...] = ()
    gpus: int = 0  # in its layout
    retry_ms: int | None = None  # neither a stop nor a start is tried again before then
    retries_used: int = 0
    exit_code: int | None = None
    outcome: Outcome | None = None

    # Index entries, which the ledger works out and snapshots leave out.
    stays: tuple[Stay, ...] = ()
    hold_parts: tuple[HoldPart, ...] = ()
    hold_racks: RackMask = NO_RACKS
    young_until_ms: int | None = None
    claimed_gpus: int = 0  # in the claim of a waiting job
    leave_by_ms: int | None = None  # set on a draining node; NEVER_MS if the drain has no deadline

    @property
    def seniority(self) -> Seniority:
        return -self.spec.priority, self.number, self.name

    @property
    def owner(self) -> Owner:
        return self.spec.team, self.spec.user

    @property
    def group(self) -> Group | None:
        spec = self.spec
        return None if spec.group is None else ("" if spec.user else spec.team, spec.user or "", spec.group)

    @property
    def down(self) -> bool:
        """It has run, and a fault or a command has kept it from its work since."""
        if not self.orders.issued or self.outcome is not None:
            return False
        works = self.running and not (self.lost or self.failing)
        return not works or self.unconfirmed or self.orders.warm_ms is not None

    @property
    def grace_ms(self) -> int:
        """How long it may take to save before it stops."""
        run = self.spec.run
        return 1000 * (run.stop_grace_s or 0) if run else 0

    @property
    def generation(self) -> int:
        return self.orders.issued[-1] if self.orders.issued else 0

    @property
    def unconfirmed(self) -> bool:
        return self.orders.confirmed < self.generation

    @property
    def lost(self) -> tuple[tuple[str, int], ...]:
        return self.trouble.lost

    @property
    def failing(self) -> bool:
        return self.trouble.failing_ms is not None

    @property
    def nodes(self) -> list[str]:
        """Those of its layout, in the order of their ranks."""
        return [node for part in self.layout for node in part.nodes]

    @property
    def nodes_being_left(self) -> list[str]:
        return [node for left in self.leaving for part in left.slices for node in part.nodes]

    @property
    def racks(self) -> RackMask:
        """Those that it is on, or is yet to leave."""
        return mask_of(RackMask, [stay.rack for stay in self.stays])

    @property
    def limit_ms(self) -> int:
        """When a placed job reaches its time limit."""
        limit_s = self.spec.time_limit_s
        return NEVER_MS if limit_s is None else self.placement.placed_ms + 1000 * limit_s

    @property
    def draining(self) -> bool:
        return self.leave_by_ms is not None

    @property
    def running(self) -> bool:
        """It has a layout, and is meant to keep it."""
        return bool(self.layout) and self.trouble.stop_due is None

    @property
    def settled(self) -> bool:
        """It runs, and nothing else is about to happen to it."""
        return self.running and not (self.trouble.lost or self.hold or self.failing)

    @property
    def interrupted(self) -> bool:
        """Of a waiting job: a fault or a drain put it back in the queue, and it never agreed to that."""
        last = self.orders.command
        return last is not None and last.reason == "no_capacity" and not self.spec.preemptible

    @property
    def restarts_in_place(self) -> bool:
        """Of a job that reported failure: it keeps its nodes, and one rank or all of them start again.

        State can be lost only to a swap or a move, so a job that says so at every start is not believed.
        """
        if self.placement.recovery != "hot":
            return False
        if self.trouble.cause == "state_lost":
            return self.generation > self.placement.restart_generation
        alone = self.trouble.cause is None and self.trouble.rank is not None and self.spec.nodes > 1
        return alone and self.retries_used < self.spec.retries

    @property
    def claim(self) -> Hold | None:
        return self.hold if self.hold is not None and self.hold.kind == "claim" else None

    @property
    def paid_for_room(self) -> bool:
        """Its claim follows a fault, or disturbs others. One that only waits for leaving jobs does not."""
        return self.claim is not None and bool(self.layout or self.claim.disturbs or self.interrupted)

    def movable(self, settings: Settings) -> bool:
        spec = self.spec
        if spec.on_node is not None:
            return False
        return (spec.preemptible or settings.movable_by_default) if spec.movable is None else spec.movable

    def bare(self) -> "Job":
        """Without its index entries."""
        return Job(*astuple(self)[: Job.__struct_fields__.index("stays")])

    def unsaved_ms(self, now_ms: int, warm_up_ms: int = 0) -> int:
        """The work that a restart now would lose. A checkpoint interval counts from after the warm-up."""
        placement, interval_s = self.placement, self.spec.checkpoint_interval_s
        if placement.checkpointed_ms is not None or interval_s is None:
            return now_ms - max(placement.working_ms, placement.checkpointed_ms or 0)
        return max(0, now_ms - placement.working_ms - warm_up_ms) % (1000 * interval_s)


class Ended(Struct, frozen=True, omit_defaults=True, gc=False):
    """What is remembered of a job that is over. `spec` has no `run`, and names no other jobs and no nodes."""

    spec: JobSubmitted
    outcome: Outcome
    reason: str
    submitted_ms: int
    placed_ms: int | None
    generation: int
    number: int = 0
    ended_ms: int | None = None
    exit_code: int | None = None
    attempts: int = 0
    restarts: int = 0
