"""The event feed: the latest entries up to a record, of the whole cluster or of one job, node or rack."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import asdict

from keelrack.core import State
from keelrack.core.queries import views
from keelrack.core.rebuilding import recorded_id
from keelrack.events.schema import JobSubmitted, Record
from keelrack.replay.journal.rebuild import Until
from keelrack.replay.stories.story import StoryEntry, Subject, is_incident, tell
from keelrack.replay.stories.timeline import Chunk, Moment, Recording
from keelrack.workers.dashboard.links import Linker
from keelrack.workers.dashboard.search import Row

MOST_ENTRIES = 40
MOST_DECISIONS = 8
_FULL_CHUNKS = 64  # of the feed that leaves nothing out, which would otherwise keep the journal in words


class Topic(NamedTuple):
    subject: Subject | None
    incidents_only: bool
    job_id: int | None = None  # keeps a job's story to one of the runs that have had its name


class Feed(Struct, frozen=True):
    """`entries` are newest first. `previous` and `next` are the topic's records around the one asked for."""

    entries: list[StoryEntry]
    previous: int | None
    next: int | None


def feed(timeline: Recording, moment: Moment, topic: Topic) -> Feed:
    seq = moment.seq
    here = timeline.chunk_at(Until(seq=seq))
    entries = list(islice(_up_to(timeline, here, seq, topic), MOST_ENTRIES))
    later = (each for chunk in timeline.chunks[max(here, 0) :] for each in _told(timeline, chunk, topic))
    return Feed(
        entries=entries,
        previous=next((each.seq for each in entries if each.seq < seq), None),
        next=next((each.seq for each in later if each.seq > seq), None),
    )


def _up_to(timeline: Recording, here: int, seq: int, topic: Topic) -> Iterator[StoryEntry]:
    for chunk in reversed(timeline.chunks[: here + 1]):
        yield from (each for each in reversed(_told(timeline, chunk, topic)) if each.seq <= seq)


def _told(timeline: Recording, chunk: Chunk, topic: Topic) -> list[StoryEntry]:
    """Searching for a rare subject reads a long way back, so what each chunk gave is remembered."""
    remembered = _memory(topic)
    if (entries := remembered.get(chunk)) is None:
        entries = list(_search(timeline, chunk, topic)) if _may_concern(chunk, topic) else []
        if topic.subject is None and not topic.incidents_only and len(remembered) > _FULL_CHUNKS:
            remembered.clear()
        remembered[chunk] = entries
    return entries


@lru_cache(maxsize=8)
def _memory(_: Topic) -> WeakKeyDictionary[Chunk, list[StoryEntry]]:
    return WeakKeyDictionary()


def _may_concern(chunk: Chunk, topic: Topic) -> bool:
    if topic.incidents_only and not chunk.has_incident:
        return False
    match topic.subject:
        case Subject("job", name):
            return name in chunk.jobs or chunk.mentions(name)
        case Subject("rack", name):
            return name in chunk.racks or chunk.mentions(name)
        case Subject("node", name):
            # A node comes to a rack only by being named, so a chunk that does not name it leaves it there.
            if chunk.before is None or chunk.mentions(name):
                return True
            return views.rack_of(chunk.before.state, name) in chunk.racks
    return True


def _search(timeline: Recording, chunk: Chunk, topic: Topic) -> Iterator[StoryEntry]:
    for before, record in timeline.steps(chunk):
        if topic.incidents_only and not is_incident(record):
            continue
        if topic.subject and topic.job_id and _run_called(topic.subject.name, before, record) != topic.job_id:
            continue
        if (entry := tell(before, record, topic.subject)) and (entry.incident or not topic.incidents_only):
            yield entry


def _run_called(name: str, before: State, record: Record) -> int | None:
    """The id of the run that the name means in this record."""
    if name not in before.jobs and isinstance(record.event, JobSubmitted) and record.event.job == name:
        return recorded_id(record) or before.submissions + 1
    job = before.jobs.get(name) or before.ended.get(name)
    return None if job is None else job.number


def with_links(entry: StoryEntry, link: Linker) -> Row:
    """Each decision is its type and its text; `more` counts those left out."""
    decisions = [(line.type, link(line.text, entry.seq)) for line in entry.decisions[:MOST_DECISIONS]]
    more = entry.more + len(entry.decisions) - len(decisions)
    return asdict(entry) | {"text": link(entry.text, entry.seq), "decisions": decisions, "more": more}
