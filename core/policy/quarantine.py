"""Keeps a flapping node out for a while."""

from keelrack.core.books.state import Draft
from keelrack.core.policy import orders
from keelrack.events.schema import Quarantine


def consider(draft: Draft, name: str) -> None:
    """Called when a fault opens on the node. The cap keeps a noisy monitor from closing the fleet."""
    settings, node = draft.settings, draft.nodes[name]
    flapping = 0 < settings.quarantine_failures <= len(node.outages_ms)
    if not flapping or node.outages_ms[-1] != draft.now_ms or not settings.quarantine_s:
        return
    cap = max(1, len(draft.nodes) * settings.quarantine_max_percent // 100)
    if settings.quarantine_max_percent and (len(draft.quarantines) < cap or node.quarantined_until_ms):
        orders.notify(draft, Quarantine(node=name, until_ms=draft.now_ms + 1000 * settings.quarantine_s))
