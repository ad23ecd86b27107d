"""The nodes and racks that an operator names on a command line."""

from collections.abc import Callable
from typing import Any

import click

from keelrack.cli.common.calls import call, status_if_any
from keelrack.cli.common.completion import complete_nodes, complete_racks
from keelrack.events.hostlist import expand
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.words import listing, node_list

_hostlists = click.argument("hostlists", metavar="[NAMES]...", nargs=-1, shell_complete=complete_nodes)
_node = click.option(
    "--node", "exact", multiple=True, metavar="NAME", help="A node, not read as a host list."
)
_rack = click.option(
    "--rack", "racks", multiple=True, metavar="NAME", shell_complete=complete_racks, help="A whole rack."
)


def target_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the parameters `hostlists`, `exact` and `racks`, which `find_targets` reads."""
    return _hostlists(_node(_rack(command)))


def find_targets(
    endpoint: Endpoint, hostlists: tuple[str, ...], exact: tuple[str, ...], racks: tuple[str, ...]
) -> tuple[list[str], tuple[str, ...]]:
    """The nodes and the racks. A name, alone or in a host list, means a node unless only a rack has it."""
    listed = [name for text in hostlists for name in (expand(text) if set(text) & set("[,") else [text])]
    if not (listed or exact or racks):
        raise click.UsageError("name a node or a rack")
    known = status.racks if listed and (status := call(endpoint, status_if_any)) else ()
    only_racks = {rack.rack for rack in known} - {node.node for rack in known for node in rack.nodes}
    nodes = [name for name in listed if name not in only_racks]
    named = [name for name in listed if name in only_racks]
    return list(dict.fromkeys([*nodes, *exact])), tuple(dict.fromkeys([*racks, *named]))


def target_words(nodes: list[str], racks: tuple[str, ...]) -> str:
    return " and ".join(filter(None, [listing([f"rack {rack}" for rack in racks]), node_list(nodes)]))
