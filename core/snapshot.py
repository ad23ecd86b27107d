"""The state as JSON. Only facts are stored; loading works the indexes out again."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import msgspec
from immutables import Map
from msgspec import Struct
from msgspec.structs import replace

from keelrack.core.books.job_ledger import count_job, put_job
from keelrack.core.books.jobs import Ended, Job, Orders, Owner, Placement, Trouble, Wait
from keelrack.core.books.node_facts import cordoned
from keelrack.core.books.queue_ledger import finished
from keelrack.core.books.rack_ledger import enter_node, open_rack, reshape_rack
from keelrack.core.books.racks import Cordon, Node, Rack
from keelrack.core.books.runs import RunTable, Variant
from keelrack.core.books.state import (
    Account,
    Draft,
    Position,
    Review,
    Roster,
    Seen,
    State,
    Strike,
    Team,
    Use,
    Window,
)
from keelrack.core.books.windows import next_stage
from keelrack.events.errors import BadInput
from keelrack.events.schema import LayoutCommand, Outcome, Run, Settings

# The fields of the structs stored here are part of this format: add only ones that have a default.
SNAPSHOT_VERSION = 3

# The facts that are stored as the books have them, and the maps that are stored as objects.
_VALUES = "now_ms", "settings", "generation", "submissions", "recheck_ms", "rest_until_ms", "resume_at"
_MAPS = "teams", "rosters", "windows", "strikes"


class _Versioned(Struct):
    version: int


class _Rack(Struct):
    name: str
    gpus: int
    labels: dict[str, str]
    cordon: Cordon | None
    cordon_reason: str
    nodes: list[tuple[str, Node]]
    drain_by_ms: int | None = None


class _Snapshot(_Versioned):
    now_ms: int
    settings: Settings
    generation: int
    submissions: int
    recheck_ms: int | None
    rest_until_ms: int
    racks: list[_Rack]
    jobs: list[Job]
    teams: dict[str, Team]
    seen: list[tuple[str, str]]
    ended: list[Ended]
    rosters: dict[str, Roster] = {}
    use: list[tuple[Account, Use]] = []
    use_ms: int = 0
    resume_at: Position | None = None
    windows: dict[str, Window] = {}
    strikes: dict[str, tuple[Strike, ...]] = {}
    failures: list[tuple[Owner, tuple[int, ...]]] = []
    untold: list[tuple[int, str, Outcome]] = []
    seen_as: list[Seen] = []  # what each of `seen` was
    reviewed: list[tuple[Account, Use | None]] = []  # the accounts that have changed since `use_ms`
    runs: list[Run] = []
    job_runs: dict[str, Variant] = {}  # by job, whose `run` is left out of its spec and its command


def dump(state: State) -> bytes:
    """One line of JSON. Equal states give equal bytes."""
    return b"".join(pieces(state))


def pieces(state: State) -> Iterator[bytes]:
    """`dump`, an item at a time. Encoding a large state in one call would stall every other thread."""
    encode = msgspec.json.Encoder(order="deterministic").encode
    for number, (name, value) in enumerate(msgspec.structs.asdict(_stored_state(state)).items()):
        yield b'%b"%b":' % (b"," if number else b"{", name.encode())
        if isinstance(value, list) and value:
            yield from ((b"," if at else b"[") + encode(item) for at, item in enumerate(value))
            yield b"]"
        else:
            yield encode(value)
    yield b"}"


def _stored_state(state: State) -> _Snapshot:
    racks = map(state.racks.__getitem__, range(len(state.racks)))
    jobs = sorted(state.jobs.values(), key=lambda job: job.number)
    then = state.review.use
    table, seen = RunTable(), state.seen.items()
    job_runs = {job.name: table.add(job.spec.run) for job in jobs if job.spec.run is not None}
    plain = {name: getattr(state, name) for name in _VALUES}
    plain |= {name: dict(getattr(state, name)) for name in _MAPS}
    return _Snapshot(
        version=SNAPSHOT_VERSION,
        **plain,
        racks=[_stored(state, rack) for rack in racks],
        jobs=[_with_run(job.bare(), None) for job in jobs],
        seen=[key for key, _ in seen],
        seen_as=[first for _, first in seen],
        runs=table.runs,
        job_runs=job_runs,
        ended=[ended for _, ended in state.ended.items()],
        use=sorted(state.use.items()),
        use_ms=state.review.at_ms,
        reviewed=[(name, then.get(name)) for name, now in sorted(state.use.items()) if then.get(name) != now],
        failures=sorted(state.failures.items(), key=lambda each: (each[0][0], each[0][1] or "")),
        untold=list(state.untold),
    )


def _with_run(job: Job, run: Run | None) -> Job:
    if job.spec.run is run:
        return job
    orders = job.orders
    if isinstance(orders.command, LayoutCommand):
        orders = replace(orders, command=replace(orders.command, run=run))
    return replace(job, spec=replace(job.spec, run=run), orders=orders)


def _stored(state: State, rack: Rack) -> _Rack:
    nodes = [(name, state.nodes[name]) for name in rack.nodes]
    return _Rack(rack.name, rack.gpus, rack.labels, rack.cordon, rack.cordon_reason, nodes, rack.drain_by_ms)


def load(data: bytes) -> State:
    """Raises BadInput if the snapshot is damaged, or of a version that this release cannot read."""
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if 2 <= version <= SNAPSHOT_VERSION:
            return _rebuilt(msgspec.json.decode(data, type=_Snapshot))
        if version == 1:
            return _rebuilt(_from_version_1(msgspec.json.decode(data)))
    except (msgspec.DecodeError, RecursionError, LookupError, TypeError, ValueError) as error:
        raise BadInput(f"the snapshot is damaged: {error}") from error
    raise BadInput(
        f"the snapshot is of version {version}; this release reads versions up to {SNAPSHOT_VERSION}"
    )


def _from_version_1(old: dict[str, Any]) -> _Snapshot:
    """Version 1 kept the fields of a job's parts in the job itself, and only teams that had limits."""
    parts: dict[str, type[Struct]] = {"wait": Wait, "stint": Placement, "orders": Orders, "trouble": Trouble}
    for job in old["jobs"]:
        job["since_ms"] = job["submitted_ms"]
        for name, part in parts.items():
            job[name] = {field: job.pop(field) for field in part.__struct_fields__ if field in job}
    old["rosters"] = {team: {"members": None, "max_priority": None} for team in old["teams"]}
    return msgspec.convert(old, _Snapshot)


