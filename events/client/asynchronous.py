"""The client for asyncio programs."""

import math
import uuid
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn, Self, Unpack, cast

import anyio
from msgspec.structs import replace

from keelrack.events.client.arguments import (
    Access,
    FeedFilters,
    Filters,
    checked,
    endpoint_of,
    feed_filter,
    job_event,
    job_name,
    jobs_query,
)
from keelrack.events.client.listening import Listener, NoticeRouter
from keelrack.events.client.lookups import Lookups
from keelrack.events.client.results import Receipt, Rejected, Unanswered, UnknownJob, WaitTimeout
from keelrack.events.errors import BadInput, KeelrackError, NoLeader, Unavailable
from keelrack.events.jetstream import queries
from keelrack.events.jetstream.cluster import Cluster, connect
from keelrack.events.jetstream.inbox import publish_events
from keelrack.events.jetstream.job_feed import feed_position, follow_feed, start_of
from keelrack.events.jetstream.notices import Heard
from keelrack.events.owners import login_name, sent_by
from keelrack.events.schema import Duplicate, Event, JobCancelled, JobSubmitted, Reject
from keelrack.events.schema.listing import PAGE_JOBS, FeedItem, JobPage
from keelrack.events.schema.reports import Explanation, JobStatus, Status
from keelrack.events.tasks import keep_trying

ANSWER_S = 30.0
_POLL_S = 1.0  # some changes of state have no notice, so a watch also asks
_END_POLL_S = 10.0  # an end has one, which only a restore of the cluster can lose


class _Session(NamedTuple):
    connection: Cluster
    router: NoticeRouter
    lookups: Lookups


