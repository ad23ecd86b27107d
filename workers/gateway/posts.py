"""Posts jobs' notices to a URL that the site chooses, so that people hear when a job ends.

All gateways take from one durable consumer of NATS, which hands out one notice at a time and keeps its
place. So a notice is posted by one gateway, in order, and again until the receiver has taken it.
"""

import html
from collections.abc import Collection
from contextlib import suppress

import anyio
import httpx2
import nats.errors
import structlog
from msgspec.structs import asdict
from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig, DeliverPolicy
from prometheus_client import Counter

from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.job_feed import feed_item, first_position
from keelrack.events.jetstream.reader import StreamMessage
from keelrack.events.schema import JobEnded, to_ms, type_of
from keelrack.events.schema.listing import FeedItem
from keelrack.events.tasks import last_words

CONSUMER = "posts"
FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 60.0
ANSWER_S = 10.0

_IDLE_S = 5.0
# These answers may be about the one notice, which must not hold up all later ones. Any other trouble is
# the receiver's, and is sat out for as long as NATS keeps the notice.
_MOST_TRIES = {400: 1, 413: 1, 422: 1, 500: 20}

_POSTS = Counter("keelrack_notice_posts", "Attempts to post a notice to the site's URL.", ["result"])
_log = structlog.get_logger()


async def post_notices(cluster: Cluster, url: str, types: Collection[str]) -> None:
    """Run until cancelled. The URL is never logged, since it is often the receiver's only secret."""
    stream = cluster.stream("NOTICES")
    config = ConsumerConfig(
        durable_name=CONSUMER, deliver_policy=DeliverPolicy.NEW, max_ack_pending=1, ack_wait=3 * ANSWER_S
    )
    async with httpx2.AsyncClient(timeout=ANSWER_S) as http:
        while True:
            try:
                # This is done again after each silence, because a restore leaves no consumer.
                await cluster.retry("follow the notices", lambda: cluster.js.add_consumer(stream, config))
                await _post_until_idle(cluster, http, url, types)
            except (KeelrackError, OSError, nats.errors.Error) as error:
                _log.warning("notices cannot be read for posting", reason=str(error))
                await anyio.sleep(_IDLE_S)


async def _post_until_idle(
    cluster: Cluster, http: httpx2.AsyncClient, url: str, types: Collection[str]
) -> None:
    queue = await cluster.js.pull_subscribe_bind(CONSUMER, cluster.stream("NOTICES"))
    try:
        with suppress(TimeoutError):
            while True:
                (message,) = await queue.fetch(1, _IDLE_S)
                item, tries = None, message.metadata.num_delivered
                if message.subject.rpartition(".")[2] in types:
                    item = await feed_item(cluster, _stored(message), await first_position(cluster))
                if item is None or await _settled(http, url, item, tries):
                    await message.ack()
                else:
                    await message.nak(min(FIRST_PAUSE_S * 2 ** min(tries - 1, 20), LONGEST_PAUSE_S))
    finally:
        with last_words():
            await queue.unsubscribe()


def _stored(message: Msg) -> StreamMessage:
    stamp = message.metadata
    return StreamMessage(
        stamp.sequence.stream, to_ms(stamp.timestamp) * 10**6, message.subject, message.data, None
    )


async def _settled(http: httpx2.AsyncClient, url: str, item: FeedItem, tries: int) -> bool:
    """Post it once, and say whether that was the last time."""
    headers = {"Content-Type": "application/json"}
    if item.notice.traceparent:
        headers["traceparent"] = item.notice.traceparent
    body = encode({"text": _sentence(item), **asdict(item)})
    try:
        async with http.stream("POST", url, content=body, headers=headers) as response:
            status = response.status_code  # its body is not read
    except httpx2.HTTPError as error:
        result, trouble = "failed", type(error).__name__
    else:
        given_up, trouble = tries >= _MOST_TRIES.get(status, tries + 1), str(status)
        result = "posted" if response.is_success else "dropped" if given_up else "failed"
    _POSTS.labels(result).inc()
    if result != "posted":
        _log.warning(f"the post of a notice {result}", job=item.notice.job, answer=trouble, tries=tries)
    return result != "failed"


def _sentence(item: FeedItem) -> str:
    """For a chat's incoming webhook. A name is set as code, so that it makes no link and pings nobody."""

    def quoted(name: str) -> str:
        return f"`{html.escape(name, quote=False).replace('`', chr(39))}`"

    notice = item.notice
    owner = f" of {quoted(notice.user)}" if notice.user else ""
    what = type_of(notice).removeprefix("job_")
    if isinstance(notice, JobEnded):
        what = notice.outcome + (f", exit code {notice.exit_code}" if notice.exit_code else "")
    return f"Job {quoted(notice.job)}{owner}: {what}"
