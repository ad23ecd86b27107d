"""Who goes first. Priority always does; within one priority the setting `order` decides.

Under the fair order a job queues as if it had come somewhat later than it did. That handicap grows with its
owner's recent use and with its estimated work. It is bounded, so a job that has waited long enough is ahead
of every newer one. A job that has waited for a part of its handicap is *ripe*. Ripe jobs go first, and may
have room saved up for them. The others fill gaps, those with the least work first.
"""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from keelrack.core.bits import RackMask
from keelrack.core.books.estimates import estimate_for
from keelrack.core.books.jobs import Owner
from keelrack.core.books.racks import is_large
from keelrack.core.books.state import Account, Books, Review, frozen
from keelrack.core.books.tickets import Demand, Ticket
from keelrack.core.books.use import EVERYONE, UNUSED, faded
from keelrack.core.policy.rules.demand import pool_of

HOUR_MS = 3_600_000
MOST_FOR_USE_MS = 12 * HOUR_MS  # for the team, and as much again for the user
MOST_FOR_WORK_MS = 240 * HOUR_MS
RIPE_AFTER = 0.3  # of the handicap
_HALF_AT_SHARE = 0.2  # an owner with this part of all recent use gets half of the most
_HALF_AT_GPU_S = 64 * 3_600  # so does a job with this much work
_LARGE_DISCOUNT = 16  # on the work of a job of over half a rack: others slip in, but room for it is rare

_Estimate = tuple[int, int, int]
"""Of jobs that are alike: their run time in ms, their work, and the handicap for that work."""


class Turn(Struct, frozen=True, order=True, gc=False):
    """A job's place among those of its priority. Turns sort in the order for filling gaps."""

    work_gpu_s: int
    at_ms: int  # when the job counts as having come
    number: int
    ripe: bool
    estimate_ms: int
    ticket: Ticket
    pool: RackMask  # the racks that it may use
    alike: Demand  # the same for jobs that differ only in their nodes, priorities and teams


class Turns(dict[Ticket, Turn]):
    """The turns at one review. Each is worked out when it is first asked for."""

    def __init__(self, books: Books) -> None:
        self._review = Review(books.review.at_ms, books.review.use)  # a copy, which does not refer back here
        self._books = replace(frozen(books), review=self._review)
        self._fair = books.settings.order == "fair"
        self._weights = weights(books)
        self._everyone = self._used(EVERYONE)
        self._for_use: dict[Owner, int] = {}
        self._estimates: dict[tuple[str | None, int, int | None, int | None], _Estimate] = {}
        self._demands: dict[Demand, tuple[RackMask, Demand]] = {}
        self._alike: dict[Demand, tuple[RackMask, Demand]] = {}  # one object for each, to compare quickly

    def __missing__(self, ticket: Ticket) -> Turn:
        demand, user = ticket.line.demand, ticket.line.user
        key = user, demand.nodes, demand.gpus, ticket.limit_s
        if (estimate := self._estimates.get(key)) is None:
            estimate = self._estimates[key] = self._estimate(*key)
        estimate_ms, work, handicap_ms = estimate
        if self._fair and not demand.interrupted:  # which has waited its turn once already
            handicap_ms += self._handicap_for_use((demand.team, user))
            at_ms = ticket.since_ms + handicap_ms
            ripe = self._review.at_ms - ticket.since_ms >= RIPE_AFTER * handicap_ms
        else:
            work, at_ms, ripe = 0, 0, True
        if (where := self._demands.get(demand)) is None:
            where = self._demands[demand] = self._where(demand)
        pool, alike = where
        turn = self[ticket] = Turn(work, at_ms, ticket.number, ripe, estimate_ms, ticket, pool, alike)
        return turn

    def _estimate(self, user: str | None, nodes: int, gpus: int | None, limit_s: int | None) -> _Estimate:
        estimate_s = estimate_for(self._review, user, nodes, gpus, limit_s)
        work = work_gpu_s(self._books, nodes, gpus, estimate_s)
        return 1000 * estimate_s, work, MOST_FOR_WORK_MS * work // (work + _HALF_AT_GPU_S)

    def _where(self, demand: Demand) -> tuple[RackMask, Demand]:
        """A larger job is no easier to place, unless it is sliced otherwise or its size gives it rights."""
        books, pool = self._books, pool_of(self._books, demand)
        odd_slices = (demand.slice_size or books.settings.slice_size) < demand.nodes < len(books.by_size)
        alike = replace(demand, priority=0, team="", nodes=demand.nodes * (demand.interrupted or odd_slices))
        if (shared := self._alike.get(alike)) is None:
            shared = self._alike[alike] = pool_of(books, alike), alike
        return shared if shared[0] == pool else (pool, demand)

    def _handicap_for_use(self, owner: Owner) -> int:
        if (known := self._for_use.get(owner)) is None:
            (team, user), everyone = owner, self._everyone or 1
            of_team = self._used(("team", team)) / everyone / self._weights.get(team, 1)
            of_user = of_team if user is None else self._used(("user", user)) / everyone
            part = of_team / (of_team + _HALF_AT_SHARE) + of_user / (of_user + _HALF_AT_SHARE)
            known = self._for_use[owner] = int(MOST_FOR_USE_MS * part)
        return known

    def _used(self, account: Account) -> float:
        return faded(self._review.use.get(account, UNUSED), self._review.at_ms).gpu_s


def order_of(books: Books) -> Turns:
    """It is kept with the review and the settings. All else that it reads brings a review if it changes."""
    kept: dict[Any, Turns] = books.review.__dict__
    if (order := kept.get(books.settings)) is None:
        order = kept[books.settings] = Turns(books)
    return order


def work_gpu_s(books: Books, nodes: int, gpus: int | None, estimate_s: int) -> int:
    large = gpus is None and is_large(nodes, books.largest_rack)
    return 1 + (gpus or nodes * books.largest_node) * estimate_s // (_LARGE_DISCOUNT if large else 1)


def weights(books: Books) -> dict[str, float]:
    """A team's share weighs 1, except that teams with quotas divide theirs as the quotas do."""
    quotas = {name: team.quota_gpus for name, team in books.teams.items() if team.quota_gpus}
    total = sum(quotas.values())
    return {name: quota * len(quotas) / total for name, quota in quotas.items()}
