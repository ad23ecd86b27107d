"""The gateway's routes. Both the router and the OpenAPI description are made from these declarations."""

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
_STORED = {202: "Stored. No scheduler has answered yet, and one will decide when it runs."}
_HELD = {202: f"{_STORED[202]} Or the breaker holds a report for an operator."}
_NO_JOB = {404: "No job has that name."}
_LOST_POSITION = {410: "What followed that position is no longer kept, or it is from another journal."}

Reply = tuple[int, object]  # a status, and either a result or a whole response
Handler = Callable[[Call], Awaitable[Reply]]
_Batch = Annotated[list[Event], Meta(max_length=BATCH_EVENTS)]


class StatusParameters(Struct):
    waiting: Annotated[Count, Meta(description="How many waiting jobs to list.")] = 200


class JobsParameters(JobFilter, frozen=True):
    limit: Annotated[int, Meta(ge=0, le=MOST_PAGE_JOBS, description="How many jobs a page has.")] = PAGE_JOBS
    before: Annotated[Number, Meta(description="The `next` of the page before this one.")] | None = None


class RunPath(Struct):
    job_id: Number


class FeedPosition(Struct):
    position: int


@dataclass
class Operation:
    """A decorator that declares a route. The function gives its name, and the docstring its summary.

    `result`, `body` and `query` are types. `answers` are the other statuses that carry a `result`.
    """

    method: str
    path: str
    result: Any
    body: Any = None
    query: type[Struct] | None = None
    answers: dict[int, str] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    streams: bool = False  # its answer is server-sent events, each with a `result` as its data

    def __call__(self, handle: Handler, name: str = "", summary: str = "") -> Handler:
        self.handle, self.name, self.summary = handle, name or handle.__name__, summary or handle.__doc__
        OPERATIONS.append(self)
        return handle


OPERATIONS: list[Operation] = []


@Operation(
    "POST", "/v1/events", Receipt, Event, answers=_STORED | {409: "Rejected: the event changed nothing."}
)
async def send_event(call: Call) -> Reply:
    """Send one event, as plain JSON or a CloudEvent in either mode, and hear the scheduler's verdict."""
    (receipt,) = await call.client.send_all([call.event(await call.body(), call.request.headers)])
    return _STATUS_OF[receipt.outcome], receipt


@Operation("POST", "/v1/events/batch", list[Receipt], _Batch, answers=_STORED)
async def send_events(call: Call) -> Reply:
    """Send events in order, as an array or one a line. If one is invalid, none is sent."""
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


@Operation("POST", "/v1/dry-run", Explanation, JobSubmitted, errors={409: "The job would be rejected."})
async def dry_run(call: Call) -> Reply:
    """What would happen to a job if it were submitted now."""
    if not isinstance(event := call.event(await call.body(), call.request.headers), JobSubmitted):
        raise BadInput("a dry run takes a job.submitted event")
    try:
        return 200, await ask_dry_run(call.client.connection, event)
    except BadInput as error:
        raise HTTPException(409, str(error)) from None


@Operation("GET", "/v1/status", Status, query=StatusParameters)
async def status(call: Call) -> Reply:
    """The racks, the placed jobs and the front of the queue."""
    return 200, await call.client.status(call.parameters(StatusParameters).waiting)


@Operation("GET", "/v1/jobs/{job}", JobStatus, errors=_NO_JOB)
async def job(call: Call) -> Reply:
    """One job."""
    return 200, await call.client.job(call.job)


@Operation("GET", "/v1/runs/{job_id}", JobStatus, errors={404: "No job has that id."})
async def run(call: Call) -> Reply:
    """One run by its id, even if a later job has taken its name."""
    path = read_parameters({"job_id": [call.request.path_params["job_id"]]}, RunPath)
    return 200, await call.client.job(path.job_id)


@Operation("GET", "/v1/jobs", JobPage, query=JobsParameters)
async def jobs(call: Call) -> Reply:
    """A page of the live and recently ended jobs, newest first."""
    given = call.parameters(JobsParameters)
    wanted = JobFilter(given.user, given.team, given.state, given.name)
    return 200, await ask_jobs(call.client.connection, JobsQuery(wanted, given.before, given.limit))


@Operation("GET", "/v1/feed/position", FeedPosition)
async def feed_position(call: Call) -> Reply:
    """Where the feed ends now."""
    return 200, FeedPosition(await call.client.position())


@Operation("GET", "/v1/explain/{job}", Explanation, errors=_NO_JOB)
async def explain(call: Call) -> Reply:
    """Why a job waits, or why it was moved or stopped."""
    return 200, await call.client.explain(call.job)


@Operation("GET", "/v1/feed", FeedItem, query=streams.FeedParameters, errors=_LOST_POSITION, streams=True)
async def feed(call: Call) -> Reply:
    """Every job's notices as server-sent events. An event's id is its position, and its data one item."""
    return 200, await streams.feed(call)


@Operation("GET", LOGS + "{job}", streams.LogLine, query=streams.LogParameters, errors=_NO_JOB, streams=True)
async def logs(call: Call) -> Reply:
    """A job's output as server-sent events, the last of which has the type `end` or `error`."""
    return 200, await streams.logs(call)


for source, summary, report in (
    ("alertmanager", "Take an Alertmanager notification.", webhooks.AlertmanagerNotification),
    ("nvsentinel", "Take NVSentinel health events, bare or as CloudEvents.", webhooks.NVSentinelEvent),
    ("xid", "Take lines of a kernel log.", webhooks.KernelLog),
):
    webhook = Operation(
        "POST", WEBHOOKS + source, webhooks.HealthResult, report, webhooks.WebhookParameters, _HELD
    )
    webhook(webhooks.take_report, f"{source}_webhook", summary)
