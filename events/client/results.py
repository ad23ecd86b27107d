"""What a client's calls return and raise."""

from typing import Literal

from msgspec import Struct

from keelrack.events.errors import KeelrackError


class Receipt(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What became of an event. `stored`: it is in the inbox, and no scheduler has decided on it yet.

    `seq` is its record in the journal, and `reason` says why it was rejected. `job_id` is the id of the job
    that a submission made, or for a `duplicate` that of the job that it made the first time.
    """

    outcome: Literal["accepted", "duplicate", "rejected", "stored"]
    id: str
    seq: int | None = None
    reason: str | None = None
    job_id: int | None = None


class Rejected(KeelrackError):
    """The event changed nothing. `reason` is the scheduler's own."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Unanswered(KeelrackError):
    """The event is stored, and will be decided when a scheduler reaches it. `id` is the event's."""

    def __init__(self, message: str, id: str = "") -> None:
        super().__init__(message)
        self.id = id


class UnknownJob(KeelrackError):
    """No job has that name or id, or it ended too long ago to be remembered."""


class WaitTimeout(KeelrackError, TimeoutError):
    """The job did not get there in time. It carries on."""
