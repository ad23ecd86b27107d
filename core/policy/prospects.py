"""Cheap bounds that spare most waiting jobs a real attempt. They pass wherever an attempt could succeed."""

from itertools import islice

from keelrack.core.bits import members
from keelrack.core.books.job_ledger import line_of
from keelrack.core.books.jobs import Job, Rank
from keelrack.core.books.racks import FIRM, SOFT, Rack
from keelrack.core.books.state import EVERYWHERE, Books
from keelrack.core.policy.demand import sizes_of
from keelrack.core.policy.seeker import Seeker

_BACKFILL_DEPTH = 64  # jobs of one shape looked through for one that is short enough
_FEW_RACKS = 64
_ANY_PRIORITY = 2**63

# The most that a rack could give: nodes with its spares, nodes without them, and GPUs of a shared node.
_Offer = tuple[int, int, int]


class Prospects:
    """What the opened racks could give. A job that did not fit before needs one of them to fit now."""

    def __init__(self, books: Books, opened: int) -> None:
        self._books, self._opened = books, opened
        self._unbounded = opened == EVERYWHERE or opened.bit_count() > _FEW_RACKS
        self._by_priority: dict[int, dict[_Offer, int]] = {}  # the racks that make each offer

    def renew(self) -> None:
        """For when a job has taken some of the room."""
        self._by_priority.clear()

    def promising(self, job: Job) -> int:
        """The opened racks that might have room for one of the job's slices."""
        if self._unbounded:
            return self._opened
        spec, nodes = job.spec, self._narrowest(job)
        racks = job.held_racks() & self._opened if job.held else 0
        priority = _ANY_PRIORITY if spec.team in self._books.teams else spec.priority
        for (with_spares, without, gpus), offering in self._offers(priority).items():
            if (with_spares if spec.preemptible else without) >= nodes or (spec.gpus and gpus >= spec.gpus):
                racks |= offering
        return racks

    def worth_trying(self, seeker: Seeker, promising: int) -> int:
        """Where to try, if holds leave it enough. A job of one slice needs no rack but a promising one."""
        books, spec = self._books, seeker.job.spec
        promising &= seeker.pool
        if (books.reservers or books.claimants) and not self._unbounded:
            for number in members(promising):
                rack = books.racks[number]
                nodes = seeker.open_nodes(rack)[0] & ~(0 if spec.gpus else rack.firm)
                if nodes.bit_count() < self._narrowest(seeker.job):
                    promising ^= 1 << number
        if promising and sizes_of(books, spec, seeker.pool)[0][0] < spec.nodes:
            return EVERYWHERE
        return promising

    def _narrowest(self, job: Job) -> int:
        size = job.spec.slice_size or self._books.settings.slice_size
        return job.spec.nodes % size or size

    def _offers(self, priority: int) -> dict[_Offer, int]:
        if (offers := self._by_priority.get(priority)) is None:
            offers = self._by_priority[priority] = {}
            for number in members(self._opened):
                rack = self._books.racks[number]
                nodes, gpus = _clearable(rack, priority)
                for held in rack.holds:
                    if held.claim and self._books.jobs[held.job].paid_for_room:
                        nodes &= ~held.nodes
                offer = nodes.bit_count(), min(nodes.bit_count(), rack.room), gpus
                offers[offer] = offers.get(offer, 0) | 1 << number
        return offers


def could_clear(seeker: Seeker, rack: Rack, size: int) -> bool:
    """Whether a survey might find `size` nodes of the rack that need no move."""
    if seeker.recalls or seeker.guaranteed or seeker.doomed or seeker.job.held:
        return (rack.usable & ~rack.firm).bit_count() >= size
    return _clearable(rack, seeker.job.spec.priority)[0].bit_count() >= size


def _clearable(rack: Rack, priority: int) -> tuple[int, int]:
    """The nodes, and the most GPUs of a shared one, that a job could clear by its priority."""
    if not rack.vacating and (rack.lowest_priority is None or rack.lowest_priority >= priority):
        return rack.usable & ~rack.occupied, (rack.gaps.bit_length() - 1) // 2
    stuck, shared = 0, dict[int, int]()
    for stay in rack.stays:
        if stay.kind == FIRM or (stay.kind == SOFT and (stay.young or stay.priority >= priority)):
            stuck |= stay.nodes
            if stay.gpus:
                shared[stay.nodes] = shared.get(stay.nodes, 0) + stay.gpus.bit_count()
    return rack.usable & ~stuck, rack.gpus - min(shared.values(), default=rack.gpus)


def ends_in_time(books: Books, limit_s: int | None) -> bool:
    """Whether a job with this limit would be off some reservation's nodes before they are due."""
    return limit_s is not None and 1000 * limit_s <= _window_ms(books)


def short_enough(books: Books, job: Job) -> Rank | None:
    """A later job of this shape that would end in time, where this one would not."""
    if job.spec.preemptible or (window_ms := _window_ms(books)) <= 0 or ends_in_time(books, job.rank[3]):
        return None
    line = islice(line_of(books, job), _BACKFILL_DEPTH)
    return next((rank for rank in line if rank[3] is not None and 1000 * rank[3] <= window_ms), None)


def _window_ms(books: Books) -> int:
    holds = [books.jobs[rank[2]].hold for rank in books.reservers]
    return max([hold.start_by_ms or 0 for hold in holds if hold], default=0) - books.now_ms
