"""Keeps a node out for a while: one that keeps failing, or one on which everybody's jobs die."""

from keelrack.core.books.state import Draft
from keelrack.core.books.strikes import witnesses
from keelrack.core.policy import orders
from keelrack.events.schema import Quarantine


def if_flapping(draft: Draft, name: str) -> None:
    """Called when a fault opens on the node."""
    outages_ms = draft.nodes[name].outages_ms
    if 0 < draft.settings.quarantine_failures <= len(outages_ms) and outages_ms[-1] == draft.now_ms:
        _quarantine(draft, name)


def if_to_blame(draft: Draft, nodes: list[str]) -> None:
    """Called when a job has failed there. Nodes that share the evidence equally are all given the doubt."""
    counts = {node: witnesses(draft, node) for node in nodes}
    most = max(counts.values())
    suspects = [node for node, count in counts.items() if count == most]
    enough = draft.settings.quarantine_failures
    if enough and most >= max(2, enough) and len(suspects) == 1:
        _quarantine(draft, suspects[0])


def _quarantine(draft: Draft, name: str) -> None:
    """The cap keeps a noisy monitor, or a fault that all jobs share, from closing the fleet."""
    settings = draft.settings
    cap = max(1, len(draft.nodes) * settings.quarantine_max_percent // 100)
    has_room = len(draft.quarantines) < cap or draft.nodes[name].quarantined_until_ms
    if settings.quarantine_s and settings.quarantine_max_percent and has_room:
        orders.notify(draft, Quarantine(node=name, until_ms=draft.now_ms + 1000 * settings.quarantine_s))
