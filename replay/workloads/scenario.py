"""What a simulation is given: racks, jobs, faults, and what commands cost."""

from msgspec import Struct

from keelrack.events.schema import Event, JobSubmitted, NodeFailed, NodeRecovered, RackRegistered

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
START_MS = 1_767_225_600_000  # 2026-01-01, for workloads that have no dates of their own

Timed = tuple[int, Event]


class Costs(Struct, frozen=True, kw_only=True):
    """What the simulator assumes of workers and jobs. A job's first start is part of its run time."""

    confirm_ms: int = 30 * SECOND_MS  # from a command to its confirmation
    restart_ms: int = 300 * SECOND_MS  # from then until a restarted job works again
    swap_ms: int = 60 * SECOND_MS  # the same after a swap, which loses no work
    checkpoint_ms: int = 30 * MINUTE_MS  # the interval that synthetic jobs and those of traces state


class Work(Struct, frozen=True):
    """A job's run time if nothing disturbs it; None if it runs until it is stopped.

    `checkpoints_ms` are the points in that time at which it reports a checkpoint. With `keeps_work` a
    restart loses it nothing.
    """

    run_ms: int | None
    fails: bool = False
    checkpoints_ms: tuple[int, ...] = ()
    keeps_work: bool = False


class Arrival(Struct, frozen=True):
    at_ms: int
    job: JobSubmitted
    work: Work


class Scenario(Struct, frozen=True, kw_only=True):
    """`events` are in order of time and include the submissions. `work` is by job name.

    The run lasts at least until `end_ms`, and with `drain` until every job has ended.
    """

    events: tuple[Timed, ...]
    work: dict[str, Work]
    end_ms: int = 0
    drain: bool = True


class UniformFleet(Struct, frozen=True):
    """Racks that are all alike."""

    racks: int
    rack_size: int = 18
    gpus_per_node: int = 4

    def registrations(self) -> list[RackRegistered]:
        rack_width, node_width = max(2, len(str(self.racks))), max(2, len(str(self.rack_size)))
        names = (f"r{number:0{rack_width}}" for number in range(1, self.racks + 1))
        return [
            RackRegistered(
                rack=rack,
                nodes=tuple(f"{rack}-n{number:0{node_width}}" for number in range(1, self.rack_size + 1)),
                gpus_per_node=self.gpus_per_node,
            )
            for rack in names
        ]

    def nodes(self) -> list[str]:
        return [node for rack in self.registrations() for node in rack.nodes]


class Outage(Struct, frozen=True):
    """One fault, in milliseconds from the run's start. `end_ms` is None if it is never repaired."""

    node: str
    start_ms: int
    end_ms: int | None
    fault: str = "default"
    reason: str = ""
    kind: str | None = None  # if the fault's name does not tell it


def assemble(
    fleet: UniformFleet, arrivals: list[Arrival], outages: list[Outage], start_ms: int = START_MS
) -> Scenario:
    """Put it all in order of time. The sort is stable, so a fault of no length opens before it closes."""
    events: list[Timed] = [(start_ms, rack) for rack in fleet.registrations()]
    for outage in sorted(outages, key=lambda each: each.start_ms):
        failed = NodeFailed(node=outage.node, fault=outage.fault, reason=outage.reason, kind=outage.kind)
        events.append((start_ms + max(0, outage.start_ms), failed))
        if outage.end_ms is not None:
            events.append((start_ms + outage.end_ms, NodeRecovered(node=outage.node, fault=outage.fault)))
    events += [(arrival.at_ms, arrival.job) for arrival in arrivals]
    events.sort(key=lambda each: each[0])
    return Scenario(events=tuple(events), work={arrival.job.job: arrival.work for arrival in arrivals})
