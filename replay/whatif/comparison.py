"""Sets the commands of a recorded incident beside those that today's policy gives in a rerun, job by job."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from msgspec import Struct

from keelrack.core import POLICY_VERSION, State, apply
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import Command, Record, Slice, Stop, type_of
from keelrack.replay.stories.sentences import decision_sentence
from keelrack.replay.whatif.alteration import Change
from keelrack.replay.whatif.past import Past
from keelrack.replay.whatif.rerun import rerun


class WordedCommand(Struct, frozen=True, kw_only=True):
    """A command in words. `seq` is its record in the journal, or in that of the rerun."""

    seq: int
    time: str
    type: str
    text: str


class JobDifference(Struct, frozen=True, kw_only=True):
    """Both sides from the job's first command that differs. `only_nodes`: same commands, other nodes."""

    job: str
    only_nodes: bool
    recorded: tuple[WordedCommand, ...]
    today: tuple[WordedCommand, ...]


class Comparison(Struct, frozen=True, kw_only=True):
    """`jobs` counts those that had a command on either side. The earliest difference comes first,
    and those that are only of nodes come last.
    """

    recorded_policies: tuple[int, ...]
    policy: int
    change: Change
    jobs: int
    differences: tuple[JobDifference, ...]


class _Gist(NamedTuple):
    """What a command does. Its number and its wording may change from one release to the next."""

    time_ms: int
    job: str
    kind: str
    slices: tuple[Slice, ...]


_Stories = defaultdict[str, list[tuple[_Gist, WordedCommand]]]


def first_departure(recorded: Sequence[Record], again: Iterable[Record]) -> int | None:
    """The first record by whose time a rerun has given other commands."""
    ours, theirs = (
        ((gist, record.seq) for record in side for gist, _ in _commands(record)) for side in (recorded, again)
    )
    for old, new in zip_longest(ours, theirs):
        if old and (not new or (old[0] != new[0] and old[0].time_ms <= new[0].time_ms)):
            return int(old[1])
        if not old or old[0] != new[0]:
            return next((each.seq for each in recorded if each.time_ms >= new[0].time_ms), recorded[-1].seq)
    return None


def compare(past: Past, change: Change, job: str | None = None) -> Comparison:
    if job is not None and all(each.spec.job != job for each in past.ledger.jobs):
        raise KeelrackError(f"{past.name} has no job {job!r} in that stretch")
    recorded: _Stories = defaultdict(list)
    today: _Stories = defaultdict(list)

    def note(stories: _Stories, before: State, record: Record) -> None:
        for gist, command in _commands(record):
            if job in (None, command.job):
                text = decision_sentence(command, before, gist.time_ms) or ""
                order = WordedCommand(seq=record.seq, time=record.time, type=type_of(command), text=text)
                stories[command.job].append((gist, order))

    rerun(past, change, lambda before, record: note(today, before, record))
    state = past.start
    for record in past.records:
        note(recorded, state, record)
        state = apply(state, record)
    names = [*recorded, *(name for name in today if name not in recorded)]
    found = filter(None, (_difference(name, recorded[name], today[name]) for name in names))
    return Comparison(
        recorded_policies=tuple(sorted({each.policy for each in past.records if each.policy is not None})),
        policy=POLICY_VERSION,
        change=change,
        jobs=len(names),
        differences=tuple(each for _, each in sorted(found, key=lambda pair: (pair[1].only_nodes, pair[0]))),
    )


def _commands(record: Record) -> Iterator[tuple[_Gist, Command]]:
    for each in record.decisions:
        if isinstance(each, Command):
            kind = each.reason if isinstance(each, Stop) else type_of(each)
            yield _Gist(record.time_ms, each.job, kind, each.slices), each


def _difference(
    job: str, recorded: list[tuple[_Gist, WordedCommand]], today: list[tuple[_Gist, WordedCommand]]
) -> tuple[int, JobDifference] | None:
    """With the time at which the two sides part."""
    old, new = ([gist for gist, _ in side] for side in (recorded, today))
    if old == new:
        return None
    same = next(at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b)
    difference = JobDifference(
        job=job,
        only_nodes=[gist[:3] for gist in old] == [gist[:3] for gist in new],
        recorded=tuple(order for _, order in recorded[same:]),
        today=tuple(order for _, order in today[same:]),
    )
    return min(side[same].time_ms for side in (old, new) if same < len(side)), difference
