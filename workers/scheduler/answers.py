"""Answering queries from the leader's state, off the loop that decides.

There are two lanes, each with one thread: one for what only looks something up, and one for what searches or
forecasts. So no number of `explain`s holds up a listing, and deciding keeps its share of the interpreter.
Within a lane users take turns, and a query is dropped as soon as its asker is found to have left.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn, assert_never, get_args
from weakref import WeakValueDictionary

import anyio
import anyio.abc
import msgspec
import nats.errors
import structlog
from nats.aio.msg import Msg

from keelrack.core import State
from keelrack.core.queries import listing, views
from keelrack.core.queries.explain import defrag_plans, dry_run, explain
from keelrack.core.queries.forecast import Forecasts
from keelrack.events.codec import decode_event, encode
from keelrack.events.errors import BadInput
from keelrack.events.jetstream import queries
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.lease import Lease
from keelrack.events.jetstream.queries import Query, QueryAnswer, goes_to_an_inbox
from keelrack.events.schema import JobSubmitted, type_of
from keelrack.workers.following.checkpoints import Checkpoint
from keelrack.workers.scheduler.leader import Leader

_BACKLOG_WAIT_S = 3.0
_MOST_QUICK = 8_192
_MOST_SLOW = 256
_SLOW = tuple(f".{type_of(kind)}" for kind in get_args(queries.SlowQuery))
_BUSY = QueryAnswer(error="the scheduler has too many such questions open; ask again in a moment")

_queries: msgspec.json.Decoder[Query] = msgspec.json.Decoder(Query)
log = structlog.get_logger()


class _Lane:
    def __init__(self, leader: Leader, most_open: int) -> None:
        self.room = most_open
        self.thread = ThreadPoolExecutor(1)
        self._leader = leader
        self._forecasts = Forecasts()
        self._turns: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def answer(self, request: Msg) -> QueryAnswer:
        """Replies go to a subject under the user's name, which tells whose turn this is."""
        async with self._turns.setdefault(request.reply.partition(".")[2].partition(".")[0], anyio.Lock()):
            now = self._leader.checkpoint, self._leader.time.now_ms()
            return await asyncio.wrap_future(self.thread.submit(_answer, *now, request, self._forecasts))


class _CatchUp:
    """Waits until the events sent before a query are decided. Queries share one look at the inbox."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._wanted = asyncio.Event()
        self._next = asyncio.Event()

    async def wait(self) -> None:
        self._wanted.set()
        # Counted from the backlog's start, so that in a long flood a query is answered at once.
        with anyio.move_on_after(_BACKLOG_WAIT_S - self._leader.waiting.busy_s):
            await self._next.wait()

    async def keep_looking(self) -> NoReturn:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            done, self._next = self._next, asyncio.Event()
            await self._leader.wait_for_backlog()
            done.set()


async def answer_queries(
    cluster: Cluster, lease: Lease, leader: Leader, *, task_status: anyio.abc.TaskStatus[None]
) -> None:
    quick, slow = _Lane(leader, _MOST_QUICK), _Lane(leader, _MOST_SLOW)
    catch_up = _CatchUp(leader)

    async def serve(request: Msg, lane: _Lane) -> None:
        async with queries.while_awaited(cluster, request):
            await catch_up.wait()
            await queries.send_answer(cluster, request, await lane.answer(request))
        lane.room += 1

    listening = cluster.listening(cluster.subject("queries", "*"), pending_msgs_limit=_MOST_QUICK)
    try:
        async with listening as requests, anyio.create_task_group() as tasks:
            await cluster.info("EVENTS")  # after a round trip, the server knows of the subscription
            tasks.start_soon(catch_up.keep_looking)
            task_status.started()
            while True:
                request = await requests.next_msg(timeout=None)
                await anyio.lowlevel.checkpoint()  # however many are waiting, the loop gets its turn
                # An answer goes out with the scheduler's rights, so never to one of a cluster's subjects.
                if not (lease.held and goes_to_an_inbox(request)):
                    continue
                lane = slow if request.subject.endswith(_SLOW) else quick
                if lane.room:
                    lane.room -= 1
                    tasks.start_soon(serve, request, lane)
                else:
                    with suppress(OSError, nats.errors.Error):
                        await queries.send_answer(cluster, request, _BUSY)
    finally:
        for lane in (quick, slow):
            lane.thread.shutdown(wait=False)


def _answer(checkpoint: Checkpoint, time_ms: int, request: Msg, forecasts: Forecasts) -> QueryAnswer:
    try:
        query = _queries.decode(request.data)
        if not request.subject.endswith(f".{type_of(query)}"):
            raise BadInput(f"the query's `type` is {type_of(query)}, which its subject does not say")
        result = _result(checkpoint.state, query, time_ms, forecasts)
        return QueryAnswer(checkpoint.seq, msgspec.Raw(encode(result)))
    except (BadInput, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return QueryAnswer(checkpoint.seq, error=str(error)[:1000], bad_input=True)
    except Exception as error:  # no question may stop the scheduler
        log.exception("a query failed", subject=request.subject)
        return QueryAnswer(checkpoint.seq, error=f"the scheduler could not answer: {error!r:.300}")


def _result(state: State, query: Query, time_ms: int, forecasts: Forecasts) -> object:
    match query:
        case queries.StatusQuery():
            return views.status(state, time_ms, max(0, query.most_waiting))
        case queries.SettingsQuery():
            return state.settings
        case queries.RunsQuery():
            return listing.look_up(state, query.runs)
        case queries.JobsQuery(overview=True):
            return listing.overview(state, query.filter, query.limit, time_ms)
        case queries.JobsQuery():
            return listing.page(state, query.filter, query.before, query.limit, time_ms)
        case queries.RackQuery():
            rack = query.rack or views.rack_of(state, query.node or "")
            return views.rack_status(state, rack) if rack else None
        case queries.ExplainQuery():
            return explain(state, query.job, time_ms, forecasts)
        case queries.DryRunQuery():
            event = decode_event(bytes(query.event))
            if not isinstance(event, JobSubmitted):
                raise BadInput(f"a dry run takes a job.submitted, not a {type_of(event)}")
            return dry_run(state, event, time_ms)
        case queries.DefragQuery():
            return defrag_plans(state, time_ms)
        case _:
            assert_never(query)
