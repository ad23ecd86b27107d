"""The journal's record: one event, and what was decided on it."""

from datetime import UTC, datetime, timedelta

from msgspec import Struct

from keelrack.events.schema.decisions import Decision, Duplicate, Reject
from keelrack.events.schema.events import Event

FORMAT_VERSION = 3

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def to_ms(time: datetime) -> int:
    """Milliseconds since 1970 of a time that has a zone."""
    return (time - _EPOCH) // _MILLISECOND


def format_time(time_ms: int) -> str:
    """RFC 3339 in UTC, to the millisecond."""
    return (_EPOCH + time_ms * _MILLISECOND).isoformat(timespec="milliseconds")[:-6] + "Z"


class Record(Struct, frozen=True, omit_defaults=True):
    """One line of a journal file.

    `policy` is the version of the policy that decided. Where the input did not decode, `event` is
    null; `subject`, `excerpt`, and any `source` and `id` that could be read tell what it was.
    """

    seq: int
    time: str
    event: Event | None
    decisions: tuple[Decision, ...]
    policy: int | None = None
    subject: str | None = None
    excerpt: str | None = None
    source: str | None = None
    id: str | None = None

    @property
    def time_ms(self) -> int:
        return to_ms(datetime.fromisoformat(self.time))

    @property
    def accepted(self) -> bool:
        """Whether its event took effect."""
        return not (self.decisions and isinstance(self.decisions[0], (Reject, Duplicate)))
