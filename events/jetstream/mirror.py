"""The copy of the notices that users read, where the server keeps them out of the streams' account.

Whoever may create a consumer can have its messages sent to any subject of its account, the journal's
included. So `deploy/configure` sends users' consumers to an account with nothing in it but this mirror. It
has the name, the description and the sequence numbers of the notices, so a client cannot tell them apart.
"""

from contextlib import suppress

from nats.errors import NoRespondersError
from nats.js.api import ExternalStream, StreamConfig, StreamSource
from nats.js.errors import NotFoundError

from keelrack.events.jetstream.cluster import REQUEST_TIMEOUT_S, Cluster


async def mirror_notices(cluster: Cluster) -> None:
    """Create the mirror, or replace one of an earlier stream. Most servers have no account for it."""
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
