"""Durations and times as people type them. A misread one would stop jobs, so a doubtful one is refused."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from keelrack.events.errors import BadInput

_WITH_UNITS = re.compile(r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s?)?")
_EXAMPLES = "write '2027-03-01 22:00', 'tomorrow 6am', 'sat 02:00 Europe/Paris', 'in 2h' or 'now'"
_FROM_NOW = re.compile(r"(?:in |\+|now ?\+)? ?((?:\d+ ?[dhms] ?)+)", re.IGNORECASE)
_ZONE_NAME = re.compile(r" ([A-Za-z]+/[A-Za-z][\w/+-]*)$")
_DAY_WORD = re.compile(r"\b(today|tomorrow)\b", re.IGNORECASE)
_HOUR = re.compile(r"\d:\d\d|\d ?[ap]m\b", re.IGNORECASE)
_NO_DATE = re.compile(r"([A-Z]{3,9},? )?\d\d?(:\d\d){0,2} ?([AP]M)? ?Z? ?([+-][\d:]+)?", re.IGNORECASE)
_UTC = re.compile(r"(?:utc|gmt) ?([+-]\d)?", re.IGNORECASE)


def parse_duration(text: str) -> int:
    """Seconds, from `90`, `10m`, `1d12h` or Slurm's `1-12:00:00`."""
    plain = text.replace(" ", "").lower()
    if re.fullmatch(r"(\d+-)?\d+:[0-5]\d:[0-5]\d", plain):
        return slurm_seconds(plain)
    if re.fullmatch(r"\d+:\d\d", plain):
        first, second = plain.split(":")
        raise BadInput(f"{text!r} can be read in two ways; write {first}h{second}m or {first}m{second}s")
    if not (0 < len(plain) < 40 and (found := _WITH_UNITS.fullmatch(plain))):
        raise BadInput(f"{text!r} is not a duration; write 45s, 10m, 1d12h or 36:00:00")
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def slurm_seconds(text: str) -> int:
    """From Slurm's `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.

    sbatch jobs carry this function to their nodes, so it needs only Python 3.9, `re` and `BadInput`.
    """
    if not (found := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", text, re.ASCII)):
        raise BadInput(f"{text!r} is not a time; write minutes, HH:MM:SS or D-HH:MM:SS")
    parts = found.groups("0") if found[1] or found[4] else ("0", "0", found[2], found[3] or "0")
    days, hours, minutes, seconds = map(int, parts)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def parse_time_limit(text: str) -> int:
    """A duration with its unit, or a limit as Slurm reads it: `30:00` is 30 minutes and `2-12` 60 hours."""
    if (number := text.replace(" ", "")).isdecimal():
        raise BadInput(f"a time limit needs a unit: write {number}m for Slurm's minutes, or {number}s")
    return slurm_seconds(text.strip()) if re.fullmatch(r"\s*\d+([-:]\d+)+\s*", text) else parse_duration(text)


def iso_time(text: str, zone: tzinfo | None = UTC) -> datetime:
    """An ISO 8601 date or time, in `zone` unless it names another or ends in `UTC`. Raises ValueError."""
    time = datetime.fromisoformat(re.sub(r" ?UTC$", "", plain := text.strip().upper()))
    return time if time.tzinfo else time.replace(tzinfo=UTC if plain.endswith("UTC") else zone)


def parse_time(text: str, now: datetime, after: datetime | None = None) -> datetime:
    """A time to come, in the zone that the text names, or else in that of `now`.

    An hour or a weekday with no date is the first such one from `after` on, which defaults to `now`.
    """
    from dateutil import tz  # it is slow to load, and most commands want only durations

    plain = " ".join(text.split())
    if plain.lower() == "now":
        return now
    try:
        if found := _FROM_NOW.fullmatch(plain):
            return (now.astimezone(UTC) + timedelta(seconds=parse_duration(found[1]))).astimezone(now.tzinfo)
        time = _on_the_calendar(plain, now, after or now)
        if not tz.datetime_exists(time) or tz.datetime_ambiguous(time):
            raise BadInput(f"the clocks change around {text!r}; give it in UTC, or with an offset")
    except BadInput:
        raise
    except (ValueError, OverflowError, KeyError, OSError):
        raise BadInput(f"{text!r} is not a time; {_EXAMPLES}") from None
    return time


def _on_the_calendar(text: str, now: datetime, after: datetime) -> datetime:
    from dateutil import parser, tz

    zone, rest = now.tzinfo, text
    if found := _ZONE_NAME.search(rest):
        zone, rest = ZoneInfo(found[1]), rest[: found.start()]
    rest = _UTC.sub(lambda utc: utc[1] or "Z", rest)  # dateutil reads UTC+2 as two hours behind
    with suppress(ValueError):
        return iso_time(rest, zone)
    if not _HOUR.search(rest):
        raise ValueError(text)

    def zone_of(name: str | None, offset: int | None) -> tzinfo | None:
        if offset is None and name is not None:
            raise BadInput(f"{name} can mean several zones; write UTC, +01:00 or a name like Europe/Paris")
        return zone if offset is None else tz.tzoffset(name, offset)

    word = _DAY_WORD.search(rest)
    rest = _DAY_WORD.sub("", rest).strip()
    zone = parser.parse(rest, tzinfos=zone_of).tzinfo
    day = (now if word else after).astimezone(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    day += timedelta(days=bool(word and word[1].lower() == "tomorrow"))
    time, other = (
        parser.parse(rest, default=day.replace(tzinfo=None), dayfirst=first, ignoretz=True).replace(
            tzinfo=zone
        )
        for first in (False, True)
    )
    if time != other and not re.match(r"\d{4}\D", rest):
        raise BadInput(f"{text!r} may be {time:%B %d} or {other:%B %d}; write the date as {time:%Y-%m-%d}")
    if time < after and not word and (found := _NO_DATE.fullmatch(rest)):
        return time + timedelta(days=7 if found[1] else 1)
    return time
