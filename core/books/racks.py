"""Nodes and racks, and the summary of a rack that placement reads."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from keelrack.core.bits import NO_GPUS, NO_NODES, GpuMask, NodeMask, first
from keelrack.events.schema import Settings
from keelrack.events.schema.reports import Suspicion

Cordon = Literal["cordon", "drain"]
Stage = Literal["planned", "near", "begun"]  # of a window of maintenance

# The kinds of stay. PINNED: the job cannot be preempted. PREEMPTIBLE: it can. LEAVING: it was ordered off.
PINNED, PREEMPTIBLE, LEAVING = range(3)
NO_SLICE = -1
NEVER_MS = 2**62
PRODUCT_LABEL = "nvidia.com/gpu.product"

Kind = tuple[int, str]
"""A kind of node: its GPUs, and their product."""


class Node(Struct, frozen=True, omit_defaults=True, gc=False):
    """`outages_ms` holds when its recent outages began. `stage` and `closes_ms` are of its first window."""

    rack: int
    faults: tuple[str, ...] = ()
    cordon: Cordon | None = None
    cordon_reason: str = ""
    quarantined_until_ms: int | None = None
    outages_ms: tuple[int, ...] = ()
    fault_reason: str = ""
    since_ms: int | None = None
    drain_by_ms: int | None = None
    windows: tuple[str, ...] = ()
    stage: Stage | None = None
    closes_ms: int | None = None
    suspicions: tuple[Suspicion, ...] = ()  # they close it as a cordon does


class Stay(Struct, frozen=True, order=True, gc=False):
    """One job on some nodes of one rack. `gpus` is empty where it has the whole of each node.

    `slice` is NO_SLICE for nodes that it is leaving, and for one that another rack has taken over.
    """

    job: str
    slice: int
    rack: int
    nodes: NodeMask
    gpus: GpuMask
    spares: int = 0
    kind: int = LEAVING
    priority: int = 0
    until_ms: int = 0  # its time limit, or NEVER_MS
    young: bool = False
    movable: bool = False
    team: str = ""


class HoldPart(Struct, frozen=True, order=True, gc=False):
    """The part of a job's hold that lies on one rack."""

    job: str
    rack: int
    nodes: NodeMask
    claim: bool
    spares: int


class Rack(Struct, frozen=True, gc=False):
    """A rack. Sets of its nodes are bit masks over `nodes`; `bits` gives each node's bit."""

    number: int
    name: str
    nodes: tuple[str, ...]
    bits: dict[str, NodeMask]
    gpus: int
    labels: dict[str, str]
    cordon: Cordon | None = None
    cordon_reason: str = ""
    drain_by_ms: int | None = None
    down: NodeMask = NO_NODES
    cordoned: NodeMask = NO_NODES
    draining: NodeMask = NO_NODES
    quarantined: NodeMask = NO_NODES
    serviced: NodeMask = NO_NODES  # nodes whose maintenance has begun
    closing: tuple[tuple[int, NodeMask], ...] = ()  # when planned maintenance starts, and on which nodes
    stays: tuple[Stay, ...] = ()
    holds: tuple[HoldPart, ...] = ()

    # The rest is worked out by `summarised`.
    usable: NodeMask = NO_NODES
    occupied: NodeMask = NO_NODES
    pinned: NodeMask = NO_NODES  # of jobs that cannot be preempted
    loanable: NodeMask = NO_NODES  # can stand in as spares, since only other jobs' preemptible work is there
    spares: int = 0  # wanted, whether or not the rack has them
    idle: int = 0  # how many usable nodes have no job
    free: int = 0  # how many of those are not needed as spares
    room: int = 0  # how many would be free without preemptible work
    unfixed: int = 0  # how many usable nodes are not `fixed`
    reach: int = 0  # how many nodes could be cleared at most, by moves too
    shared: tuple[tuple[NodeMask, GpuMask], ...] = ()  # nodes that small jobs share, with their GPUs in use
    gaps: int = 0  # the set of `gap_key`s of its usable shared nodes
    gap_nodes: int = 0  # their unused GPUs, in nodes, rounded up
    fixed: NodeMask = NO_NODES  # pinned, or within a job's `min_run_s`
    preemptible: NodeMask = NO_NODES
    vacating: bool = False
    lowest_priority: int | None = None  # among its preemptible jobs that are not young
    victim_teams: tuple[str, ...] = ()  # the teams of those jobs

    @property
    def closed(self) -> int:
        """How many of its nodes take no work."""
        return len(self.nodes) - self.usable.bit_count()

    def mask(self, nodes: tuple[str, ...]) -> NodeMask:
        """Raises KeyError for a node that is not in this rack."""
        return sum(map(self.bits.__getitem__, nodes))  # type: ignore[arg-type, return-value]

    def to_drain(self) -> NodeMask:
        return first(NodeMask, len(self.nodes)) if self.cordon == "drain" else self.draining

    def unused(self, used: GpuMask) -> GpuMask:
        """The other GPUs of one of its nodes."""
        return ~used & first(GpuMask, self.gpus)

    def gpus_used(self) -> int:
        whole = self.occupied.bit_count() - len(self.shared)
        return whole * self.gpus + sum(min(self.gpus, used.bit_count()) for _, used in self.shared)


