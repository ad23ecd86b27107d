"""A cluster's streams, and what they say about it. Only a scheduler or a restore creates them."""

import logging
import random
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import msgspec
from nats.errors import NoRespondersError
from nats.js.api import (
    AckPolicy,
    ConsumerConfig,
    DiscardPolicy,
    ExternalStream,
    RetentionPolicy,
    StreamConfig,
    StreamSource,
)
from nats.js.errors import APIError, NotFoundError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from keelrack.events.errors import KeelrackError, NoCluster, Unavailable
from keelrack.events.jetstream.cluster import REQUEST_TIMEOUT_S, Cluster, Stream
from keelrack.events.schema import FORMAT_VERSION
from keelrack.events.tasks import keep_trying

EXECUTORS = "executors"
ACK_WAIT_S = 15
INBOX_MIB = 1024

_NOTICE_BYTES = 256 * 2**20
_NOTICE_AGE_S = 86_400
_OVERFLOW_AGE_S = 7 * 86_400
_NAME_IN_USE = 10058
_NO_PEERS = 10005
_CREATION_TRIES = stop_after_attempt(20)
_ID_WINDOW_S = 0.1  # the least that NATS allows, since the scheduler tells repeats better
_FEEDS = 89_999  # so that a feed position, which starts with one, stays below 2**53
# No `max_deliver`: a command past it would lie in the stream unseen. Executors count instead.
_EXECUTORS_CONFIG = ConsumerConfig(
    durable_name=EXECUTORS, ack_policy=AckPolicy.EXPLICIT, ack_wait=ACK_WAIT_S, max_ack_pending=-1
)

_Call = Callable[[], Awaitable[object]]
_log = logging.getLogger("keelrack.nats")


class Description(msgspec.Struct, frozen=True):
    """Written when a cluster is created, and again by a restore.

    `id` is the journal's identity, which a restore takes over from its file. `feed` is drawn anew both
    times, and tells the positions of this stream of notices from those of any other. A restore also notes
    its own time, and the last generation in its file: workers may know of later ones, which were lost.
    """

    id: str
    simulated: bool
    format: int = 1  # of the streams and subjects, which clients check; journal entries carry their own
    feed: int = 0
    restored_ms: int = 0
    restored_generation: int = 0


@dataclass(frozen=True)
class StreamOptions:
    """`replicas` is 3 on a NATS cluster and 1 on a single server, unless given."""

    simulated: bool = False
    replicas: int | None = None
    inbox_mib: int | None = None


async def describe(cluster: Cluster, stream: Stream = "JOURNAL") -> Description:
    """Every stream holds the description, so that each role can read it from one that it may look at."""
    config = (await cluster.info(stream)).config
    try:
        description = msgspec.json.decode(config.description or "", type=Description)
    except msgspec.DecodeError:
        raise KeelrackError(f"the stream {config.name} of {cluster} was not created by Keelrack") from None
    if description.format > FORMAT_VERSION:
        raise KeelrackError(f"{cluster} is stored in format {description.format}; upgrade Keelrack")
    return description


async def wait_for_cluster(cluster: Cluster, stream: Stream = "JOURNAL") -> Description:
    """For a service that may have been started before the first scheduler."""
    with suppress(NoCluster):
        return await describe(cluster, stream)
    _log.warning("waiting for a scheduler to create %s", cluster)
    return await keep_trying(partial(describe, cluster, stream), NoCluster, every_s=0.25)


# In a NATS cluster, a stream that a rival is creating may not be found yet. It is tries that are counted, and
# not seconds, since a single try waits for as long as the servers take to come up.
@retry(retry=retry_if_exception_type(NoCluster), wait=wait_fixed(0.5), stop=_CREATION_TRIES, reraise=True)
async def create_streams(cluster: Cluster, options: StreamOptions) -> Description:
    """Create whatever is missing. What exists keeps its settings, but for an inbox size that is given."""
    js, replicas = cluster.js, options.replicas or (3 if cluster.clustered else 1)
    await _check_version(cluster, replicas)
    ensure = partial(_ensure, cluster, replicas)

    async def ensure_stream(kind: Stream, subject: str, **settings: Any) -> None:
        name, text = cluster.stream(kind), msgspec.json.encode(description).decode()
        config = StreamConfig(name, text, [cluster.subject(subject)], num_replicas=replicas, **settings)
        await ensure(f"the stream {name}", partial(js.stream_info, name), partial(js.add_stream, config))

    # The journal comes first, and decides between schedulers that race to create the cluster.
    description = Description(uuid.uuid4().hex, options.simulated, feed=random.randint(1, _FEEDS))
    await ensure_stream("JOURNAL", "journal", deny_delete=True)
    description = await describe(cluster)
    if options.simulated and not description.simulated:
        raise not_simulated(cluster)

    await ensure_stream("LEASES", "leases.*", max_msgs_per_subject=1)
    for name, age_s in ((cluster.stream("SNAPSHOTS"), None), (cluster.stream("OVERFLOW"), _OVERFLOW_AGE_S)):
        add = partial(js.create_object_store, name, ttl=age_s, replicas=replicas)
        await ensure(f"the object store {name}", partial(js.object_store, name), add)
    await ensure_stream("NOTICES", "notices.>", max_age=_NOTICE_AGE_S, max_bytes=_NOTICE_BYTES)
    await _mirror_notices(cluster)
    await ensure_stream("COMMANDS", "commands.>", retention=RetentionPolicy.WORK_QUEUE)
    find = partial(js.consumer_info, queue := cluster.stream("COMMANDS"), EXECUTORS)
    await ensure("the executors' consumer", find, partial(js.add_consumer, queue, _EXECUTORS_CONFIG))
    # The inbox comes last: once a publisher is heard, all the rest is there.
    size = (options.inbox_mib or INBOX_MIB) * 2**20
    bounds = {"discard": DiscardPolicy.NEW, "max_bytes": size, "duplicate_window": _ID_WINDOW_S}
    await ensure_stream("EVENTS", "events.>", deny_delete=True, **bounds)
    await _update_inbox(cluster, size if options.inbox_mib else None)
    return description


