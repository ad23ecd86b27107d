"""What the page may ask, and the answer to each question."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import msgspec

from keelrack.events.errors import BadInput
from keelrack.events.schema.reports import Condition
from keelrack.events.words import instant
from keelrack.replay.journal.rebuild import parse_until
from keelrack.replay.stories.story import Subject
from keelrack.replay.stories.timeline import Moment, Recording
from keelrack.workers.dashboard import jobs, nodes
from keelrack.workers.dashboard.feed import Topic, feed, with_links
from keelrack.workers.dashboard.frames import frame
from keelrack.workers.dashboard.links import Kind, Linker
from keelrack.workers.dashboard.search import Search, page_of
from keelrack.workers.dashboard.series import series

_Time = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]


class Showing(NamedTuple):
    """What there is to look at. A live cluster has a present, `now_ms`, that goes on past its last record.

    It is not `ready` until its journal has been read to the end. `current_ms` is the last time at which a
    scheduler was at work and the timeline had all that it had decided.
    """

    timeline: Recording
    title: str
    now_ms: int | None = None
    note: str | None = None
    ready: bool = True
    current_ms: int | None = None

    @property
    def first_ms(self) -> int:
        return self.timeline.first_ms if self.timeline.end.seq else self.last_ms

    @property
    def last_ms(self) -> int:
        return max(self.timeline.end.time_ms, self.now_ms or 0)

    def moment(self, at: str | None) -> Moment:
        """The moment at a record or a time, kept within what is known. With neither, the latest."""
        if at is None:
            return self.timeline.end._replace(time_ms=self.last_ms)
        until = parse_until(at)
        moment = self.timeline.at(until)
        return moment._replace(time_ms=max(moment.time_ms, min(until.time_ms or 0, self.last_ms)))


class PageQuery(msgspec.Struct, frozen=True, kw_only=True):
    """Every parameter of every route. `at` is a record's number or a time, and `q` what Find holds."""

    at: str | None = None
    layout: str | None = None
    kind: Kind | None = None
    name: str = ""
    id: int | None = None
    filter: Literal["all", "incidents"] = "all"
    q: Annotated[str, msgspec.Meta(max_length=300)] = ""
    tab: Literal["racks", "jobs", "nodes", "teams"] = "jobs"
    only: Literal["all", "waiting", "placed", "ended", "failed"] | Condition = "all"
    page: Annotated[int, msgspec.Meta(ge=1)] = 1
    from_ms: _Time = msgspec.field(default=0, name="from")
    to_ms: _Time = msgspec.field(default=0, name="to")


Responder = Callable[[Showing, PageQuery], object]


def span(showing: Showing) -> object:
    timeline, now_ms, current_ms = showing.timeline, showing.now_ms, showing.current_ms
    return {
        "title": showing.title,
        "live": now_ms is not None,
        "ready": showing.ready,
        "note": showing.note,
        "age_ms": None if now_ms is None or current_ms is None else max(0, now_ms - current_ms),
        "first_seq": timeline.start.seq,
        "last_seq": timeline.end.seq,
        "first_ms": showing.first_ms,
        "last_ms": showing.last_ms,
        "last_record_ms": timeline.end.time_ms if timeline.end.seq else None,
    }


def _check(showing: Showing, query: PageQuery) -> object:
    """Refuses a point outside the history, which is more likely a typing error than a wish for its end."""
    point = parse_until(query.at or "")
    seq, time_ms = point.seq, point.time_ms
    first, last = showing.timeline.start.seq, showing.timeline.end.seq
    if seq is not None and not first <= seq <= last:
        raise BadInput(f"there is no record {seq:,}; the history here has records {first + 1:,} to {last:,}")
    if time_ms is not None and not showing.first_ms - 1000 < time_ms <= showing.last_ms:
        raise BadInput(
            f"the history here runs from {instant(showing.first_ms)} to {instant(showing.last_ms)}"
        )
    return None


def _frame(showing: Showing, query: PageQuery) -> object:
    if query.at is not None:
        _check(showing, query)
    return frame(showing.moment(query.at), query.layout)


def _feed(showing: Showing, query: PageQuery) -> object:
    subject = None if query.kind is None or query.kind == "team" else Subject(query.kind, query.name)
    topic = Topic(subject, query.filter == "incidents", query.id if query.kind == "job" else None)
    found, link = feed(showing.timeline, moment := showing.moment(query.at), topic), Linker(moment.state)
    return msgspec.structs.asdict(found) | {"entries": [with_links(each, link) for each in found.entries]}


def _list(showing: Showing, query: PageQuery) -> object:
    """A page of one tab's list, and how much the search finds for each tab."""
    moment, search = showing.moment(query.at), Search(query.q)
    state = moment.state
    found_jobs = jobs.find_jobs(state, search)
    found_nodes = nodes.find_nodes(state, search)
    found_teams = list(jobs.find_teams(moment, search).values())
    pages: dict[str, Callable[[], object]] = {
        "racks": lambda: None,
        "jobs": lambda: jobs.job_page(moment, found_jobs, query.only, query.page),
        "nodes": lambda: nodes.node_page(state, found_nodes, query.only, query.page),
        "teams": lambda: page_of(found_teams, query.page, lambda row: row),
    }
    with_windows = query.tab == "nodes" and query.only in ("all", "maintenance")
    return {
        "counts": {"jobs": len(found_jobs), "nodes": len(found_nodes), "teams": len(found_teams)},
        "page": pages[query.tab](),
        "maintenance": nodes.maintenance(state, search) if with_windows else [],
        "forgotten_ms": jobs.forgotten_before_ms(state) if query.tab == "jobs" else None,
    }


def _facts(showing: Showing, query: PageQuery) -> object:
    """Null where there is no such thing at that moment."""
    moment = showing.moment(query.at)
    if query.kind == "job":
        return jobs.job_facts(moment.state, query.name, query.id)
    if query.kind == "team":
        return jobs.find_teams(moment, Search("")).get(query.name)
    rows = (nodes.node_facts if query.kind == "node" else nodes.rack_facts)(moment.state, query.name)
    windows = nodes.maintenance(moment.state, Search(""), [row["node"] for row in rows])
    return {"nodes": rows, "maintenance": windows} if rows else None


def _series(showing: Showing, query: PageQuery) -> object:
    if query.to_ms < query.from_ms:
        raise BadInput("`to` lies before `from`")
    return series(showing.timeline, query.from_ms, query.to_ms)


QUICK: dict[str, Responder] = {
    "check": _check,
    "frame": _frame,
    "feed": _feed,
    "list": _list,
    "kind": lambda showing, query: Linker(showing.moment(query.at).state).kind_of(query.name),
    "facts": _facts,
    "series": _series,
}
# These run the scheduler ahead, which can take seconds.
SLOW: dict[str, Responder] = {
    "starts": lambda showing, query: jobs.starts(showing.moment(query.at)),
    "advice": lambda showing, query: jobs.advice(showing.moment(query.at), query.name),
}
