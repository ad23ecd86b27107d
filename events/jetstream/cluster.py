"""A connection to one cluster: its names on the server, and calls that outlast a fail-over.

Every call to JetStream is an *attempt* that `Cluster.once` or `Cluster.retry` makes. An attempt has three
possible ends: an answer; Unavailable, after which it is unknown whether the server acted; or another
KeelrackError, which waiting will not mend. `retry` repeats the second kind, so its attempts must be
idempotent. An attempt asks for a repeat by raising TimeoutError.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, TypeVar

import anyio
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.api import RawStreamMsg, StreamInfo
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception_type,
    stop_after_delay,
    wait_exponential,
)

from keelrack.events.errors import Denied, KeelrackError, NoCluster, Unavailable
from keelrack.events.jetstream.access import access_options, explain_failure
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.nats_client import Pipeline, TolerantClient
from keelrack.events.tasks import last_words

Stream = Literal["EVENTS", "JOURNAL", "COMMANDS", "NOTICES", "LEASES"]
T = TypeVar("T")

REQUEST_TIMEOUT_S = 2.0
CLIENT_PATIENCE_S = 20.0  # a stream takes up to 8 s to elect a new leader
_LEAVE_AFTER_S = 8.0  # most elections are over by then
_LEAST_STAY_S = 3.0
_CONNECT_TIMEOUT_S = 5.0
_HEADER_ROOM = 16 * 1024  # the server counts headers toward its limit, and hangs up beyond it
_MOST_OPEN_QUERIES = 16
_STREAM_NOT_FOUND = 10059
# Errors that pass, though their code is not 503: from a server between elections or one whose peers are
# away, for too many requests, and for a stream that has all the consumers it may.
_PASSING = (10007, 10009, 10012, 10026, 10041, 10118, 10119, 10167)
_PROBE_EVERY_S = 1.5
_PEER_SILENCE_NS = 4 * 10**9  # a stream's leader hears from each replica every second
_DENIAL = re.compile(r'permissions violation for (\w+ to "[^"]*")')

_log = logging.getLogger("keelrack.nats")
_log.addHandler(logging.NullHandler())


class Cluster:
    """Made by `connect`. `nc` and `js` are nats-py's client and JetStream context.

    `troubled_at` is the monotonic time at which the connection was last lost, or a call went unanswered.
    `leaderless_at` is when a query last found no scheduler, and `open_queries` has a place for each query
    that may be under way.
    """

    def __init__(self, endpoint: Endpoint, patience_s: float) -> None:
        self.endpoint = endpoint
        self.name = endpoint.cluster
        self.patience_s = patience_s
        self.nc = TolerantClient()
        self.js = self.nc.jetstream(timeout=REQUEST_TIMEOUT_S)
        self.pipeline = Pipeline(self.nc)
        self.disconnects = 0
        self.troubled_at = -math.inf
        self.leaderless_at = -math.inf
        self.open_queries = anyio.Semaphore(_MOST_OPEN_QUERIES)
        self._connected_at = time.monotonic()
        self._probing: asyncio.Task[None] | None = None
        self._unanswered_since: float | None = None
        self._warned_at = -math.inf
        self._last_error: Exception | None = None
        self._denial: tuple[float, str] = (-math.inf, "")

    def __str__(self) -> str:
        return f"cluster {self.name!r} at {self.endpoint.address}"

    def subject(self, *tokens: str) -> str:
        return ".".join(("keelrack", self.name, *tokens))

    def stream(self, kind: str) -> str:
        return f"KEELRACK_{self.name}_{kind}"

    @property
    def most_bytes(self) -> int:
        """The largest body that is safe to publish. A server set to allow more may be replaced."""
        return min(self.nc.max_payload, 2**20) - _HEADER_ROOM

    @property
    def clustered(self) -> bool:
        return bool(self.nc._server_info.get("cluster"))

    @property
    def answers(self) -> bool:
        """Whether the connection is up, and JetStream answered the latest probe if there are any."""
        return self.nc.is_connected and self._unanswered_since is None

    def watch(self, kind: Stream) -> None:
        """Have a service's connection probe a stream that it may look at, from now on. The first stands."""
        if self._probing is None and self.patience_s == math.inf:
            self._probing = asyncio.create_task(self._probe(kind))

    @asynccontextmanager
    async def listening(
        self, subject: str, hear: Callable[[Msg], Awaitable[None]] | None = None, **options: Any
    ) -> AsyncIterator[Subscription]:
        """A subscription for the length of the block. The `options` are those of nats-py's `subscribe`."""
        subscription = await self.nc.subscribe(subject, cb=hear, **options)
        try:
            yield subscription
        finally:
            with last_words():
                await subscription.unsubscribe()

    async def leave_if_silent(
        self, since: float, limit_s: float = _LEAVE_AFTER_S, stay_s: float = _LEAST_STAY_S
    ) -> bool:
        """Move to the next server after that long a silence, once this one has had `stay_s` to end it.

        A server that has lost its peers still answers pings, so nats-py would stay with it for ever.
        """
        now = time.monotonic()
        overdue = now - since >= limit_s and now - self._connected_at > stay_s
        if not (overdue and self.clustered and self.nc.is_connected):
            return False
        _log.warning("no answer through %s; trying another server", self.nc._server_info.get("server_name"))
        await self.nc.force_reconnect()
        return True

    async def retry(self, what: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat an idempotent call through outages, for as long as this connection's patience lasts.

        `what` completes the sentence "could not ...".
        """
        started = time.monotonic()

        async def again() -> T:
            await self.leave_if_silent(started)
            return await self.once(what, attempt)

        try:
            return await self.once(what, attempt)  # tenacity's set-up is too slow for the usual case
        except Unavailable:
            retrying = AsyncRetrying(
                sleep=anyio.sleep,
                retry=retry_if_exception_type(Unavailable),
                wait=wait_exponential(multiplier=0.05, max=0.5),
                stop=stop_after_delay(self.patience_s),
                before_sleep=self._log_long_wait,
                reraise=True,
            )
        return await retrying(again)

    async def once(self, what: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Make a call, and turn nats-py's errors into ones that name the cluster and the cause."""
        await anyio.lowlevel.checkpoint_if_cancelled()  # nats-py can swallow a cancellation
        started = time.monotonic()
        try:
            if self.nc.is_connected:
                return await attempt()
            cause = "the connection is down"
        except APIError as error:
            if error.err_code == _STREAM_NOT_FOUND:
                advice = "start `keelrack up` or `keelrack scheduler` there, or check --cluster"
                raise NoCluster(f"there is no {self}; {advice}") from None
            if error.code not in (None, 503) and error.err_code not in _PASSING:
                raise KeelrackError(f"could not {what} of {self}: {error.description}") from error
            cause = error.description or "JetStream does not answer"
            # In a cluster, another server may have JetStream.
            if not (self.clustered or self.nc._server_info.get("jetstream")):
                server = f"the NATS server at {self.endpoint.address}"
                raise KeelrackError(f"{server} has no JetStream; start it with -js") from None
        except (TimeoutError, OSError, nats.errors.Error, NoStreamResponseError) as error:
            cause = str(error).removeprefix("nats: ") or "no answer in time"
        self.check_access(started)
        self.troubled_at = time.monotonic()
        raise Unavailable(f"could not {what} of {self}: {cause}")

    def check_access(self, since: float) -> None:
        """Raise if silence since that monotonic time is due to something that waiting will not mend."""
        if self.nc.is_closed:
            raise KeelrackError(
                f"the connection to {self} was closed: {self.nc.last_error or 'by its owner'}"
            )
        denied_at, action = self._denial
        if denied_at >= since:
            raise Denied(
                f"the NATS user may not {action} on {self.endpoint.address}; see docs/operating/access.md"
            )

    async def info(self, kind: Stream) -> StreamInfo:
        info = await self.retry(f"look at the {kind.lower()}", lambda: self.look(kind))
        self.watch(kind)
        return info

    async def look(self, kind: Stream) -> StreamInfo:
        """An attempt, for `once` or `retry`."""
        info: StreamInfo = StreamInfo.from_response(await self.look_raw(kind))
        return info

    async def look_raw(self, kind: Stream) -> dict[str, Any]:
        """A replica that is cut off answers too, with what it last knew. That counts as no answer."""
        info = await self.js._api_request(f"$JS.API.STREAM.INFO.{self.stream(kind)}", b"", REQUEST_TIMEOUT_S)
        if not _has_quorum(info.get("cluster", {}), info["config"]["num_replicas"]):
            raise TimeoutError("the server is out of touch with the stream's other replicas")
        return info

    async def check_exists(self, kind: Stream) -> None:
        """After a silence: a mistyped --cluster deserves its own message, and at once."""
        with suppress(Denied, Unavailable):
            await self.once("look", lambda: self.look(kind))

    async def message(self, kind: Stream, seq: int) -> RawStreamMsg | None:
        """The message that a stream holds at `seq`, if any."""

        async def get() -> RawStreamMsg | None:
            try:
                return await self.js.get_msg(self.stream(kind), seq)
            except NotFoundError as error:
                if error.err_code == _STREAM_NOT_FOUND:
                    raise
                return None

        return await self.retry(f"read the {kind.lower()}", get) if seq > 0 else None

    async def _probe(self, kind: Stream) -> None:
        while self._probing and not self.nc.is_closed:
            await anyio.sleep(_PROBE_EVERY_S)
            asked_at = time.monotonic()
            try:
                await self.once("probe", lambda: self.look(kind))
            except Unavailable:
                self._unanswered_since = self._unanswered_since or asked_at
                await self.leave_if_silent(self._unanswered_since)
            except KeelrackError:  # an answer all the same, which the service's own calls will meet
                self._unanswered_since = None
            else:
                self._unanswered_since = None

    def _log_long_wait(self, call: RetryCallState) -> None:
        """Once a minute, however many calls are waiting."""
        if call.outcome and (call.seconds_since_start or 0) > 5 and time.monotonic() - self._warned_at > 60:
            self._warned_at = time.monotonic()
            _log.warning("%s; trying again", call.outcome.exception())

    async def _open(self) -> None:
        options = access_options(self.endpoint)
        try:
            with anyio.fail_after(_CONNECT_TIMEOUT_S):
                await self.nc.connect(
                    self.endpoint.servers,
                    name="keelrack",
                    error_cb=self._on_error,
                    disconnected_cb=self._on_disconnect,
                    reconnected_cb=self._on_reconnect,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0.25,  # type: ignore[arg-type]
                    ping_interval=2,
                    max_outstanding_pings=3,
                    **options,
                )
        except (TimeoutError, OSError, nats.errors.Error) as error:
            raise explain_failure(self.endpoint, self._last_error or error, self.nc._server_info) from None
        # A first connection that fails is a mistake to report; a later one is an outage to sit out.
        self.nc.options["max_reconnect_attempts"] = -1
        # The servers were shuffled once. Taking them in turn from here on puts the one just left last.
        self.nc.options["dont_randomize"] = True

    async def _on_error(self, error: Exception) -> None:
        if denial := _DENIAL.search(str(error)):
            deaf = denial[1].startswith('subscription to "_inbox')  # then no later call can succeed either
            action = denial[1].replace("subscription", "subscribe", 1)
            self._denial = (math.inf if deaf else time.monotonic(), action)
        elif str(error) != str(self._last_error):
            _log.debug("NATS error: %r", error)
        self._last_error = error

    async def _on_reconnect(self) -> None:
        self._connected_at = self.troubled_at = time.monotonic()

    async def _on_disconnect(self) -> None:
        self.disconnects += 1
        self._connected_at = math.inf  # nats-py counts as connected a little before it calls back
        self.troubled_at = time.monotonic()
        self.pipeline.give_up()
        if self.nc.is_reconnecting:
            _log.warning("lost the connection to %s; trying again", self.endpoint.address)


@asynccontextmanager
async def connect(endpoint: Endpoint, *, patient: bool = False) -> AsyncIterator[Cluster]:
    """Connect, or say within seconds why not. Services are `patient`: their calls sit out any outage."""
    cluster = Cluster(endpoint, math.inf if patient else CLIENT_PATIENCE_S)
    try:
        await cluster._open()
        yield cluster
    finally:
        probing, cluster._probing = cluster._probing, None
        if probing:
            probing.cancel()
        with last_words(2), suppress(AssertionError):
            await cluster.nc.close()


def _has_quorum(group: Mapping[str, Any], copies: int) -> bool:
    """`active` is the time since the leader heard from a replica, and 0 if it never has."""
    in_touch = sum(0 < peer.get("active", 0) < _PEER_SILENCE_NS for peer in group.get("replicas", ()))
    return copies <= 1 or (bool(group.get("leader")) and 2 * (1 + in_touch) > copies)
