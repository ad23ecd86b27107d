"""`keelrack inventory`: racks from a Slurm topology or a Kubernetes node list."""

import re
import sys
from collections import defaultdict
from typing import Any

import click
from msgspec import to_builtins
from msgspec.structs import replace

from keelrack.cli.common.cluster import call, cluster_command, send_and_report
from keelrack.cli.common.output import note, print_json, wants_json
from keelrack.cli.common.values import parse_pairs
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.schema import RackRegistered, limits
from keelrack.events.textfile import DOCUMENT_BYTES, file_name, read_text
from keelrack.events.words import count, listing, node_list
from keelrack.workers.intake.inventory import read_inventory
from keelrack.workers.intake.node_signs import NodeRules
from keelrack.workers.intake.racks import (
    NVL72_GPUS_PER_NODE,
    Inventory,
    Registration,
    closing,
    plan_registration,
)


@cluster_command()
@click.argument("file", type=click.Path(allow_dash=True))
@click.option("--publish", is_flag=True, help="Send the events instead of printing them.")
@click.option("--yes", "-y", is_flag=True, help="With --publish: remove or move nodes without asking.")
@click.option("--cordoned", is_flag=True, help="Register the racks closed to work.")
@click.option("--health", is_flag=True, help="Also carry over a node list's faults and cordons.")
@click.option(
    "--gpus-per-node",
    type=click.IntRange(1, limits.NODE_GPUS),
    default=NVL72_GPUS_PER_NODE,
    show_default=True,
    help="Where the file does not say.",
)
@click.option("--label", multiple=True, metavar="NAME=VALUE", help="A label for every rack.")
@click.option("--topology", metavar="NAME", help="Which of topology.yaml's, in place of its blocks.")
@click.option("--rack-label", metavar="LABEL", help="The Kubernetes node label that names the rack.")
@click.option("--imex", metavar="NAME", help="Print the nodes_config.cfg of this rack, or of this node's.")
@click.option("--tolerate", multiple=True, metavar="KEY", help="A taint that closes no node.")
@click.option("--fault-condition", multiple=True, metavar="TYPE[=False]", help="A condition that is a fault.")
@click.option("--ignore-condition", multiple=True, metavar="TYPE", help="One that never is.")
def inventory(
    file: str, publish: bool, yes: bool, cordoned: bool, health: bool, imex: str | None, **reading: Any
) -> None:
    """Print the rack.registered events for FILE, one a line; `-` is standard input.

    FILE is Slurm's topology.conf or topology.yaml, or what `scontrol show topology` or
    `kubectl get nodes -o json` prints.
    """
    if imex is not None and (publish or wants_json()):
        raise BadInput("--imex prints a file for IMEX, so it goes with neither --publish nor --json")
    text, labels = read_text(file, most_bytes=DOCUMENT_BYTES), parse_pairs(reading.pop("label"), "--label")
    rules = NodeRules.of_flags(*map(reading.pop, ("fault_condition", "ignore_condition", "tolerate")))
    found = read_inventory(text, file_name(file), labels=labels, rules=rules, **reading)
    _report(found, health)
    if imex is not None:
        click.echo(_imex_nodes(found.racks, imex))
        return
    nodes = sum(len(rack.nodes) for rack in found.racks)
    summary = f"{count(len(found.racks), 'rack')} with {count(nodes, 'node')}"
    if not health:
        found = replace(found, health=())
    if publish:
        plan = plan_registration(found, call(lambda client: client.status(0)).racks, cordoned=cordoned)
        _confirm(plan, yes, can_ask=file != "-")
        send_and_report(plan.events, f"Registered {summary}{', cordoned' * cordoned}")
        return
    note(summary)
    closings = [closing(rack.rack) for rack in found.racks if cordoned]
    # Defaults are spelled out, since a person checks this output before it is published.
    racks = [to_builtins(r) | {"gpus_per_node": r.gpus_per_node, "labels": r.labels} for r in found.racks]
    events = [*racks, *closings, *found.health]
    for result in [events] if wants_json() else events:
        print_json(result)


def _imex_nodes(racks: tuple[RackRegistered, ...], name: str) -> str:
    """It is sorted, as IMEX needs the same file on every node, however each came by the inventory."""
    found = [rack for rack in racks if rack.rack == name] or [rack for rack in racks if name in rack.nodes]
    if not found:
        known = listing([rack.rack for rack in racks])
        raise BadInput(f"--imex: the file has no rack or node called {name!r}; its racks are {known}")
    for node in found[0].nodes:
        if not re.fullmatch(r"[\w.:-]+", node, re.ASCII):
            raise BadInput(f"--imex: IMEX needs host names or addresses, and the node {node!r} is neither")
    return "\n".join(sorted(found[0].nodes))


def _report(found: Inventory, with_health: bool) -> None:
    for each in found.notes:
        note(each)
    by_reason = defaultdict(list)
    for node, reason in found.unplaced.items():
        by_reason[reason].append(node)
    for reason, nodes in by_reason.items():
        note(f"left out {count(len(nodes), 'node')} in no rack ({reason}): {listing(nodes, 100)}")
    if found.health and not with_health:
        nodes = list(dict.fromkeys(event.node or "" for event in found.health))
        note(f"faulty or cordoned in Kubernetes, which --health would carry over: {node_list(nodes)}")
    if found.levels:
        note(f"to keep jobs under few switches: keelrack policy levels={','.join(found.levels)}")


def _confirm(plan: Registration, yes: bool, can_ask: bool) -> None:
    if plan.untouched:
        note(f"registered racks that the file does not name stay as they are: {listing(plan.untouched)}")
    for verb, nodes in (("removes", plan.removed), ("moves to another rack", plan.moved)):
        if nodes:
            note(f"this {verb} {count(len(nodes), 'node')}: {listing(nodes, 100)}")
    if plan.jobs:
        note(f"these jobs would lose nodes, and be repaired as after a failure: {listing(plan.jobs)}")
    if yes or not (plan.removed or plan.moved):
        return
    try:
        agreed = can_ask and sys.stdin is not None and click.confirm("Go on?", err=True)
    except click.Abort:
        click.echo(err=True)
        agreed = False
    if not agreed:
        raise KeelrackError("nothing was published; answer yes, or give --yes")
