"""The nodes and racks that an operator names on a command line."""

from collections.abc import Callable

import click

from keelrack.cli.common.cluster import call, status_if_any
from keelrack.cli.common.completion import complete_nodes, complete_racks
from keelrack.cli.common.options import passed_as
from keelrack.events.hostlist import expand
from keelrack.events.words import listing, node_list

# It asks the cluster and gives the nodes and the racks, so a command checks its other options first.
FindTargets = Callable[[], tuple[list[str], list[str]]]


@passed_as("find_targets")
@click.argument("names", nargs=-1, shell_complete=complete_nodes)
@click.option("--node", multiple=True, metavar="NAME", help="A node, not read as a host list.")
@click.option("--rack", multiple=True, metavar="NAME", shell_complete=complete_racks, help="A whole rack.")
def target_options(names: tuple[str, ...], node: tuple[str, ...], rack: tuple[str, ...]) -> FindTargets:
    listed = [name for text in names for name in (expand(text) if set(text) & set("[,") else [text])]
    if not (listed or node or rack):
        raise click.UsageError("name a node or a rack")

    def find() -> tuple[list[str], list[str]]:
        """A name, alone or in a host list, means a node unless only a rack has it."""
        known = status.racks if listed and (status := call(status_if_any)) else ()
        only_racks = {each.rack for each in known} - {member.node for each in known for member in each.nodes}
        nodes = [name for name in listed if name not in only_racks]
        racks = [name for name in listed if name in only_racks]
        return list(dict.fromkeys([*nodes, *node])), list(dict.fromkeys([*rack, *racks]))

    return find


def target_words(nodes: list[str], racks: list[str]) -> str:
    return " and ".join(filter(None, [listing([f"rack {rack}" for rack in racks]), node_list(nodes)]))
