"""What a list of jobs is asked with and answered with, and what the feed of their notices carries."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from keelrack.events.schema import decisions, limits
from keelrack.events.schema.reports import JobState, JobStatus

PAGE_JOBS = 100
MOST_PAGE_JOBS = 10_000
MOST_CHOICES = 100

StateFilter = Literal[JobState, decisions.Outcome, "held"]
StoryNotice = (
    decisions.JobAccepted
    | decisions.JobStarted
    | decisions.JobSwapped
    | decisions.JobMoved
    | decisions.JobRequeued
    | decisions.JobEnded
    | decisions.Unplaceable
)

_Text = Annotated[str, Meta(max_length=2 * limits.NAME_BYTES)]
_Texts = Annotated[tuple[_Text, ...], Meta(max_length=MOST_CHOICES)]


class JobFilter(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A job passes if it matches one value of each field that has any.

    `name` takes patterns, such as `sweep-*`, and matches a job's own name or its group's.
    """

    user: _Texts = ()
    team: _Texts = ()
    state: tuple[StateFilter, ...] = ()
    name: _Texts = ()


class JobPage(Struct, frozen=True, kw_only=True):
    """`total` counts the jobs that pass the filter, on all pages. `next` is the next page's `before`."""

    time_ms: int
    jobs: tuple[JobStatus, ...]
    total: int
    next: int | None = None


class FeedItem(Struct, frozen=True, kw_only=True):
    """`position` is its sequence number in the feed, and `time_ms` is when it was published."""

    position: int
    time_ms: int
    notice: StoryNotice
