"""What events about racks and nodes mean for the books."""

from msgspec.structs import replace

from keelrack.core.books.job_ledger import lifted, put_job
from keelrack.core.books.rack_ledger import enter_node, open_rack, put_node, put_rack, reshape_rack
from keelrack.core.books.racks import LEAVING, Cordon, Node, Rack, summarised
from keelrack.core.books.state import EVERYWHERE, Draft
from keelrack.core.books.tenancy import on_draining_node
from keelrack.events.schema import NodeCordoned, NodeUncordoned, RackRegistered, limits


def register(draft: Draft, event: RackRegistered) -> None:
    known = event.rack in draft.rack_numbers
    rack = draft.rack_named(event.rack) if known else open_rack(draft, event.rack)
    if (rack.nodes, rack.gpus, rack.labels) == (event.nodes, event.gpus_per_node, event.labels):
        return
    named = set(event.nodes)
    gone = [name for name in rack.nodes if name not in named]
    joining = [name for name in event.nodes if name not in rack.bits]
    taken_over = [name for name in joining if name in draft.nodes]
    donors = [draft.racks[number] for number in sorted({draft.nodes[name].rack for name in taken_over})]
    for name in gone + taken_over:
        _lose(draft, name)

    concerned = [stay.job for each in (rack, *donors) for stay in each.stays]
    concerned += [held.job for each in (rack, *donors) for held in each.holds]
    if len(joining) > len(taken_over):
        concerned += _jobs_naming(draft, set(joining))
    with lifted(draft, concerned):
        for name in gone:
            enter_node(draft, name, None)
        for name in joining:
            enter_node(draft, name, replace(draft.nodes.get(name, Node(0)), rack=rack.number))
        for donor in donors:
            rest = tuple(name for name in donor.nodes if name not in named)
            reshape_rack(draft, draft.racks[donor.number], rest, donor.gpus, donor.labels)
        reshape_rack(draft, draft.racks[rack.number], event.nodes, event.gpus_per_node, event.labels)
    _note_drains(draft, draft.racks[rack.number])
    draft.opened = EVERYWHERE


def _jobs_naming(draft: Draft, nodes: set[str]) -> list[str]:
    """A forgotten node may return while a job still has it in its layout, or is yet to leave it."""
    suspects = [rank[2] for rank in draft.troubled]
    if draft.open_commands:
        suspects += [name for _, name in (*draft.timers, *draft.retries)]
    return [
        job.name
        for job in map(draft.jobs.__getitem__, suspects)
        if (job.lost or job.leaving)
        and any(
            not nodes.isdisjoint(part.nodes)
            for parts in (job.layout, *(left.slices for left in job.leaving))
            for part in parts
        )
    ]


def open_fault(draft: Draft, name: str, fault: str) -> None:
    node = draft.nodes[name]
    if fault in node.faults:
        return
    outages = node.outages_ms
    if not node.faults:
        settings = draft.settings
        recent = [at for at in outages if at > draft.now_ms - 1000 * settings.quarantine_window_s]
        outages = (*recent, draft.now_ms)[-max(1, settings.quarantine_failures) :]
    put_node(draft, name, replace(node, faults=(*node.faults, fault), outages_ms=outages))
    _lose(draft, name)


def close_fault(draft: Draft, name: str, fault: str) -> None:
    node = draft.nodes[name]
    faults = () if fault == "*" else tuple(each for each in node.faults if each != fault)
    if faults != node.faults:
        put_node(draft, name, replace(node, faults=faults))
        draft.opened |= 0 if faults else 1 << node.rack


def set_cordon(draft: Draft, event: NodeCordoned | NodeUncordoned) -> None:
    cordon: Cordon | None = None
    reason = ""
    if isinstance(event, NodeCordoned):
        cordon, reason = "drain" if event.drain else "cordon", event.reason[: limits.REASON_CHARS]
    if event.node is not None:
        node = replace(draft.nodes[event.node], cordon=cordon, cordon_reason=reason)
        if cordon is None and node.quarantined_until_ms is not None:
            node = replace(node, quarantined_until_ms=None, outages_ms=())
        put_node(draft, event.node, node)
        number = node.rack
    else:
        assert event.rack is not None
        rack = draft.rack_named(event.rack)
        put_rack(draft, rack, summarised(replace(rack, cordon=cordon, cordon_reason=reason), rack.stays))
        number = rack.number
    _note_drains(draft, draft.racks[number])
    draft.opened = EVERYWHERE


def end_quarantines(draft: Draft) -> None:
    while (first := draft.quarantines.first()) is not None and first[0] <= draft.now_ms:
        put_node(draft, first[1], replace(draft.nodes[first[1]], quarantined_until_ms=None))
        draft.opened = EVERYWHERE


def _lose(draft: Draft, name: str) -> None:
    """The ranks on this node are dead, and stay so even if it comes back, until a command restarts them."""
    rack = draft.racks[draft.nodes[name].rack]
    for stay in rack.stays:
        if stay.kind != LEAVING and stay.nodes & rack.bits[name]:
            job = draft.jobs[stay.job]
            if all(node != name for node, _ in job.lost):
                put_job(draft, job, replace(job, lost=(*job.lost, (name, draft.now_ms)), failing_ms=None))


def _note_drains(draft: Draft, rack: Rack) -> None:
    for stay in rack.stays:
        job = draft.jobs[stay.job]
        if job.draining != on_draining_node(draft, job):
            put_job(draft, job, replace(job, draining=not job.draining))
