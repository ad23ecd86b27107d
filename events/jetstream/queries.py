"""Questions to the leading scheduler. It answers from its state, in as many messages as that takes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, TypeVar

import anyio
import msgspec
import nats.errors
from nats.aio.msg import Msg

from keelrack.events.codec import encode
from keelrack.events.errors import BadInput, KeelrackError, NoLeader
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.owners import user_of_token
from keelrack.events.schema import JobSubmitted, Settings, type_of
from keelrack.events.schema.listing import MOST_PAGE_JOBS, PAGE_JOBS, JobFilter, JobPage
from keelrack.events.schema.reports import Explanation, JobStatus, Plan, RackStatus, Status
from keelrack.events.tasks import keep_trying

T = TypeVar("T")
RunKey = tuple[str | None, int | None]  # a run's name, its id, or both

MOST_RUNS = 1_000

_PART_HEADER = "Keelrack-Part"
_LEADER_WAIT_S = 6.0  # longer than a take-over
_FIRST_WORD_S = 2.0
_ANSWER_WAIT_S = 15.0
_AT_WORK = {_PART_HEADER: "0/0"}
_AT_WORK_EVERY_S = 2.0


class _Query(msgspec.Struct, frozen=True, tag_field="type"):
    pass


class StatusQuery(_Query, frozen=True, tag="status"):
    most_waiting: int = 200


class SettingsQuery(_Query, frozen=True, tag="settings"):
    pass


class RunsQuery(_Query, frozen=True, tag="runs"):
    runs: Annotated[list[RunKey], msgspec.Meta(max_length=MOST_RUNS)]


class JobsQuery(_Query, frozen=True, tag="jobs"):
    """An `overview` has up to `limit` placed, `limit` waiting and `limit` ended jobs, and no next page."""

    filter: JobFilter = JobFilter()
    before: Annotated[int, msgspec.Meta(ge=0)] | None = None
    limit: Annotated[int, msgspec.Meta(ge=0, le=MOST_PAGE_JOBS)] = PAGE_JOBS
    overview: bool = False


class RackQuery(_Query, frozen=True, tag="rack"):
    rack: str | None = None
    node: str | None = None


class ExplainQuery(_Query, frozen=True, tag="explain"):
    job: str


class DryRunQuery(_Query, frozen=True, tag="dry_run"):
    event: msgspec.Raw


class DefragQuery(_Query, frozen=True, tag="defrag"):
    pass


SlowQuery = ExplainQuery | DryRunQuery | DefragQuery  # these search or forecast, and the rest only look up
Query = StatusQuery | SettingsQuery | RunsQuery | JobsQuery | RackQuery | SlowQuery


class QueryAnswer(msgspec.Struct, frozen=True, omit_defaults=True):
    """`seq` is the last record that the result reflects."""

    seq: int = 0
    result: msgspec.Raw = msgspec.Raw(b"null")
    error: str | None = None
    bad_input: bool = False


async def ask_status(cluster: Cluster, most_waiting: int = 200) -> Status:
    return await _ask(cluster, StatusQuery(most_waiting), Status)


async def ask_settings(cluster: Cluster) -> Settings:
    return await _ask(cluster, SettingsQuery(), Settings)


async def ask_job(cluster: Cluster, job: str) -> JobStatus | None:
    return (await ask_runs(cluster, [(job, None)]))[0]


async def ask_runs(cluster: Cluster, runs: list[RunKey]) -> list[JobStatus | None]:
    return await _ask(cluster, RunsQuery(runs), list[JobStatus | None])


async def ask_jobs(cluster: Cluster, query: JobsQuery) -> JobPage:
    return await _ask(cluster, query, JobPage)


async def ask_rack(cluster: Cluster, rack: str | None = None, node: str | None = None) -> RackStatus | None:
    """A rack, by its own name or by that of one of its nodes."""
    return await _ask(cluster, RackQuery(rack, node), RackStatus | None)


async def ask_explain(cluster: Cluster, job: str) -> Explanation | None:
    return await _ask(cluster, ExplainQuery(job), Explanation | None)


async def ask_dry_run(cluster: Cluster, job: JobSubmitted) -> Explanation:
    """Raises BadInput, with the scheduler's reason, if the job would be rejected."""
    return await _ask(cluster, DryRunQuery(msgspec.Raw(encode(job))), Explanation)


