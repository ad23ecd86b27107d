"""Planned maintenance. A window passes through stages as time goes by, and its nodes follow."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from keelrack.core.bits import EVERYWHERE
from keelrack.core.books.job_ledger import catch_up, note_drains
from keelrack.core.books.rack_ledger import put_node
from keelrack.core.books.racks import Node, Stage
from keelrack.core.books.state import Books, Draft, Timer, Window, due
from keelrack.events.schema import MaintenanceBegan, MaintenanceEnded, MaintenancePlanned, to_ms

NEAR_MS = 2 * 3_600_000  # this long before the start, its nodes begin to drain


def plan(draft: Draft, event: MaintenancePlanned) -> None:
    """A window of the same name is replaced."""
    nodes = (event.node,) if event.node else draft.rack_named(event.rack or "").nodes
    ends_ms = None if event.ends is None else to_ms(event.ends)
    put_windows(draft, {event.name: Window(event.node, event.rack, nodes, to_ms(event.starts), ends_ms)})


def follow_time(draft: Draft) -> None:
    if times := due(draft.window_times, draft.now_ms):
        catch_up(draft)
        put_windows(draft, {name: draft.windows[name] for _, name in times})


def follow_rack(draft: Draft, rack: str, joining: Sequence[str], was: str | None) -> None:
    """Nodes that join a rack share its maintenance, and a node that was forgotten gets its own back."""
    changed: dict[str, Window] = {}
    new = set(joining)
    for name, window in sorted(draft.windows.items()):
        if window.rack is not None and window.rack in (rack, was):
            changed[name] = replace(window, rack=rack, nodes=tuple(dict.fromkeys((*window.nodes, *joining))))
        elif not new.isdisjoint(window.nodes):
            changed[name] = window
    if changed:
        put_windows(draft, changed)


def put_windows(draft: Draft, windows: Mapping[str, Window | None]) -> None:
    """Store each window at the stage that it has reached, or forget it.

    A whole cluster's windows can start together, so each rack is written once, or a few times.
    """
    covering: dict[str, list[str]] = {}  # by node that any of them had or has: those that have it now
    for name, window in windows.items():
        old, new = draft.windows.get(name), window and _staged(window, draft.now_ms)
        draft.window_times = draft.window_times.replace(next_stage(name, old), next_stage(name, new))
        _tell(draft, name, old, new)
        if old is not None:
            draft.windows = draft.windows.delete(name)
            covering |= {each: [] for each in old.nodes if each not in covering}
        if new is not None:
            draft.windows = draft.windows.set(name, new)
            for each in new.nodes:
                covering.setdefault(each, []).append(name)
    alike: dict[tuple[Node, tuple[str, ...]], list[str]] = {}
    for each, names in covering.items():
        if (node := draft.nodes.get(each)) is not None:
            alike.setdefault((node, tuple(names)), []).append(each)
    for (node, changed), nodes in alike.items():
        others = (name for name in node.windows if name not in windows)
        put_node(draft, _under(draft, node, tuple(sorted([*others, *changed]))), *nodes)
    for number in sorted({node.rack for node, _ in alike}):
        note_drains(draft, draft.racks[number])
    draft.open(EVERYWHERE)


def _tell(draft: Draft, name: str, old: Window | None, new: Window | None) -> None:
    was, now = (each if each and each.stage == "begun" else None for each in (old, new))
    if was and not now:
        draft.decisions.append(MaintenanceEnded(name=name, node=was.node, rack=was.rack))
    elif now and not was:
        draft.decisions.append(MaintenanceBegan(name=name, node=now.node, rack=now.rack))


def _under(books: Books, node: Node, names: tuple[str, ...]) -> Node:
    """The node with these windows, of which the first to start counts."""
    first = min(map(books.windows.__getitem__, names), key=lambda window: window.starts_ms, default=None)
    stage, closes_ms = (first.stage, first.starts_ms) if first else (None, None)
    since_ms = node.since_ms if (stage == "begun") == (node.stage == "begun") else books.now_ms
    return replace(node, windows=names, stage=stage, closes_ms=closes_ms, since_ms=since_ms)


def _staged(window: Window, now_ms: int) -> Window | None:
    if window.ends_ms is not None and window.ends_ms <= now_ms:
        return None
    left_ms = window.starts_ms - now_ms
    stage: Stage = "begun" if left_ms <= 0 else "near" if left_ms <= NEAR_MS else "planned"
    return replace(window, stage=stage)


def next_stage(name: str, window: Window | None) -> Timer | None:
    if window is None:
        return None
    at_ms = {"planned": window.starts_ms - NEAR_MS, "near": window.starts_ms, "begun": window.ends_ms}
    due_ms = at_ms[window.stage]
    return None if due_ms is None else (due_ms, name)


def begun_on(books: Books, node: str) -> str | None:
    """The name of the maintenance that the node is in."""
    return next((name for name in books.nodes[node].windows if books.windows[name].stage == "begun"), None)
