"""The days that the report's views cover, and the time zone that says when a day begins."""

import calendar
import re
from datetime import date
from typing import NamedTuple
from zoneinfo import available_timezones

from dateutil.parser import parserinfo

from keelrack.events.errors import BadInput

_YEAR_FIRST = re.compile(r"(?P<year>\d{4})[-/. ]*(?P<month>\d\d?|[a-z]+)", re.ASCII)
_MONTH_FIRST = re.compile(r"(?P<month>\d\d?|[a-z]+)[-/., ]+(?P<year>\d{4})", re.ASCII)


class Period(NamedTuple):
    """With no days, it is the whole history. `price` and `group_by` are the report's other variables."""

    time_zone: str = "UTC"
    first_day: date | None = None
    last_day: date | None = None
    price: float | None = None
    group_by: str | None = None

    def spelled(self, month: str = "%B %Y", whole: str = "the whole history") -> str:
        if self.first_day is None or self.last_day is None:
            return whole
        return self.first_day.strftime(month if self.first_day.month == self.last_day.month else "%Y")


def days_of_month(text: str) -> tuple[date, date]:
    """The first and last day of 2026-03, 03/2026 or March 2026."""
    plain = text.strip().lower()
    if found := _YEAR_FIRST.fullmatch(plain) or _MONTH_FIRST.fullmatch(plain):
        year, name = int(found["year"]), found["month"]
        month = int(name) if name.isdigit() else parserinfo().month(name)
        if month and month <= 12 and 1970 <= year < 9999:
            return date(year, month, 1), date(year, month, calendar.monthrange(year, month)[1])
    raise BadInput(f"{text!r} is not a month; write it as 2026-03")


def zone_named(text: str) -> str:
    """The zone's own spelling. Abbreviations such as CST are refused, since they mean several zones."""
    zones = {name.lower(): name for name in available_timezones() if "/" in name} | {"utc": "UTC"}
    if (zone := zones.get(text.strip().lower())) is None:
        raise BadInput(f"{text!r} is not a time zone's name; write UTC, or a name like Europe/Berlin")
    return zone
