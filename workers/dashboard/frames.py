"""One moment of the cluster, in a form that is quick enough to send at every step of a slider.

`views.status` makes an object for every node and job. A frame goes by racks' bit masks instead.
"""

import zlib
from functools import lru_cache

from msgspec import Struct

from keelrack.core.bits import NodeMask, members
from keelrack.core.queries import views
from keelrack.events.codec import encode
from keelrack.events.schema.reports import Closure, Totals
from keelrack.replay.stories.timeline import Moment
from keelrack.workers.dashboard.jobs import JobRow, front_of_queue
from keelrack.workers.dashboard.nodes import closed_nodes

MOST_WAITING = 10

Tenant = tuple[str, int, tuple[int, ...]]
"""A job, its GPUs on each node (0: all of them), and those nodes by their place in the rack."""


class RackLayout(Struct, frozen=True):
    rack: str
    gpus_per_node: int
    labels: dict[str, str]
    nodes: tuple[str, ...]


class Frame(Struct, frozen=True, kw_only=True):
    """`states` and `tenants` have an item for each rack; a node's state is given by its first letter.

    `closed` has the nodes that are out of service, and `booked` those with maintenance to come, by the
    rack's place and then the node's. `racks` is null where the page has that `layout` already.
    """

    seq: int
    time_ms: int
    paused: bool
    totals: Totals
    layout: str
    racks: list[RackLayout] | None
    states: list[str]
    tenants: list[list[Tenant]]
    closed: dict[int, dict[int, tuple[Closure, ...]]]
    booked: dict[int, list[int]]
    windows: int
    queue: list[JobRow]


def frame(moment: Moment, known_layout: str | None) -> Frame:
    state = moment.state
    racks = [state.rack_named(name) for name in views.rack_names(state)]
    layouts = [RackLayout(rack.name, rack.gpus, rack.labels, rack.nodes) for rack in racks]
    layout = str(zlib.crc32(encode(layouts)))
    return Frame(
        seq=moment.seq,
        time_ms=moment.time_ms,
        paused=state.settings.paused,
        totals=views.totals(state),
        layout=layout,
        racks=None if layout == known_layout else layouts,
        states=[_letters(tuple(views.node_masks(state, rack).items())) for rack in racks],
        tenants=[
            [(stay.job, stay.gpus.bit_count(), _places(stay.nodes)) for stay in rack.stays] for rack in racks
        ],
        closed={at: closed for at, rack in enumerate(racks) if (closed := closed_nodes(state, rack))},
        booked={
            at: [place for _, mask in rack.closing for place in _places(mask)]
            for at, rack in enumerate(racks)
            if rack.closing
        },
        windows=len(state.windows),
        queue=front_of_queue(moment, MOST_WAITING),
    )


@lru_cache(maxsize=8_192)
def _letters(masks: tuple[tuple[str, NodeMask], ...]) -> str:
    letters = {at: state[0] for state, mask in masks for at in members(mask)}
    return "".join(letters[at] for at in range(len(letters)))


@lru_cache(maxsize=8_192)
def _places(mask: NodeMask) -> tuple[int, ...]:
    return tuple(members(mask))