def kind_of(rack: Rack) -> Kind:
    return rack.gpus, rack.labels.get(PRODUCT_LABEL, "")


def gap_key(free_gpus: int, pinned: bool) -> int:
    """Shared nodes are indexed by their free GPUs, and by whether a pinned job is on them."""
    return 2 * free_gpus + pinned


def spares_wanted(asked: int | None, size: int, rack: Rack, settings: Settings) -> int:
    """For a slice of `size` on this rack, where its job asked for that many or said nothing."""
    if asked is not None:
        return asked
    return settings.spares if is_large(size, len(rack.nodes)) else 0


def is_large(nodes: int, rack_nodes: int) -> bool:
    """Whether that is over half such a rack."""
    return 2 * nodes > rack_nodes > 1


def summarised(rack: Rack, stays: tuple[Stay, ...]) -> Rack:
    """The rack with these stays, and with every derived field worked out anew."""
    occupied = pinned = immovable = preemptible = young = tied = NO_NODES
    spares = pinned_spares = 0
    lowest, vacating, teams = None, False, dict[str, None]()
    shared: dict[NodeMask, GpuMask] = {}
    for stay in stays:
        nodes = stay.nodes
        occupied |= nodes
        if stay.kind == PINNED:
            pinned |= nodes
            pinned_spares += stay.spares
            if stay.young or not stay.movable:
                immovable |= nodes
        elif stay.kind == PREEMPTIBLE:
            preemptible |= nodes
            if stay.spares:
                tied |= nodes
                spares += stay.spares
            if stay.young:
                young |= nodes
            else:
                lowest = stay.priority if lowest is None or stay.priority < lowest else lowest
                teams[stay.team] = None
        else:
            vacating = True
        if stay.gpus:
            shared[nodes] = shared.get(nodes, NO_GPUS) | stay.gpus
    spares += pinned_spares
    everything = NO_NODES if rack.cordon else first(NodeMask, len(rack.nodes))
    usable = everything & ~(rack.down | rack.cordoned | rack.quarantined | rack.serviced)
    loanable = preemptible & usable & ~(pinned if pinned_spares else pinned | tied)
    idle = (usable & ~occupied).bit_count()
    free = idle - spares + loanable.bit_count()
    room = (usable & ~pinned).bit_count() - pinned_spares
    gaps = unused = 0
    for node, used in shared.items():
        if node & usable and (left := rack.unused(used).bit_count()):
            gaps |= 1 << gap_key(left, bool(node & pinned))
            unused += left
    return replace(
        rack,
        stays=stays,
        usable=usable,
        occupied=occupied,
        pinned=pinned,
        fixed=pinned | young,
        preemptible=preemptible,
        vacating=vacating,
        loanable=loanable,
        spares=spares,
        idle=idle,
        free=idle if free > idle else free if free > 0 else 0,
        room=room if room > 0 else 0,
        unfixed=(usable & ~(pinned | young)).bit_count(),
        reach=(usable & ~immovable).bit_count(),
        shared=tuple(shared.items()),
        gaps=gaps,
        gap_nodes=-(-unused // rack.gpus),
        lowest_priority=lowest,
        victim_teams=tuple(teams),
    )
