"""A point in a live journal, as the command line takes it: a record's number, a time or an age."""

import re
from typing import TYPE_CHECKING

from keelrack.events import clock
from keelrack.events.errors import BadInput
from keelrack.events.times import parse_duration

if TYPE_CHECKING:
    from keelrack.replay.journal.rebuild import Until

_AGE = re.compile(r"(\d{1,6}[smhd])+", re.IGNORECASE)


def read_point(flag: str, text: str | None) -> "Until | None":
    from keelrack.replay.journal.rebuild import Until, parse_until

    if text is None:
        return None
    if _AGE.fullmatch(text.strip()):
        return Until(time_ms=clock.now_ms() - parse_duration(text) * 1_000)
    try:
        return parse_until(text)
    except BadInput as error:
        raise BadInput(f"{flag}: {error}, or an age such as 90m or 7d") from None
