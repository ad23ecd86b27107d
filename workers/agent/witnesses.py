"""Chooses the agents whom a node asks, when it hears no executor, whether it is the one that is cut off."""

from collections.abc import Iterator, Mapping
from itertools import islice, zip_longest

from keelrack.core.books.racks import Rack
from keelrack.core.books.state import State
from keelrack.workers.agent.protocol import Address, Heard

_WITNESSES = 5


def witnesses_of(node: str, state: State, heard: Mapping[str, Heard]) -> tuple[Address, ...]:
    """Nodes of the next few racks, since a rack may be cut off whole. With no other rack, its neighbours."""
    if node not in state.nodes:
        return ()

    def able(rack: Rack) -> Iterator[Address]:
        for name in rack.nodes:
            report = heard[name].report if name in heard else None
            if report and report.witness_port and name != node and not state.nodes[name].faults:
                yield report.address, report.witness_port

    racks = list(state.racks.values())
    own = racks.index(state.racks[state.nodes[node].rack])
    turns = zip_longest(*(able(rack) for rack in [*racks[own + 1 :], *racks[:own]][: 2 * _WITNESSES]))
    elsewhere = tuple(islice((each for turn in turns for each in turn if each), _WITNESSES))
    return elsewhere or tuple(islice(able(racks[own]), _WITNESSES))
