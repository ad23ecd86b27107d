"""A connection to one cluster: its names on the server, and calls that outlast a fail-over."""

import logging
import math
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Literal, TypeVar

import anyio
import nats.errors
from nats.js.api import RawStreamMsg, StreamInfo
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_delay, wait_exponential

from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.jetstream.access import access_options
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.jetstream.errors import Denied, NoCluster, Unavailable
from keelrack.events.jetstream.pipeline import Pipeline
from keelrack.events.jetstream.tolerant import TolerantClient

Stream = Literal["EVENTS", "JOURNAL", "COMMANDS", "NOTICES", "LEASES"]
T = TypeVar("T")

REQUEST_TIMEOUT_S = 2.0
CLIENT_PATIENCE_S = 20.0  # a stream takes up to 8 s to elect a new leader
_CONNECT_TIMEOUT_S = 5.0
_HEADER_ROOM = 16 * 1024  # the server counts headers toward its limit, and hangs up beyond it
_STREAM_NOT_FOUND = 10059
_DENIAL = re.compile(r'permissions violation for (\w+ to "[^"]*")')

_log = logging.getLogger("keelrack.nats")
_log.addHandler(logging.NullHandler())


class Cluster:
    """Made by `connect`. `nc` and `js` are nats-py's client and JetStream context."""

    def __init__(self, endpoint: Endpoint, patience_s: float) -> None:
        self.endpoint = endpoint
        self.name = endpoint.cluster
        self.patience_s = patience_s
        self.nc = TolerantClient()
        self.js = self.nc.jetstream(timeout=REQUEST_TIMEOUT_S)
        self.pipeline = Pipeline(self.nc)
        self.disconnects = 0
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

    async def retry(self, what: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat an idempotent call through outages, for as long as this connection's patience lasts.

        `what` completes the sentence "could not ...".
        """
        try:
            return await self.once(what, attempt)  # tenacity's set-up is too slow for the usual case
        except Unavailable:
            retrying = AsyncRetrying(
                sleep=anyio.sleep,
                retry=retry_if_exception(lambda error: isinstance(error, Unavailable)),
                wait=wait_exponential(multiplier=0.05, max=0.5),
                stop=stop_after_delay(self.patience_s),
                before_sleep=self._log_long_wait,
                reraise=True,
            )
        return await retrying(self.once, what, attempt)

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
                raise self.missing() from None
            if error.code is not None and error.code != 503:
                raise KeelrackError(f"could not {what} of {self}: {error.description}") from error
            cause = error.description or "JetStream does not answer"
            if not self.clustered:  # in a cluster, another server may have it
                self._require_jetstream()
        except (TimeoutError, OSError, nats.errors.Error, NoStreamResponseError) as error:
            cause = str(error).removeprefix("nats: ") or "no answer in time"
        self.check_access(started)
        raise Unavailable(f"could not {what} of {self}: {cause}")

    def check_access(self, since: float) -> None:
        """Raise if silence since that monotonic time is due to something that waiting will not mend."""
        if self.nc.is_closed:
            raise KeelrackError(
                f"the connection to {self} was closed: {self.nc.last_error or 'by its owner'}"
            )
        denied_at, action = self._denial
        if denied_at >= since:
            raise Denied(f"the NATS user may not {action} on {self.endpoint.address}; see docs/nats.md")

    def _require_jetstream(self) -> None:
        if not self.nc._server_info.get("jetstream"):
            raise KeelrackError(
                f"the NATS server at {self.endpoint.address} has no JetStream; start it with -js"
            )

    def missing(self) -> NoCluster:
        return NoCluster(
            f"there is no {self}; start `keelrack up` or `keelrack scheduler` there, or check --cluster"
        )

    async def info(self, kind: Stream) -> StreamInfo:
        return await self.retry(f"look at the {kind.lower()}", lambda: self.js.stream_info(self.stream(kind)))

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
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0.25,  # type: ignore[arg-type]
                    ping_interval=2,
                    max_outstanding_pings=3,
                    **options,
                )
        except (TimeoutError, OSError, nats.errors.Error) as error:
            raise _explain(self.endpoint, self._last_error or error, self.nc._server_info) from None
        # A first connection that fails is a mistake to report; a later one is an outage to sit out.
        self.nc.options["max_reconnect_attempts"] = -1

    async def _on_error(self, error: Exception) -> None:
        if denial := _DENIAL.search(str(error)):
            deaf = denial[1].startswith('subscription to "_inbox')  # then no later call can succeed either
            self._denial = (
                math.inf if deaf else time.monotonic(),
                denial[1].replace("subscription", "subscribe", 1),
            )
        elif str(error) != str(self._last_error):
            _log.debug("NATS error: %r", error)
        self._last_error = error

    async def _on_disconnect(self) -> None:
        self.disconnects += 1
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
        with anyio.move_on_after(2, shield=True), suppress(OSError, nats.errors.Error, AssertionError):
            await cluster.nc.close()


def _explain(endpoint: Endpoint, error: Exception, greeting: Mapping[str, object]) -> KeelrackError:
    cause = str(error).removeprefix("nats: ")
    # A server that refuses a client hangs up, and the reset can overtake its reason.
    hung_up = isinstance(error, ConnectionResetError | BrokenPipeError | nats.errors.UnexpectedEOF)
    no_certificate = hung_up and greeting.get("tls_verify") and not endpoint.tls_cert
    if "authorization" in cause.lower() or (hung_up and greeting.get("auth_required") and not no_certificate):
        if endpoint.has_credentials:
            return Denied(f"the NATS server at {endpoint.address} refused the credentials")
        return Denied(
            f"the NATS server at {endpoint.address} wants credentials; "
            "give --creds, --nkey, --token, or --user and --password"
        )
    if "invalid" in cause and "url" in cause:
        return BadInput(f"{endpoint.address!r} is not a NATS URL such as nats://host:4222")
    if (
        no_certificate
        or isinstance(error, ssl.SSLError)
        or "tls" in cause.lower()
        or "secure" in cause.lower()
    ):
        return Denied(f"TLS with {endpoint.address} failed: {cause}; check --tls-ca and --tls-cert")
    if isinstance(error, ConnectionRefusedError):
        cause = "connection refused"
    return Unavailable(
        f"cannot reach a NATS server at {endpoint.address}: {cause or 'no answer in time'}. "
        "Start one with `keelrack up`, or set --url or KEELRACK_URL."
    )