async def describe_as_restored(cluster: Cluster, journal_id: str, at_ms: int, generation: int) -> None:
    """Give every stream the identity of the journal that is being restored, if its file tells one."""
    old = await describe(cluster)
    feed = (old.feed + random.randrange(_FEEDS - 1)) % _FEEDS + 1  # any but the old one
    new = Description(journal_id or old.id, old.simulated, old.format, feed, at_ms, generation)
    for kind in get_args(Stream):
        config = replace((await cluster.info(kind)).config, description=msgspec.json.encode(new).decode())
        await cluster.retry(f"describe the {kind.lower()}", partial(cluster.js.update_stream, config))
    await _mirror_notices(cluster)


async def purge_before(cluster: Cluster, stream: Stream, seq: int) -> None:
    """Try once to remove the messages before `seq`."""
    if seq > 1:  # to the server, 0 stands for everything
        await cluster.js.purge_stream(cluster.stream(stream), seq=seq)


def not_simulated(cluster: Cluster) -> KeelrackError:
    return KeelrackError(
        f"{cluster} was not created as simulated, and a simulated executor would confirm work that never "
        "ran. Choose a real --executor, or another --cluster or --dir."
    )


async def _check_version(cluster: Cluster, replicas: int) -> None:
    found = cluster.nc.connected_server_version
    version = (found.major, found.minor, found.patch)
    if not cluster.clustered or version >= (2, 10, 23):
        return
    with suppress(NoCluster):
        replicas = (await cluster.info("JOURNAL")).config.num_replicas or 1
    if replicas > 1 and version < (2, 10):
        raise KeelrackError(
            f"the NATS cluster at {cluster.endpoint.address} runs {'.'.join(map(str, version))}, whose "
            "replicas can lose an acknowledged event. Upgrade it to 2.10.23 or newer, or use a single server."
        )
    if replicas > 1:
        _log.warning("a NATS cluster older than 2.10.23 can lose acknowledged events in a fail-over")


async def _ensure(cluster: Cluster, replicas: int, what: str, find: _Call, create: _Call) -> None:
    async def attempt() -> object:
        with suppress(NotFoundError):
            return await find()
        try:
            return await create()
        except APIError as error:
            if error.err_code == _NO_PEERS and "storage" not in str(error.description):
                _log.warning("waiting for %s NATS servers; --replicas asks for fewer", replicas)
                raise Unavailable(f"{cluster} has too few servers: {error.description}") from None
            if error.err_code != _NAME_IN_USE:
                raise
            return None

    await cluster.retry(f"create {what}", attempt)


async def _update_inbox(cluster: Cluster, size: int | None) -> None:
    info = await cluster.info("EVENTS")
    wanted = replace(info.config, duplicate_window=_ID_WINDOW_S)
    if size and info.state.bytes > size:  # the server would drop the oldest events to fit
        _log.warning("the inbox holds more than the size asked for, and keeps its old limit")
    elif size:
        wanted.max_bytes = size
    if wanted != info.config:
        await cluster.retry("update the inbox", partial(cluster.js.update_stream, wanted))


async def _mirror_notices(cluster: Cluster) -> None:
    """Create or replace the copy of the notices that users read. Most servers have no account for it.

    Whoever may create a consumer can have its messages sent to any subject of its account, the journal's
    included. So `deploy/configure` sends users' consumers to an account with nothing in it but this mirror.
    It has the name, the description and the sequence numbers of the notices, so no client can tell.
    """
    name, api = cluster.stream("NOTICES"), cluster.subject("mirror")
    other_account = cluster.nc.jetstream(prefix=api, timeout=REQUEST_TIMEOUT_S)
    origin = ExternalStream(api=cluster.subject("origin"), deliver=cluster.subject("copies"))

    async def attempt() -> None:
        try:
            await cluster.nc.request(f"{api}.STREAM.INFO.{name}", timeout=REQUEST_TIMEOUT_S)
        except NoRespondersError:
            return
        notices = await cluster.look("NOTICES")
        with suppress(NotFoundError):
            mirror = await other_account.stream_info(name)
            if mirror.config.description == notices.config.description:
                return
            await other_account.delete_stream(name)
        await other_account.add_stream(
            StreamConfig(
                name=name,
                description=notices.config.description,
                mirror=StreamSource(name, external=origin),
                max_age=notices.config.max_age,
                max_bytes=notices.config.max_bytes,
                num_replicas=notices.config.num_replicas,
            )
        )

    await cluster.retry("mirror the notices", attempt)
