"""What permissions alone cannot do: keep replies and consumers' messages off other people's subjects."""

import json
import uuid
from contextlib import asynccontextmanager
from functools import partial

import pytest
from nats.js.api import ConsumerConfig
from nats.js.errors import NotFoundError

from keelrack.events.client.listening import NoticeRouter
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.notices import notice_body
from keelrack.events.jetstream.streams import StreamOptions, create_streams, describe, describe_as_restored
from keelrack.events.schema import Accepted
from tests.support.deployment import Deployment, plain_client
from tests.support.processes import PATIENCE_S
from tests.support.services import eventually
from tests.support.tools import tool

NOTICES = "KEELRACK_prod_NOTICES"
RELEASE = b'{"type": "release", "job": "a"}'
STORED = ["journal", "commands.stop", "notices.alarm", "leases.scheduler", "events.user.bo.job.cancelled"]


@pytest.fixture(scope="module", params=["nats-server", "nats-server-newest"])
def deployment(request, production_nats, tmp_path_factory):
    program = production_nats if request.param == "nats-server" else tool(request.param)
    with Deployment(tmp_path_factory.mktemp("site"), program, "prod", ["ann", "bo"]) as running:
        yield running


@pytest.fixture
async def cluster(deployment):
    async with connect(deployment.endpoint("admin"), patient=True) as cluster:
        await create_streams(cluster, StreamOptions(inbox_mib=8))
        yield cluster


@asynccontextmanager
async def client_of(deployment, login, errors=None):
    async with plain_client(deployment.endpoint(login), [] if errors is None else errors) as client:
        yield client, client.jetstream(timeout=PATIENCE_S)


async def last_numbers(cluster):
    kinds = ("JOURNAL", "COMMANDS", "NOTICES", "LEASES", "EVENTS")
    return {kind: (await cluster.info(kind)).state.last_seq for kind in kinds}


async def test_within_the_streams_account_a_consumer_does_reach_the_journal(deployment, cluster):
    """So the next test can fail."""
    await cluster.js.publish("keelrack.prod.notices.release", RELEASE)
    await cluster.js.add_consumer(NOTICES, name="astray", deliver_subject="keelrack.prod.journal")
    await eventually(lambda: cluster.message("JOURNAL", 1))
    await cluster.js.delete_consumer(NOTICES, "astray")


async def test_neither_a_users_replies_nor_her_consumers_reach_a_stream_or_a_node(deployment, cluster):
    await cluster.js.publish("keelrack.prod.notices.release", RELEASE)
    before = await last_numbers(cluster)
    targets = [cluster.subject(each) for each in (*STORED, "agents.n1.order")]
    async with client_of(deployment, "user-ann") as (ann, js), client_of(deployment, "node-n1") as (node, _):
        orders = await node.subscribe("keelrack.prod.agents.n1.order")
        await node.flush()
        for target in targets:
            await ann.publish(f"$JS.API.STREAM.INFO.{NOTICES}", b"", target)
            await ann.publish("keelrack.prod.events.user.ann.job.cancelled", b"{}", target)
            puller = await js.add_consumer(NOTICES, name=uuid.uuid4().hex)
            await ann.publish(f"$JS.API.CONSUMER.MSG.NEXT.{NOTICES}.{puller.name}", b"1", target)
            await js.add_consumer(NOTICES, name=uuid.uuid4().hex, deliver_subject=target)
        purge = ConsumerConfig(name="purge", deliver_subject=f"$JS.API.STREAM.PURGE.{NOTICES}")
        await js.add_consumer(NOTICES, purge)

        # She still follows the notices, from the first, as any NATS program would.
        followed = await js.subscribe("keelrack.prod.notices.>", stream=NOTICES, ordered_consumer=True)
        first = await followed.next_msg(PATIENCE_S)
        assert (first.data, first.metadata.sequence.stream) == (RELEASE, 1)
        await js.publish("keelrack.prod.events.user.ann.job.cancelled", b"{}")
        await cluster.nc.publish("keelrack.prod.agents.n1.order", b"the first")
        assert (await orders.next_msg(PATIENCE_S)).data == b"the first"
    assert await last_numbers(cluster) == before | {"EVENTS": before["EVENTS"] + len(targets) + 1}


async def test_a_user_cannot_touch_a_services_consumer_of_the_notices(deployment, cluster):
    await cluster.js.add_consumer(NOTICES, durable_name="posts")
    async with client_of(deployment, "user-ann") as (_, js):
        with pytest.raises(NotFoundError):
            await js.delete_consumer(NOTICES, "posts")
    assert await cluster.js.delete_consumer(NOTICES, "posts")


async def test_a_node_that_asks_itself_gains_no_right_to_answer_elsewhere(deployment, cluster):
    errors, before = [], await last_numbers(cluster)
    targets = [cluster.subject(each) for each in ("journal", "agents.n2.order", "agents.n2.report")]
    async with client_of(deployment, "node-n1", errors) as (node, _):
        pings = await node.subscribe("keelrack.prod.agents.n1.ping")
        for target in targets:
            await node.publish(pings.subject, b"", target)
            await (await pings.next_msg(PATIENCE_S)).respond(b"forged")
        await eventually(lambda: len(errors) == len(targets))
    assert all(target in error for target, error in zip(targets, errors, strict=True))
    assert await last_numbers(cluster) == before


async def test_after_a_restore_users_read_the_new_feed(deployment, cluster):
    async with connect(deployment.endpoint("scheduler"), patient=True) as scheduler:
        await describe_as_restored(scheduler, "restored", 1, 1)
    seq = (await cluster.js.publish("keelrack.prod.notices.release", b'{"job": "later"}')).seq
    async with connect(deployment.endpoint("user-ann")) as ann:
        assert await describe(ann, "NOTICES") == await describe(cluster)
        assert json.loads((await eventually(lambda: ann.message("NOTICES", seq))).data) == {"job": "later"}


async def test_a_user_hears_each_verdict_once_and_before_the_mirror_has_it(deployment, cluster):
    async with connect(deployment.endpoint("user-ann")) as ann:
        feed = NoticeRouter(ann)
        await feed.open()
        with feed.listen([("user/ann", "x")]) as verdicts:
            # An account's import passes on what no stream stores, as it does what a paused mirror lacks.
            headers = {"Nats-Expected-Stream": "none"}
            await cluster.nc.publish(cluster.subject("notices.accepted"), accepted(1), headers=headers)
            assert (await verdicts.next(PATIENCE_S)).seq == 1
            for seq in (2, 3):
                stored = await cluster.js.publish(cluster.subject("notices.accepted"), accepted(seq))
                assert (await verdicts.next(PATIENCE_S)).seq == seq
                await eventually(partial(ann.message, "NOTICES", stored.seq))
        await feed.close()


def accepted(seq):
    return notice_body(Accepted(), seq, "user/ann", "x")