async def ask_defrag_plans(cluster: Cluster) -> list[Plan]:
    return await _ask(cluster, DefragQuery(), list[Plan])


def asker_of(message: Msg) -> str | None:
    """Of a request for output. A user's subjects have the name as their sixth token, and others have none."""
    tokens = message.subject.split(".")
    return user_of_token(tokens[5]) if len(tokens) > 5 else None


def goes_to_an_inbox(message: Msg) -> bool:
    """An answer may hold text of the asker's choosing, and NATS lets it go to any subject that they name."""
    return message.reply.startswith(("_INBOX", "_R_."))  # the second is of a request from another account


@asynccontextmanager
async def while_awaited(cluster: Cluster, request: Msg) -> AsyncIterator[None]:
    """Run the block that answers a request, and cancel it if the asker has left.

    An empty part 0 tells the asker that a leader is at work, which a frozen one's subscription does not.
    It goes as a request that nobody answers, because then the server says when nobody hears it.
    """

    async def keep_in_touch() -> None:
        with suppress(OSError, nats.errors.Error):
            while True:
                with suppress(TimeoutError):
                    await cluster.nc.request(request.reply, b"", _AT_WORK_EVERY_S, headers=_AT_WORK)
                    break  # no asker of ours, and it must not set the pace
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_in_touch)
        with suppress(OSError, nats.errors.Error):  # the asker tries again
            yield
        tasks.cancel_scope.cancel()


async def send_answer(cluster: Cluster, request: Msg, answer: QueryAnswer) -> None:
    body, size = encode(answer), cluster.most_bytes
    starts = range(0, len(body), size)
    for part, start in enumerate(starts, 1):
        headers = {_PART_HEADER: f"{part}/{len(starts)}"}
        await cluster.nc.publish(request.reply, body[start : start + size], headers=headers)


async def _ask(cluster: Cluster, query: Query, result: type[T] | Any) -> T:
    """The scheduler answers few at a time, so a crowd waits here, where waiting is not taken for silence."""
    asked_at = time.monotonic()
    async with cluster.open_queries:
        if cluster.leaderless_at > asked_at:  # or each of a crowd would wait out the same absence in turn
            raise _no_leader(cluster)
        answer = await _insist(cluster, query)
    if answer.error is not None:
        raise (BadInput if answer.bad_input else KeelrackError)(answer.error)
    return msgspec.json.decode(answer.result, type=result)


async def _insist(cluster: Cluster, query: Query) -> QueryAnswer:
    with suppress(NoLeader):
        return await _try(cluster, query)
    await cluster.check_exists("EVENTS")
    try:
        return await keep_trying(lambda: _try(cluster, query), NoLeader, every_s=0.1, for_s=_LEADER_WAIT_S)
    except NoLeader:
        cluster.leaderless_at = time.monotonic()
        raise


async def _try(cluster: Cluster, query: Query) -> QueryAnswer:
    parts: dict[int, bytes] = {}
    sent_at, wait_s = time.monotonic(), _FIRST_WORD_S
    with suppress(TimeoutError, OSError, nats.errors.Error):
        async with cluster.listening(inbox := cluster.nc.new_inbox()) as replies:
            await cluster.nc.publish(cluster.subject("queries", type_of(query)), encode(query), inbox)
            while numbers := ((reply := await replies.next_msg(wait_s)).headers or {}).get(_PART_HEADER):
                part, count = map(int, numbers.split("/"))
                wait_s = _ANSWER_WAIT_S
                if part:
                    parts[part] = reply.data
                    if len(parts) == count:
                        body = b"".join(parts[n + 1] for n in range(count))
                        return msgspec.json.decode(body, type=QueryAnswer)
    cluster.check_access(sent_at)
    raise _no_leader(cluster)


def _no_leader(cluster: Cluster) -> NoLeader:
    return NoLeader(f"no scheduler of {cluster} answers; start `keelrack scheduler` or `keelrack up`")
