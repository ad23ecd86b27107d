"""Chooses among the ways to start a waiting job: idle nodes, then preemption or defrag."""

from keelrack.core.bits import at_least
from keelrack.core.books.decisions import gpus_in
from keelrack.core.policy import defrag, preemption, quotas
from keelrack.core.policy.costs import better_moment
from keelrack.core.policy.demand import sizes_of
from keelrack.core.policy.placement import fit
from keelrack.core.policy.seeker import Seeker
from keelrack.events.schema import Hold, Move, Slice


def idle_layout(seeker: Seeker) -> tuple[Slice, ...] | None:
    """Where the job can start at once."""
    books, job = seeker.books, seeker.job
    sizes = sizes_of(books, job.spec, seeker.pool)
    layout = fit(seeker, sizes, seeker.pool)
    if layout is None or (books.teams and quotas.obstacle(books, job, gpus_in(books, layout))):
        return None
    if books.by_lowest_priority and len(layout) == 1 and _had_better_preempt(seeker, layout[0]):
        return None
    return layout


def _had_better_preempt(seeker: Seeker, part: Slice) -> bool:
    """Whether a small firm job would break into a whole rack only because preemptible work fills the rest.

    While more such work waits, it will use the whole rack instead, so no capacity is lost.
    """
    books, spec = seeker.books, seeker.job.spec
    rack = books.rack_named(part.rack)
    if spec.preemptible or rack.firm or 2 * spec.nodes > len(rack.nodes):
        return False
    if not any(books.jobs[rank[2]].spec.preemptible for rank in books.heads):
        return False
    begun = seeker.pool & ~at_least(books.by_room, rack.room)
    elsewhere = preemption.make_room(seeker, ((spec.nodes, 1),), begun)
    seeker.reset()
    return elsewhere is not None and books.rack_named(elsewhere[0].rack).firm != 0


def claim_for(seeker: Seeker, may_move: bool) -> Hold | None:
    """The room that can be made for the job, or None. Its victims are then `seeker.doomed`."""
    books, job = seeker.books, seeker.job
    sizes = sizes_of(books, job.spec, seeker.pool)
    may_move = may_move and books.settings.defrag and job.spec.nodes <= defrag.most_to_gain(seeker)
    ripe_ms = job.queued_ms + 1000 * books.settings.defrag_after_s
    moves: tuple[Move, ...] = ()
    layout = preemption.make_room(seeker, sizes, seeker.pool)
    if may_move and layout is None and seeker.of_age(ripe_ms):
        seeker.backfills = False  # moved jobs would stay on the reserved nodes
        layout, moves = defrag.plan(seeker, sizes, seeker.pool) or (None, ())
    elif may_move and seeker.doomed and ripe_ms <= books.now_ms and job.spec.nodes <= books.idle_nodes:
        layout, moves = _without_stops(seeker) or (layout, ())
    if layout is None or quotas.obstacle(books, job, gpus_in(books, layout)):
        return None
    disturbed = [*seeker.doomed.values(), *(books.jobs[name] for name in {move.job for move in moves})]
    most_wait_ms = 0 if job.issued and not job.spec.preemptible else 1000 * books.settings.checkpoint_wait_s
    not_before_ms = better_moment(disturbed, gpus_in(books, layout), books.now_ms, most_wait_ms)
    return Hold(job=job.name, kind="claim", slices=layout, moves=moves, not_before_ms=not_before_ms)


def _without_stops(seeker: Seeker) -> defrag.Room | None:
    """Where the victims can be moved instead, nobody loses a place."""
    books = seeker.books
    if not all(victim.movable(books.settings) for victim in seeker.doomed.values()):
        return None
    gentle = Seeker(books, seeker.job)
    gentle.stops = gentle.backfills = False
    room = defrag.plan(gentle, sizes_of(books, seeker.job.spec, seeker.pool), seeker.pool)
    if room is None or not all(books.jobs[move.job].spec.preemptible for move in room[1]):
        return None
    seeker.reset()
    return room
