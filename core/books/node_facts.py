"""What events about racks and nodes mean for the books."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec.structs import replace

from keelrack.core.bits import EVERYWHERE, RackMask, bit
from keelrack.core.books import strikes, windows
from keelrack.core.books.job_ledger import change_job, lifted, note_drains
from keelrack.core.books.jobs import Job, Leaving
from keelrack.core.books.rack_ledger import enter_node, open_rack, put_node, put_rack, reshape_rack
from keelrack.core.books.racks import LEAVING, Cordon, Node, Rack, summarised
from keelrack.core.books.state import Books, Draft, due
from keelrack.events.schema import NodeCordoned, NodeSuspected, NodeUncordoned, RackRegistered, Slice, limits
from keelrack.events.schema.reports import Suspicion

_Closable = TypeVar("_Closable", Node, Rack)


def former_name(books: Books, event: RackRegistered) -> str | None:
    """The rack that this registration only gives a new name."""
    if not event.nodes or (first := books.nodes.get(event.nodes[0])) is None:
        return None
    old = books.racks[first.rack]
    name_is_free = event.rack not in books.rack_numbers or not books.rack_named(event.rack).nodes
    same = old.gpus == event.gpus_per_node and set(old.nodes) == set(event.nodes)
    return old.name if name_is_free and same else None


def register(draft: Draft, event: RackRegistered, was: str | None) -> None:
    """`was` is the rack's former name, if it is only being renamed."""
    known = event.rack in draft.rack_numbers
    rack = draft.rack_named(event.rack) if known else open_rack(draft, event.rack)
    if (rack.nodes, rack.gpus, rack.labels) == (event.nodes, event.gpus_per_node, event.labels):
        return
    named = set(event.nodes)
    gone = [name for name in rack.nodes if name not in named]
    joining = [name for name in event.nodes if name not in rack.bits]
    taken_over = [name for name in joining if name in draft.nodes]
    donors = [draft.racks[number] for number in sorted({draft.nodes[name].rack for name in taken_over})]
    for name in gone + ([] if was else taken_over):
        _lose(draft, name)
        strikes.forget(draft, name)

    concerned = [stay.job for each in (rack, *donors) for stay in each.stays]
    concerned += [held.job for each in (rack, *donors) for held in each.holds]
    if len(joining) > len(taken_over):
        concerned += _jobs_naming(draft, set(joining))
    with lifted(draft, concerned) as jobs:
        if was is not None:
            jobs[:] = [_renamed(job, was, rack.name) for job in jobs]
            (old,) = donors
            closed = cordoned(rack, old.cordon, old.cordon_reason, old.drain_by_ms)
            draft.racks = draft.racks.set(rack.number, closed)
        for name in gone:
            enter_node(draft, name, None)
        for name in joining:
            enter_node(draft, name, replace(draft.nodes.get(name, Node(0)), rack=rack.number))
        for donor in donors:
            rest = tuple(name for name in donor.nodes if name not in named)
            reshape_rack(draft, draft.racks[donor.number], rest, donor.gpus, donor.labels)
        reshape_rack(draft, draft.racks[rack.number], event.nodes, event.gpus_per_node, event.labels)
    note_drains(draft, draft.racks[rack.number])
    if draft.windows:
        windows.follow_rack(draft, rack.name, joining, was)
    draft.open(EVERYWHERE)


def _renamed(job: Job, was: str, name: str) -> Job:
    def one(part: Slice) -> Slice:
        return replace(part, rack=name) if part.rack == was else part

    hold = job.hold
    if hold is not None:
        moves = tuple(replace(move, to=one(move.to)) for move in hold.moves)
        hold = replace(hold, slices=tuple(map(one, hold.slices)), moves=moves)
    leaving = tuple(Leaving(left.generation, tuple(map(one, left.slices))) for left in job.leaving)
    return replace(job, layout=tuple(map(one, job.layout)), leaving=leaving, hold=hold)


def _jobs_naming(draft: Draft, nodes: set[str]) -> Iterator[str]:
    """A forgotten node may return while a job still has it in its layout, or is yet to leave it."""
    ordered = (*draft.timers, *draft.retries) if draft.open_commands else ()
    for job in draft.jobs_in((*draft.troubled, *ordered)):
        if (job.lost or job.leaving) and not nodes.isdisjoint(job.nodes + job.nodes_being_left):
            yield job.name


