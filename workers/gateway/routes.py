"""The gateway's routes, in one table from which both the router and the OpenAPI description are made."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from keelrack.events.client import InvalidEvent, Receipt
from keelrack.events.errors import BadInput
from keelrack.events.jetstream.queries import JobsQuery, ask_dry_run, ask_jobs
from keelrack.events.schema import Event, JobSubmitted
from keelrack.events.schema.fields import Count
from keelrack.events.schema.listing import MOST_PAGE_JOBS, PAGE_JOBS, FeedItem, JobFilter, JobPage
from keelrack.events.schema.reports import Explanation, JobStatus, Status
from keelrack.workers.gateway import streams, webhooks
from keelrack.workers.gateway.calls import Call, Number, read_parameters
from keelrack.workers.gateway.guard import LOGS, WEBHOOKS

BATCH_EVENTS = 10_000

_STATUS_OF = {"accepted": 200, "duplicate": 200, "stored": 202, "rejected": 409}
_STORED = "Stored. No scheduler has answered yet, and one will decide when it runs."
_UNKNOWN_JOB = {404: "No job has that name."}


class StatusParameters(Struct):
    waiting: Annotated[Count, Meta(description="How many waiting jobs to list.")] = 200


class JobsParameters(JobFilter, frozen=True):
    limit: Annotated[int, Meta(ge=0, le=MOST_PAGE_JOBS, description="How many jobs a page has.")] = PAGE_JOBS
    before: Annotated[Number, Meta(description="The `next` of the page before this one.")] | None = None


class RunPath(Struct):
    job_id: Number


class FeedPosition(Struct):
    position: int


@dataclass(frozen=True)
class Operation:
    """`body`, `query` and `result` are types. `answers` are the other statuses that carry a `result`."""

    name: str
    method: str
    path: str
    summary: str
    handle: Callable[[Call], Awaitable[tuple[int, object]]]
    result: Any
    body: Any = None
    query: type[Struct] | None = None
    answers: dict[int, str] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    streams: bool = False  # its answer is server-sent events, each with a `result` as its data


async def _send_event(call: Call) -> tuple[int, object]:
    (receipt,) = await call.client.send_all([call.event(await call.body(), call.request.headers)])
    return _STATUS_OF[receipt.outcome], receipt


async def _send_batch(call: Call) -> tuple[int, object]:
    body = (await call.body()).removeprefix(b"\xef\xbb\xbf")
    parts = [line for line in body.splitlines() if line.strip()]
    if body.lstrip().startswith(b"["):
        try:
            parts = list(map(bytes, msgspec.json.decode(body, type=list[msgspec.Raw])))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadInput(f"the body is not a JSON array of events: {error}") from None
    if len(parts) > BATCH_EVENTS:
        raise HTTPException(413, f"a batch holds at most {BATCH_EVENTS:,} events")
    events, trace = [], {"traceparent": call.request.headers.get("traceparent", "")}
    for number, part in enumerate(parts, 1):
        try:
            events.append(call.event(part, trace, f"event {number}: "))
        except InvalidEvent as error:
            raise BadInput(f"event {number}: {error}; nothing was sent") from None
    receipts = await call.client.send_all(events)
    return 202 if any(receipt.outcome == "stored" for receipt in receipts) else 200, receipts


async def _dry_run(call: Call) -> tuple[int, object]:
    if not isinstance(event := call.event(await call.body(), call.request.headers), JobSubmitted):
        raise BadInput("a dry run takes a job.submitted event")
    try:
        return 200, await ask_dry_run(call.client.connection, event)
    except BadInput as error:
        raise HTTPException(409, str(error)) from None


async def _status(call: Call) -> tuple[int, object]:
    return 200, await call.client.status(call.parameters(StatusParameters).waiting)


async def _job(call: Call) -> tuple[int, object]:
    return 200, await call.client.job(call.job)


async def _run(call: Call) -> tuple[int, object]:
    path = read_parameters({"job_id": [call.request.path_params["job_id"]]}, RunPath)
    return 200, await call.client.job(path.job_id)


async def _jobs(call: Call) -> tuple[int, object]:
    given = call.parameters(JobsParameters)
    wanted = JobFilter(given.user, given.team, given.state, given.name)
    return 200, await ask_jobs(call.client.connection, JobsQuery(wanted, given.before, given.limit))


async def _feed_position(call: Call) -> tuple[int, object]:
    return 200, FeedPosition(await call.client.position())


async def _explain(call: Call) -> tuple[int, object]:
    return 200, await call.client.explain(call.job)


def _webhook_of(name: str, summary: str, body: Any) -> Operation:
    return Operation(
        f"{name}_webhook",
        "POST",
        f"{WEBHOOKS}{name}",
        summary,
        webhooks.take_report,
        webhooks.HealthResult,
        body,
        webhooks.WebhookParameters,
        {202: f"{_STORED} Or the breaker holds a report for an operator."},
    )


OPERATIONS = (
    Operation(
        "send_event",
        "POST",
        "/v1/events",
        "Send one event, as plain JSON or a CloudEvent in either mode, and hear the scheduler's verdict.",
        _send_event,
        Receipt,
        Event,
        answers={202: _STORED, 409: "Rejected: the event changed nothing."},
    ),
    Operation(
        "send_events",
        "POST",
        "/v1/events/batch",
        "Send events in order, as an array or one a line. If one is invalid, none is sent.",
        _send_batch,
        list[Receipt],
        Annotated[list[Event], Meta(max_length=BATCH_EVENTS)],
        answers={202: _STORED},
    ),
    Operation(
        "dry_run",
        "POST",
        "/v1/dry-run",
        "What would happen to a job if it were submitted now.",
        _dry_run,
        Explanation,
        JobSubmitted,
        errors={409: "The job would be rejected."},
    ),
    Operation(
        "status",
        "GET",
        "/v1/status",
        "The racks, the placed jobs and the front of the queue.",
        _status,
        Status,
        query=StatusParameters,
    ),
    Operation(
        "jobs",
        "GET",
        "/v1/jobs",
        "A page of the live and recently ended jobs, newest first.",
        _jobs,
        JobPage,
        query=JobsParameters,
    ),
    Operation(
        "run",
        "GET",
        "/v1/runs/{job_id}",
        "One run by its id, even if a later job has taken its name.",
        _run,
        JobStatus,
        errors={404: "No job has that id."},
    ),
    Operation(
        "feed",
        "GET",
        "/v1/feed",
        "Every job's notices as server-sent events. An event's id is its position, and its data one item.",
        streams.feed,
        FeedItem,
        query=streams.FeedParameters,
        errors={410: "What followed that position is no longer kept, or it is from another journal."},
        streams=True,
    ),
    Operation(
        "feed_position", "GET", "/v1/feed/position", "Where the feed ends now.", _feed_position, FeedPosition
    ),
    Operation("job", "GET", "/v1/jobs/{job}", "One job.", _job, JobStatus, errors=_UNKNOWN_JOB),
    Operation(
        "explain",
        "GET",
        "/v1/explain/{job}",
        "Why a job waits, or why it was moved or stopped.",
        _explain,
        Explanation,
        errors=_UNKNOWN_JOB,
    ),
    Operation(
        "logs",
        "GET",
        f"{LOGS}{{job}}",
        "A job's output as server-sent events, the last of which has the type `end` or `error`.",
        streams.logs,
        streams.LogLine,
        query=streams.LogParameters,
        errors=_UNKNOWN_JOB,
        streams=True,
    ),
    _webhook_of("alertmanager", "Take an Alertmanager notification.", webhooks.AlertmanagerNotification),
    _webhook_of(
        "nvsentinel", "Take NVSentinel health events, bare or as CloudEvents.", webhooks.NVSentinelEvent
    ),
    _webhook_of("xid", "Take lines of a kernel log.", webhooks.KernelLog),
)
