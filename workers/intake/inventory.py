"""Tells the kinds of inventory file apart by their content, and checks the racks that come out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from keelrack.events.codec import decode_event, encode
from keelrack.events.errors import BadInput
from keelrack.events.textfile import located
from keelrack.events.words import listing
from keelrack.workers.intake.documents import fold_keys, json_documents, json_start, yaml_documents
from keelrack.workers.intake.kubernetes_nodes import (
    DOMAIN_LABELS,
    KubernetesNode,
    group_into_racks,
    read_node,
)
from keelrack.workers.intake.node_signs import NodeRules
from keelrack.workers.intake.racks import NVL72_GPUS_PER_NODE, Inventory
from keelrack.workers.intake.slurm_conf import FIRST_KEY, read_topology_conf
from keelrack.workers.intake.slurm_topology import racks_of
from keelrack.workers.intake.slurm_yaml import read_topology_yaml

_EXPECTED = "Slurm's topology.conf or topology.yaml, `scontrol show topology`, or `kubectl get nodes -o json`"
_YAML_KEY = re.compile(r"^[ \t-]*+\{?[ \t]*+(?:topology|apiVersion|items)[ \t]*:", re.I | re.MULTILINE)


def read_inventory(
    text: str,
    name: str,
    *,
    gpus_per_node: int = NVL72_GPUS_PER_NODE,
    labels: Mapping[str, str] | None = None,
    topology: str | None = None,
    rack_label: str | None = None,
    rules: NodeRules | None = None,
) -> Inventory:
    """`name` is what messages call the file, and `labels` go on every rack. A bad file raises BadInput."""
    if _YAML_KEY.search(text):
        items = list(_items(yaml_documents(text, name), name))
    elif json_start(text) is not None:
        items = list(_items([each for _, each in json_documents(text, name)], name))
    elif FIRST_KEY.search(text):
        items = None
    else:
        raise BadInput(f"{name}: {'not an inventory' if text.strip() else 'empty'}; expected {_EXPECTED}")
    if items is None:
        inventory = racks_of(read_topology_conf(text, name), gpus_per_node)
    elif any(isinstance(item, dict) and "topology" in fold_keys(item) for item in items):
        inventory = racks_of(read_topology_yaml(items, name, topology), gpus_per_node)
    else:
        domain_labels = (rack_label,) if rack_label else DOMAIN_LABELS
        inventory = _read_nodes(items, name, domain_labels, gpus_per_node, rules)
    if not inventory.racks:
        why = next((f": its nodes are {why}" for why in inventory.unplaced.values()), "")
        raise BadInput(f"{name}: no block or switch holds a node, and so there are no racks{why}")
    racks = tuple(replace(rack, labels={**rack.labels, **(labels or {})}) for rack in inventory.racks)
    for rack in racks:
        try:
            decode_event(encode(rack))
        except (BadInput, UnicodeError) as error:
            raise BadInput(f"{name}: rack {rack.rack[:140]!r}: {error}") from None
    return replace(inventory, racks=racks)


def _items(documents: Sequence[Any], name: str) -> Iterator[Any]:
    for document in documents:
        items = document.get("items", [document]) if isinstance(document, dict) else document
        if not isinstance(items, list):
            raise BadInput(f"{name}: not an inventory; expected {_EXPECTED}")
        yield from items


def _read_nodes(
    items: Sequence[Any], name: str, labels: Sequence[str], gpus_per_node: int, rules: NodeRules | None
) -> Inventory:
    nodes: dict[str, KubernetesNode] = {}
    for index, item in enumerate(items, 1):
        with located(f"{name}, item {index}"):
            node = read_node(item, labels, rules)
            if nodes.setdefault(node.name, node) != node:
                raise BadInput(f"node {node.name!r} is listed twice, and differently")
    if not nodes:
        raise BadInput(f"{name}: the list has no nodes, and so no racks")
    inventory = group_into_racks(nodes.values(), gpus_per_node)
    if not inventory.racks:
        raise BadInput(
            f"{name}: no racks: none of its nodes ({listing(list(nodes), 5)}) has an NVLink-domain label "
            f"such as {labels[0]}; name yours with --rack-label"
        )
    return inventory