def suspect(draft: Draft, event: NodeSuspected) -> None:
    node = draft.nodes[event.node]
    if event.fault in node.faults:
        return
    since_ms = next((each.since_ms for each in node.suspicions if each.fault == event.fault), draft.now_ms)
    reason = event.reason[: limits.REASON_CHARS]
    new = Suspicion(event.fault, since_ms, reason, event.kind, event.source, event.report_id)
    put_node(draft, replace(node, suspicions=(*_cleared(node, event.fault).suspicions, new)), event.node)


def _cleared(node: Node, fault: str) -> Node:
    return replace(node, suspicions=tuple(each for each in node.suspicions if fault not in (each.fault, "*")))


def open_fault(draft: Draft, name: str, fault: str, reason: str) -> None:
    node = _cleared(draft.nodes[name], fault)
    if fault in node.faults:
        return
    outages = node.outages_ms
    if not node.faults:
        settings = draft.settings
        recent = [at for at in outages if at > draft.now_ms - 1000 * settings.quarantine_window_s]
        node = replace(node, since_ms=draft.now_ms)
        if node.stage != "begun":  # a reboot during maintenance says nothing against the node
            outages = (*recent, draft.now_ms)[-max(1, settings.quarantine_failures) :]
    reason = reason[: limits.REASON_CHARS] or node.fault_reason
    node = replace(node, faults=(*node.faults, fault), outages_ms=outages, fault_reason=reason)
    put_node(draft, node, name)
    _lose(draft, name)


def close_fault(draft: Draft, name: str, fault: str) -> None:
    old = draft.nodes[name]
    faults = () if fault == "*" else tuple(each for each in old.faults if each != fault)
    if (node := replace(_cleared(old, fault), faults=faults)) != old:
        recovered = old.faults and not faults
        put_node(draft, replace(node, fault_reason="", since_ms=draft.now_ms) if recovered else node, name)
        if not faults:
            draft.open(bit(RackMask, node.rack))


def set_cordon(draft: Draft, event: NodeCordoned | NodeUncordoned) -> None:
    if event.node is not None:
        node = _following(draft, old := draft.nodes[event.node], event)
        if not node.faults and bool(node.cordon) != bool(old.cordon):
            node = replace(node, since_ms=draft.now_ms)
        if node.cordon is None and node.quarantined_until_ms is not None:
            node = replace(node, quarantined_until_ms=None, outages_ms=())
        put_node(draft, node, event.node)
        number = node.rack
    else:
        rack = draft.rack_named(event.rack or "")
        put_rack(draft, rack, summarised(_following(draft, rack, event), rack.stays))
        number = rack.number
    note_drains(draft, draft.racks[number])
    draft.open(bit(RackMask, number))


def _following(draft: Draft, old: _Closable, event: NodeCordoned | NodeUncordoned) -> _Closable:
    """Only an uncordon ends a drain, or gives it more time."""
    if isinstance(event, NodeUncordoned):
        return cordoned(old, None, "", None)
    reason = event.reason[: limits.REASON_CHARS]
    by_ms = None if event.deadline_s is None else draft.now_ms + 1000 * event.deadline_s
    if old.cordon != "drain" or draft.before_policy_3:  # back then, the latest event counted
        return cordoned(old, "drain" if event.drain else "cordon", reason, by_ms)
    by_ms = min([each for each in (old.drain_by_ms, by_ms) if each is not None], default=None)
    return cordoned(old, "drain", (event.drain and reason) or old.cordon_reason, by_ms)


def cordoned(old: _Closable, cordon: Cordon | None, reason: str, by_ms: int | None) -> _Closable:
    return replace(old, cordon=cordon, cordon_reason=reason, drain_by_ms=by_ms)


def end_quarantines(draft: Draft) -> None:
    for at_ms, name in due(draft.quarantines, draft.now_ms):
        put_node(draft, replace(draft.nodes[name], quarantined_until_ms=None, since_ms=at_ms), name)
        draft.open(bit(RackMask, draft.nodes[name].rack))


def _lose(draft: Draft, name: str) -> None:
    """The ranks on this node are dead, and stay so even if it comes back, until a command restarts them."""
    rack = draft.racks[draft.nodes[name].rack]
    for stay in rack.stays:
        if stay.kind != LEAVING and stay.nodes & rack.bits[name]:
            job = draft.jobs[stay.job]
            if all(node != name for node, _ in job.lost):
                lost = *job.lost, (name, draft.now_ms)
                trouble = replace(job.trouble, lost=lost, failing_ms=None, rank=None, cause=None)
                exit_code = job.exit_code if job.outcome else None  # a crash is put down to the node
                change_job(draft, job, trouble=trouble, exit_code=exit_code)
