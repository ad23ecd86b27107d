"""`keelrack inventory`: racks from a Slurm topology or a Kubernetes node list."""

import sys
from collections import defaultdict

import click
from msgspec import to_builtins
from msgspec.structs import replace

from keelrack.cli.common.calls import call, note, send_and_report
from keelrack.cli.common.connection import connection_options
from keelrack.cli.common.output import json_option, print_json
from keelrack.cli.common.values import parse_pairs
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import limits
from keelrack.events.textfile import DOCUMENT_BYTES, file_name, read_text
from keelrack.events.words import count, listing, node_list
from keelrack.workers.intake.node_signs import NodeRules
from keelrack.workers.intake.racks import NVL72_GPUS_PER_NODE, Inventory
from keelrack.workers.intake.registration import Registration, closing, plan_registration


@click.command()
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
@click.option("--label", "labels", multiple=True, metavar="NAME=VALUE", help="A label for every rack.")
@click.option("--topology", metavar="NAME", help="Which of topology.yaml's, in place of its blocks.")
@click.option("--rack-label", metavar="LABEL", help="The Kubernetes node label that names the rack.")
@click.option("--imex", metavar="NAME", help="Print the nodes_config.cfg of this rack, or of this node's.")
@click.option("--tolerate", multiple=True, metavar="KEY", help="A taint that closes no node.")
@click.option(
    "--fault-condition", multiple=True, metavar="TYPE[=False]", help="A node condition that is a fault."
)
@click.option("--ignore-condition", multiple=True, metavar="TYPE", help="One that never is.")
@json_option
@connection_options
def inventory(
    file: str,
    publish: bool,
    yes: bool,
    cordoned: bool,
    health: bool,
    gpus_per_node: int,
    labels: tuple[str, ...],
    topology: str | None,
    rack_label: str | None,
    imex: str | None,
    tolerate: tuple[str, ...],
    fault_condition: tuple[str, ...],
    ignore_condition: tuple[str, ...],
    as_json: bool,
    endpoint: Endpoint,
) -> None:
    """Print the rack.registered events for FILE, one a line; `-` is standard input.

    FILE is Slurm's topology.conf or topology.yaml, or what `scontrol show topology` or
    `kubectl get nodes -o json` prints.
    """
    from keelrack.workers.intake.imex import nodes_config
    from keelrack.workers.intake.inventory import read_inventory

    if imex is not None and (publish or as_json):
        raise BadInput("--imex prints a file for IMEX, so it goes with neither --publish nor --json")
    found = read_inventory(
        read_text(file, most_bytes=DOCUMENT_BYTES),
        file_name(file),
        gpus_per_node=gpus_per_node,
        labels=parse_pairs(labels, "--label"),
        topology=topology,
        rack_label=rack_label,
        rules=NodeRules.of_flags(fault_condition, ignore_condition, tolerate),
    )
    _report(found, health)
    if imex is not None:
        click.echo(nodes_config(found.racks, imex), nl=False)
        return
    summary = (
        f"{count(len(found.racks), 'rack')} with {count(sum(len(r.nodes) for r in found.racks), 'node')}"
    )
    if not health:
        found = replace(found, health=())
    if publish:
        plan = plan_registration(
            found, call(endpoint, lambda client: client.status(0)).racks, cordoned=cordoned
        )
        _confirm(plan, yes, can_ask=file != "-")
        send_and_report(endpoint, plan.events, f"Registered {summary}{', cordoned' * cordoned}", as_json)
        return
    note(summary)
    closings = [closing(rack.rack) for rack in found.racks if cordoned]
    # Defaults are spelled out, since a person checks this output before it is published.
    racks = [to_builtins(r) | {"gpus_per_node": r.gpus_per_node, "labels": r.labels} for r in found.racks]
    events = [*racks, *closings, *found.health]
    for result in [events] if as_json else events:
        print_json(result)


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