class AsyncClient:
    """Use it in `async with`. Any number of tasks may share one.

    `url` and `cluster` default to KEELRACK_URL and KEELRACK_CLUSTER. `source` names this program in
    the journal, and `answer_s` is how long to wait for the scheduler's verdict on an event.
    """

    def __init__(
        self,
        url: str | None = None,
        cluster: str | None = None,
        *,
        source: str | None = None,
        answer_s: float = ANSWER_S,
        **access: Unpack[Access],
    ) -> None:
        self._target = url, cluster, access
        self._source = source
        self._answer_s = answer_s
        self._login = login_name()
        self._stack = AsyncExitStack()
        self._borrowed: Cluster | None = None
        self._session: _Session | None = None

    @classmethod
    def over(
        cls,
        connection: Cluster,
        *,
        source: str | None = None,
        answer_s: float = ANSWER_S,
        login: str | None = None,
    ) -> Self:
        """A client on a connection that is open already, and stays so. For Keelrack's own use.

        It may be passing on other people's jobs, so it gives them an owner only if it has a `login`.
        """
        client = cls(source=source, answer_s=answer_s)
        client._borrowed, client._login = connection, login
        return client

    async def __aenter__(self) -> Self:
        connection = self._borrowed or await self._stack.enter_async_context(
            connect(endpoint_of(*self._target))
        )
        self._session = _Session(connection, NoticeRouter(connection), Lookups(connection))
        self._stack.push_async_callback(self._session.router.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._session = None
        await self._stack.aclose()

    @property
    def connection(self) -> Cluster:
        """For Keelrack's own use."""
        return self._opened().connection

    @property
    def user(self) -> str | None:
        """Who owns the jobs that this client submits: the user of its credentials, or else the login name."""
        return self.connection.endpoint.owner or self._login

    async def submit(self, /, job: str, **fields: Any) -> Receipt:
        """Return once the job is queued. With an `id` of your own, a repeated call submits it only once.

        The fields are those of `JobSubmitted` and of its `Run`.
        """
        return await self.send(job_event(job, fields))

    async def cancel(self, job: str | int) -> Receipt:
        """Return once the cancellation is recorded. `wait` tells when the job has left its nodes.

        A number is a run's `job_id`, and never reaches a later job of the same name.
        """
        if isinstance(job, int):
            return await self.send(JobCancelled(job=(await self.job(job)).job, job_id=job))
        return await self.send(JobCancelled(job=job))

    async def send(self, event: Event) -> Receipt:
        """Send any event. Raises Rejected with the scheduler's reason, or Unanswered if none decides."""
        (receipt,) = await self.send_all([event])
        if receipt.outcome == "rejected":
            raise Rejected(receipt.reason or "")
        if receipt.outcome == "stored":
            raise Unanswered(
                f"no scheduler of {self.connection} answered within {self._answer_s:g} s. The event is "
                f"stored (id {receipt.id}) and takes effect when one runs; do not send it again",
                receipt.id,
            )
        return receipt

    async def send_all(self, events: Iterable[Event], *, wait: bool = True) -> list[Receipt]:
        """Send events in order, and return a receipt for each. If one is invalid, none is sent."""
        connection, router, _ = self._opened()
        call = uuid.uuid4().hex
        stamped: list[Event] = [
            checked(self._signed(replace(event, id=event.id or f"{call}-{index}")))
            for index, event in enumerate(events)
        ]
        receipts = [Receipt(outcome="stored", id=event.id or "") for event in stamped]
        waiting: dict[tuple[str, str | None], deque[int]] = defaultdict(deque)
        if wait and stamped:
            await router.open()
            for index, event in enumerate(stamped):
                waiting[event.source or "", event.id].append(index)
        with router.listen(waiting) as verdicts:
            await publish_events(connection, stamped)
            seqs = set()  # a notice may come twice, and one id may be in the batch twice
            while waiting and (heard := await verdicts.next(self._answer_s)):
                key = heard.source or "", heard.id
                if key in waiting and heard.seq not in seqs:
                    seqs.add(heard.seq)
                    index = waiting[key].popleft()
                    receipts[index] = _receipt(stamped[index], heard)
                    if not waiting[key]:
                        del waiting[key]
        if waiting:
            router.doubt()
        return receipts

    async def wait(
        self, job: str | int, until: Literal["running", "ended"] = "ended", timeout_s: float | None = None
    ) -> JobStatus:
        """The job's status once it is running, or has ended, whichever way: look at its `outcome`."""
        if until not in ("running", "ended"):
            raise BadInput(f"`until` is 'running' or 'ended', not {until!r}")
        limit_s = math.inf if timeout_s is None else timeout_s
        status = await self._first_status(job, min(self._answer_s, limit_s))
        poll_s = _END_POLL_S if until == "ended" else _POLL_S
        with anyio.move_on_after(limit_s):
            async with aclosing(self._follow(status, poll_s)) as changes:
                async for status in changes:
                    if status.state in (until, "ended"):
                        break
        if status.state in (until, "ended"):
            return status
        raise WaitTimeout(f"job {job!r} is still {status.state} after {timeout_s:g} s")

    async def watch(self, job: str | int) -> AsyncGenerator[JobStatus, None]:
        """The job's status now, and after each change that it sees, until the job has ended."""
        async with aclosing(self._follow(await self._first_status(job, self._answer_s), _POLL_S)) as changes:
            async for status in changes:
                yield status

    async def job(self, job: str | int) -> JobStatus:
        """A name stands for the run that has it, or had it last. A number is a run's `job_id`."""
        run = (None, job) if type(job) is int else (job_name(cast(str, job)), None)
        return await self._opened().lookups.status(run) or self._unknown(job)

    async def jobs(
        self, *, before: int | None = None, limit: int = PAGE_JOBS, **wanted: Unpack[Filters]
    ) -> JobPage:
        """A page of live and recently ended jobs, newest first. Its `next` is the next page's `before`."""
        return await queries.ask_jobs(self.connection, jobs_query(wanted, before=before, limit=limit))

    async def explain(self, job: str | int) -> Explanation:
        if isinstance(job, str):
            return await queries.ask_explain(self.connection, job_name(job)) or self._unknown(job)
        if (status := await self.job(job)).state != "waiting":
            return Explanation(job=status)
        explanation = await self.explain(status.job)
        return explanation if explanation.job.job_id == job else Explanation(job=await self.job(job))

    async def feed(
        self, after: int | None = None, **wanted: Unpack[FeedFilters]
    ) -> AsyncGenerator[FeedItem, None]:
        """The jobs' notices that follow the position `after`, or all that are kept. It never ends.

        Raises FeedGap if some of them are no longer kept, or if the position is from before a restore.
        """
        passing, start = feed_filter(wanted), await start_of(self.connection, after)
        async with follow_feed(self.connection, start, passing) as feed:
            while True:
                # The reader keeps its place through an outage.
                for item in await keep_trying(feed.read, Unavailable, every_s=0):
                    yield item

    async def position(self) -> int:
        """Where the feed ends now, so that `feed(after=position)` has all that happens from here on."""
        return await feed_position(self.connection)

    async def dry_run(self, /, job: str, **fields: Any) -> Explanation:
        """What would happen to the job if it were submitted now."""
        event = cast(JobSubmitted, self._signed(job_event(job, fields)))
        try:
            return await queries.ask_dry_run(self.connection, event)
        except BadInput as error:
            raise Rejected(str(error)) from None

    async def status(self, most_waiting: int = 200) -> Status:
        return await queries.ask_status(self.connection, most_waiting)

    async def _first_status(self, job: str | int, patience_s: float) -> JobStatus:
        """A wait that begins during a fail-over sits it out too."""
        return await keep_trying(lambda: self.job(job), NoLeader, every_s=0, for_s=patience_s)

    async def _follow(self, status: JobStatus, poll_s: float) -> AsyncGenerator[JobStatus, None]:
        _, router, lookups = self._opened()
        look = partial(lookups.status, (status.job, status.job_id))
        with router.listen([status.job]) as notices:
            await router.open()
            yield status
            while status.state != "ended":
                # The job outlives an outage of the scheduler, and so does this.
                found = await keep_trying(look, Unavailable, every_s=0)
                latest = found or await self._ending(status, notices)
                if (latest.state, latest.generation) != (status.state, status.generation):
                    status = latest
                    yield status
                if status.state != "ended":
                    await notices.next(poll_s)

    async def _ending(self, status: JobStatus, notices: Listener) -> JobStatus:
        """So many jobs have ended since that only the notice still knows how this one did."""
        while (end := notices.ends.get(status.job_id)) is None:
            if await notices.next(self._answer_s) is None:
                raise UnknownJob(f"job {status.job!r} has ended, and its outcome is no longer remembered")
        return replace(
            status, state="ended", slices=(), reason=end.reason, outcome=end.outcome, exit_code=end.exit_code
        )

    def _signed(self, event: Event) -> Event:
        """A trusted sender's updates and cancellations name no user, so they hold for anybody's job."""
        event = replace(event, source=event.source or self._source)
        if owner := self.connection.endpoint.owner:
            return sent_by(owner, event)
        if isinstance(event, JobSubmitted) and event.user is None:
            return replace(event, user=self._login)
        return event

    def _unknown(self, job: str | int) -> NoReturn:
        known_as = f"is called {job!r}" if isinstance(job, str) else f"has the id {job}"
        raise UnknownJob(f"no job {known_as} in {self.connection}")

    def _opened(self) -> _Session:
        if self._session is None:
            raise KeelrackError(
                "the client is not connected; use it in `async with AsyncClient() as client:`"
            )
        return self._session


def _receipt(event: Event, heard: Heard) -> Receipt:
    receipt = Receipt(outcome="accepted", id=heard.id or "", seq=heard.seq)
    match heard.notice:
        case Reject(reason=reason) | Duplicate(conflict=str(reason)):
            return replace(receipt, outcome="rejected", reason=reason)
        case Duplicate(job_id=job_id):
            return replace(receipt, outcome="duplicate", job_id=job_id)
        case _:
            return replace(receipt, job_id=heard.seq if isinstance(event, JobSubmitted) else None)
