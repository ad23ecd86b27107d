"""What changed between two moments of a journal: settings, totals, racks, nodes, jobs and teams."""

from collections import Counter
from collections.abc import Mapping
from typing import Generic, TypeVar

from msgspec import Struct, structs

from keelrack.core.queries import views
from keelrack.events.errors import BadInput
from keelrack.events.schema import JobEnded, format_time, type_of
from keelrack.events.schema.limits import CLUSTER_JOBS
from keelrack.events.schema.reports import JobStatus, NodeStatus, Status, TeamStatus
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import Until, is_since, states

T = TypeVar("T")


class Changed(Struct, Generic[T], frozen=True):
    """`before` is null for what is new, and `after` for what is gone."""

    name: str
    before: T | None
    after: T | None


class Point(Struct, frozen=True):
    """The moment after record `seq`."""

    seq: int
    time: str


class RackFacts(Struct, frozen=True):
    nodes: tuple[str, ...]
    gpus_per_node: int
    labels: dict[str, str]
    cordoned: bool


class Changes(Struct, frozen=True, kw_only=True):
    """`events` and `decisions` count what lies between. `jobs` leaves out those that came and went."""

    start: Point
    end: Point
    events: dict[str, int]
    decisions: dict[str, int]
    settings: tuple[Changed[object], ...]
    totals: tuple[Changed[int], ...]
    racks: tuple[Changed[RackFacts], ...]
    nodes: tuple[Changed[NodeStatus], ...]
    jobs: tuple[Changed[JobStatus], ...]
    teams: tuple[Changed[TeamStatus], ...]


def changes(journal: Journal, since: Until, until: Until | None = None) -> Changes:
    """Compare the cluster before the records from `since` to `until`, both included, and after them."""
    old = new = journal.start_state()
    start = end = Point(journal.after_seq, format_time(old.now_ms))
    events: Counter[str] = Counter()
    decisions: Counter[str] = Counter()
    ended: dict[str, JobStatus | None] = {}
    for _, record, new in states(journal, until):
        end = Point(record.seq, record.time)
        if not events and not is_since(record, since):
            old, start = new, end
            continue
        events[type_of(record.event) if record.event else "unreadable"] += 1
        decisions.update(map(type_of, record.decisions))
        for each in record.decisions:
            # The state forgets ended jobs in time, so those that were there at the start are noted now.
            if isinstance(each, JobEnded) and views.job_status(old, each.job):
                ended[each.job] = views.job_status(new, each.job)
    if since.seq is not None and since.seq > end.seq:
        last = f"record {end.seq}, the last one read from {journal.name}"
        raise BadInput(f"--since {since.seq} lies after {last}")
    before, after = (views.status(state, state.now_ms, most_waiting=CLUSTER_JOBS) for state in (old, new))
    jobs_before = {job.job: job for job in before.jobs}
    jobs_after = {name: job for name, job in ended.items() if job and name in jobs_before}
    jobs_after.update((job.job, job) for job in after.jobs)
    return Changes(
        start=start,
        end=end,
        events=dict(events.most_common()),
        decisions=dict(decisions.most_common()),
        settings=_differences(structs.asdict(before.settings), structs.asdict(after.settings)),
        totals=_differences(_totals(before), _totals(after)),
        racks=_differences(_racks(before), _racks(after)),
        nodes=_differences(_nodes(before), _nodes(after)),
        jobs=tuple(filter(_is_news, _differences(jobs_before, jobs_after))),
        teams=_differences(*({team.team: team for team in each.teams} for each in (before, after))),
    )


def _differences(before: Mapping[str, T], after: Mapping[str, T]) -> tuple[Changed[T], ...]:
    pairs = ((name, before.get(name), after.get(name)) for name in {**before, **after})
    return tuple(Changed(name, old, new) for name, old, new in pairs if old != new)


def _is_news(change: Changed[JobStatus]) -> bool:
    """A waiting job's reason follows the rest of the cluster, and is no change to the job."""
    old, new = change.before, change.after
    return old is None or new is None or structs.replace(old, reason=new.reason) != new


def _totals(status: Status) -> dict[str, int]:
    totals = structs.asdict(status.totals)
    return {f"{state}_nodes": number for state, number in totals.pop("nodes").items()} | totals


def _racks(status: Status) -> dict[str, RackFacts]:
    return {
        rack.rack: RackFacts(
            tuple(node.node for node in rack.nodes), rack.gpus_per_node, rack.labels, rack.cordoned
        )
        for rack in status.racks
    }


def _nodes(status: Status) -> dict[str, NodeStatus]:
    return {node.node: node for rack in status.racks for node in rack.nodes}