def _rebuilt(snapshot: _Snapshot) -> State:
    draft = Draft(**{name: getattr(snapshot, name) for name in _VALUES})
    for name in (*_MAPS, "use", "failures"):
        setattr(draft, name, Map(getattr(snapshot, name)))
    then = dict(snapshot.use) | dict(snapshot.reviewed)
    draft.review = Review(snapshot.use_ms, Map({name: use for name, use in then.items() if use}))
    for name, window in snapshot.windows.items():
        draft.window_times = draft.window_times.replace(None, next_stage(name, window))
    for entry in snapshot.untold:
        draft.untold = draft.untold.add(entry)
    for stored in snapshot.racks:
        rack = open_rack(draft, stored.name)
        rack = cordoned(rack, stored.cordon, stored.cordon_reason, stored.drain_by_ms)
        for name, node in stored.nodes:
            enter_node(draft, name, node)
        reshape_rack(draft, rack, tuple(name for name, _ in stored.nodes), stored.gpus, stored.labels)
    for job in snapshot.jobs:
        if (variant := snapshot.job_runs.get(job.name)) is not None:
            job = _with_run(job, variant.among(snapshot.runs))
        put_job(draft, None, job)
        count_job(draft, job, 1)
        for awaited, _ in job.wait.awaits:
            draft.dependents = draft.dependents.add((awaited, job.number, job.name))
    for key, first in zip(snapshot.seen, snapshot.seen_as or repeat(Seen()), strict=False):
        draft.seen = draft.seen.add(key, first)
    for ended in snapshot.ended:
        draft.ended = draft.ended.add(ended.spec.job, ended)
    return finished(draft)
