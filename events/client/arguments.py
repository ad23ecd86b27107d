"""The keyword arguments of both clients, and the endpoint, events and filters that are made of them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar, cast, get_args

import msgspec

from keelrack.events.codec import decode_event
from keelrack.events.errors import BadInput, InvalidEvent
from keelrack.events.jetstream.endpoint import DEFAULT_URL, Endpoint
from keelrack.events.jetstream.job_feed import FeedFilter
from keelrack.events.jetstream.queries import JobsQuery
from keelrack.events.schema import Event, JobSubmitted, Run, type_of
from keelrack.events.schema.listing import StateFilter

_WORDS = ("user", "password", "token", "owner")

T = TypeVar("T")

STATES: tuple[str, ...] = get_args(StateFilter)


class Access(TypedDict, total=False):
    """NATS credentials and TLS. Each defaults to the variable KEELRACK_<NAME>.

    `user` is the login at NATS. `owner` comes with credentials that may act only as that user of Keelrack.
    """

    user: str
    password: str
    token: str
    creds: str | Path
    nkey: str | Path
    tls_ca: str | Path
    tls_cert: str | Path
    tls_key: str | Path
    owner: str


def endpoint_of(url: str | None, cluster: str | None, access: Access) -> Endpoint:
    given: dict[str, Any] = dict(access)
    for name in Access.__annotations__:
        value = given.get(name) or os.environ.get(f"KEELRACK_{name.upper()}") or None
        given[name] = value if value is None or name in _WORDS else Path(value)
    return Endpoint(
        url or os.environ.get("KEELRACK_URL") or DEFAULT_URL,
        cluster or os.environ.get("KEELRACK_CLUSTER") or "default",
        **given,
    )


def job_event(job: str, fields: Mapping[str, Any]) -> JobSubmitted:
    """The fields are those of `job.submitted`, with those of its `run` among them."""
    run = {name: value for name, value in fields.items() if name in Run.__struct_fields__}
    rest = {name: value for name, value in fields.items() if name not in run}
    if run.get("hang_start_s") is not None and run.get("hang_after_s") is None:
        raise InvalidEvent("`hang_start_s` does nothing alone; give `hang_after_s` (--hang-after) too")
    if run.get("progress") == "heartbeat" and run.get("progress_pattern") is not None:
        raise InvalidEvent("progress is either the heartbeat or output that matches a pattern; give one")
    event = {**rest, "type": type_of(JobSubmitted), "job": job} | ({"run": run} if run else {})
    return cast(JobSubmitted, checked(event))


def job_name(job: str) -> str:
    """The name, if a job could have it."""
    return job_event(job, {}).job


def checked(event: object) -> Event:
    """Constructors check nothing, so an event goes through the codec, as it will at the scheduler."""
    try:
        return decode_event(msgspec.json.encode(event, enc_hook=_plain))
    except (TypeError, UnicodeError, RecursionError) as error:
        raise InvalidEvent(f"the event cannot be written as JSON in UTF-8: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"it holds a {type(value).__name__}")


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
    return _as_filter({"type": "jobs", "filter": given, **paging}, JobsQuery)


def feed_filter(wanted: Mapping[str, Any]) -> FeedFilter:
    return _as_filter(_as_lists(wanted), FeedFilter)


def _as_lists(wanted: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: [each] if isinstance(each, str) else each for key, each in wanted.items() if each is not None
    }


def _as_filter(fields: Mapping[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind)
    except (msgspec.ValidationError, TypeError, UnicodeError) as error:
        where = str(error).replace("$.filter.", "").replace("$.", "")
        raise BadInput(f"jobs cannot be picked that way: {where}") from None
