"""Tells an event that was sent again from one that only has the same id."""

from keelrack.core.books.state import Books, Draft, Seen
from keelrack.events.schema import Duplicate, Event, JobSubmitted, type_of


def identity(event: Event) -> tuple[str, str] | None:
    """What tells a repeat of this event, where its sender gave it an id."""
    return None if event.id is None else (event.source or "", event.id)


def remember(draft: Draft, event: Event) -> None:
    """To be called before the event is entered, since a submission takes the next id."""
    if (key := identity(event)) is not None:
        job_id = draft.submissions + 1 if isinstance(event, JobSubmitted) else None
        draft.seen = draft.seen.add(key, Seen(type_of(event), getattr(event, "job", None), job_id))


def answer_to_repeat(books: Books, event: Event) -> Duplicate | None:
    if (key := identity(event)) is None or (first := books.seen.get(key)) is None:
        return None
    if first.type is None or (first.type, first.job) == (type_of(event), getattr(event, "job", None)):
        return Duplicate(job_id=first.job_id)
    what = first.type if first.job is None else f"{first.type} of job {first.job!r}"
    return Duplicate(conflict=f"the id {event.id!r} was already used for {what}; give each event its own id")
