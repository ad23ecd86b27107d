"""Filters for a list of jobs and for the feed, as people and programs give them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar, get_args

import msgspec

from keelrack.events.errors import BadInput
from keelrack.events.jetstream.job_feed import FeedFilter
from keelrack.events.jetstream.queries import JobsQuery
from keelrack.events.schema.listing import StateFilter

T = TypeVar("T")

STATES: tuple[str, ...] = get_args(StateFilter)


class Filters(TypedDict, total=False):
    """Each takes one value or several. `name` takes patterns, such as `sweep-*`."""

    user: str | Sequence[str] | None
    team: str | Sequence[str] | None
    state: str | Sequence[str] | None
    name: str | Sequence[str] | None


class FeedFilters(TypedDict, total=False):
    """As `Filters`. `type` is a notice's, such as `job_ended`."""

    user: str | Sequence[str] | None
    name: str | Sequence[str] | None
    type: str | Sequence[str] | None


def states_in(values: Sequence[str]) -> list[str]:
    """States may be in any letter case, and several may be joined with commas."""
    states = [part.strip().lower() for each in values for part in each.split(",")]
    for state in states:
        if state not in STATES:
            raise BadInput(f"no state is called {state[:40]!r}; the states are {', '.join(STATES)}")
    return states


def jobs_query(wanted: Mapping[str, Any], **paging: object) -> JobsQuery:
    given = _as_lists(wanted)
    given["state"] = states_in(given.get("state", ()))
    return _checked({"type": "jobs", "filter": given, **paging}, JobsQuery)


def feed_filter(wanted: Mapping[str, Any]) -> FeedFilter:
    return _checked(_as_lists(wanted), FeedFilter)


def _as_lists(wanted: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: [each] if isinstance(each, str) else each for key, each in wanted.items() if each is not None
    }


def _checked(fields: Mapping[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind)
    except (msgspec.ValidationError, TypeError, UnicodeError) as error:
        where = str(error).replace("$.filter.", "").replace("$.", "")
        raise BadInput(f"jobs cannot be picked that way: {where}") from None
