"""What a user's credentials allow, on the production configuration with real agents and a gateway."""

import json
import signal
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import httpx
import msgspec
import pytest

from keelrack.events import encode
from keelrack.events.errors import Denied
from keelrack.events.jetstream import queries
from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.inbox import publish_event
from keelrack.events.jetstream.notices import follow_notices
from keelrack.events.jetstream.objects import spill
from keelrack.events.schema import JobCancelled, JobSubmitted, type_of
from keelrack.workers.gateway.routes import OPERATIONS
from keelrack.workers.runtime.logs.protocol import Piece, RankLog, ReadLog
from tests.support.deployment import DEPLOY, Deployment, plain_client
from tests.support.processes import PATIENCE_S, Processes, free_port, wait_until
from tests.support.services import eventually, journal_records
from tests.support.units import Host, unit

ANN, BO = "user-ann", "user-bo.b"
SECRET = "anns-secret"
TELL = ("--env", f"KEY={SECRET}", "--", "sh", "-c")


@pytest.fixture(scope="module")
def site(production_nats, tmp_path_factory):
    """Ann's job `train` runs throughout and her job `crash` has failed. Both have printed her secret."""
    folder, port = tmp_path_factory.mktemp("owners"), free_port()
    with (
        Deployment(folder / "site", production_nats, "prod", ["ann", "bo.b"]) as deployment,
        Processes(folder) as processes,
    ):
        host = Host(deployment, processes)
        host.start_cluster(["n1"])
        host.run("operator", "policy", "failure_grace_s=0")  # or the crash would wait for a node's fault
        host.start(*unit("gateway")[0], "--port", port)
        host.run(ANN, "submit", "--name", "crash", "--gpus", 1, "--wait", *TELL, "echo $KEY; exit 3", code=1)
        host.run(ANN, "submit", "--name", "train", "--gpus", 1, *TELL, "echo $KEY; sleep 900")
        try:
            wait_until(lambda: host.job("train")["state"] == "running")
            yield SimpleNamespace(host=host, deployment=deployment, url=f"http://127.0.0.1:{port}")
        finally:
            host.run("operator", "cancel", "train", "--wait")  # anybody's job, as ever


def web(site, user):
    token = site.deployment.env(user)["KEELRACK_USER_TOKEN"]
    return httpx.Client(base_url=site.url, auth=("", token), timeout=60, trust_env=False)


async def verdict(site, user, subject, /, **event):
    """Publish with a plain NATS client, which has none of Keelrack's checks."""
    async with plain_client(site.deployment.endpoint(user), []) as client:
        notices = await client.subscribe("keelrack.prod.notices.*")
        await client.jetstream().publish(f"keelrack.prod.events.{subject}", encode(event), timeout=PATIENCE_S)
        while True:
            notice = json.loads((await notices.next_msg(PATIENCE_S)).data)
            if notice["id"] == event["id"] and notice["type"] in ("accepted", "reject", "duplicate"):
                return notice


@pytest.mark.parametrize(
    ("kind", "fields", "complaint"),
    [
        ("job.cancelled", {"job": "train"}, "belongs to 'ann'"),
        ("job.updated", {"job": "train", "priority": -1}, "belongs to 'ann'"),
        ("job.cancelled", {"job": "train", "user": "ann"}, "may not act as 'ann'"),
        ("job.submitted", {"job": "forged", "user": "ann"}, "may not act as 'ann'"),
        ("job.submitted", {"job": "probe", "on_node": "n1"}, "`on_node`"),
        ("job.cancelled", {"type": "job.completed", "job": "train"}, "its subject says"),
    ],
)
async def test_the_subject_says_who_asks_whatever_the_body_does(site, kind, fields, complaint):
    notice = await verdict(site, BO, f"user.bo~b.{kind}", **{"type": kind, "id": "1", **fields})
    assert notice["type"] == "reject" and complaint in notice["reason"]


async def test_a_user_can_neither_silence_another_sender_nor_cause_a_verdict_in_their_name(site):
    def submit(user, place, job, **fields):
        event = {"type": "job.submitted", "job": job, "held": True, "id": "7", **fields}
        return verdict(site, user, f"{place}job.submitted", **event)

    for number, source in enumerate(["nightly", "user/ann"]):
        assert (await submit(BO, "user.bo~b.", f"bo-{number}", source=source))["type"] == "accepted"
        malformed = await submit(BO, "user.bo~b.", "bad", source=source, nodes=0)
        assert (malformed["type"], malformed["source"]) == ("reject", f"user/bo.b/{source}")
    assert (await submit("job-publisher", "", "nightly", source="nightly"))["type"] == "accepted"
    assert [(await submit(ANN, "user.ann.", "once"))["type"] for _ in range(2)] == ["accepted", "duplicate"]
    assert [site.host.job(name)["user"] for name in ("bo-0", "nightly", "once")] == ["bo.b", None, "ann"]


async def test_two_senders_may_use_one_message_id_and_a_retry_still_counts_once(site):
    async def store(user, token, job):
        """The server itself refuses an id for a tenth of a second, and says so."""
        body = encode({"type": "job.submitted", "job": job, "held": True})
        async with plain_client(site.deployment.endpoint(user), []) as client:

            async def stored():
                subject = f"keelrack.prod.events.user.{token}.job.submitted"
                ack = await client.jetstream().publish(
                    subject, body, PATIENCE_S, headers={"Nats-Msg-Id": "1"}
                )
                return not ack.duplicate

            await eventually(stored)

    for sender in [(BO, "bo~b", "id-bo"), (ANN, "ann", "id-ann"), (ANN, "ann", "id-ann")]:
        await store(*sender)
    await verdict(site, ANN, "user.ann.job.cancelled", type="job.cancelled", job="id-ann", id="last")
    async with connect(site.deployment.endpoint("reader")) as cluster:
        events = [record.event for record in await journal_records(cluster)]
    submitted = [each.job for each in events if isinstance(each, JobSubmitted) and each.job.startswith("id-")]
    assert submitted == ["id-bo", "id-ann"]


async def test_credentials_do_nothing_under_another_name_or_none(site):
    for owner in ("ann", None):
        async with connect(replace(site.deployment.endpoint(BO), owner=owner)) as cluster:
            with pytest.raises(Denied, match="may not publish"):
                await publish_event(cluster, JobCancelled(job="train"))
    assert site.host.job("train")["state"] == "running"


def test_a_token_acts_as_its_user_and_keeps_to_the_teams_rules(site):
    site.host.run("operator", "team", "llm", "--members", "bo.b", "--max-priority", 5)
    job = {"type": "job.submitted", "job": "web", "team": "llm", "held": True}
    cancel = {"type": "job.cancelled", "job": "web"}
    with web(site, ANN) as ann, web(site, BO) as bo:
        for path in ("/v1/events", "/v1/dry-run"):
            assert "not a member" in ann.post(path, json=job).text
            assert ann.post(path, json=job | {"user": "bo.b"}).status_code == 403
            assert "above the most" in bo.post(path, json=job | {"priority": 6}).text
        assert bo.post("/v1/events", json=job).status_code == 200
        assert ann.get("/v1/jobs/web").json()["user"] == "bo.b"
        assert ann.post("/v1/events", json=cancel).status_code == 409

        failure = {"type": "node.failed", "node": "n1"}
        batch = bo.post("/v1/events/batch", json=[cancel, failure])
        assert batch.status_code == 403 and "event 2" in batch.text
        assert bo.post("/v1/webhooks/xid?node=n1", content="").status_code == 403
        assert bo.post("/v1/events", json=cancel).json()["outcome"] == "accepted"


def test_output_is_its_owners_even_when_another_user_takes_the_name(site):
    host = site.host
    host.run(ANN, "submit", "--name", "reused", "--gpus", 1, "--wait", *TELL, "echo $KEY")
    assert "belongs to 'ann'" in host.refused(BO, "logs", "reused")
    host.run(BO, "submit", "--name", "reused", "--gpus", 1, "--wait", "--", "echo", "of bo")
    assert host.run(BO, "logs", "reused", "--all") == "of bo\n"
    assert host.run(ANN, "logs", "reused", "--all") == f"{SECRET}\n"
    assert host.run("operator", "logs", "reused", "--all") == f"{SECRET}\nof bo\n"


async def test_an_agent_gives_a_piece_of_output_to_its_owner_alone(site):
    async with (
        plain_client(site.deployment.endpoint(ANN), []) as ann,
        plain_client(site.deployment.endpoint(BO), []) as bo,
    ):
        found = await ann.request("keelrack.prod.agents.logs.user.ann", b'{"job": "crash"}', PATIENCE_S)
        request = encode(ReadLog("crash", msgspec.json.decode(found.data, type=list[RankLog])[0], 0))

        async def read(client, token):
            reply = await client.request(f"keelrack.prod.agents.n1.read.{token}", request, PATIENCE_S)
            return msgspec.msgpack.decode(reply.data, type=Piece).data

        assert SECRET.encode() in await read(ann, "ann")
        assert await read(bo, "bo~b") == b""


async def test_nothing_that_a_user_can_ask_or_hear_holds_anothers_environment(site):
    malformed = {"type": "job.submitted", "run": {"env": {"KEY": SECRET}}, "job": "bad", "nodes": 0}
    await verdict(site, ANN, "user.ann.job.submitted", **malformed, id="2")
    async with connect(site.deployment.endpoint("reader")) as cluster:
        assert SECRET.encode() in encode(await journal_records(cluster))

    asked = [queries.StatusQuery(), queries.SettingsQuery(), queries.JobsQuery(), queries.DefragQuery()]
    asked += [queries.RackQuery("r1"), queries.RunsQuery([("train", None), ("crash", None)])]
    asked += [queries.ExplainQuery(job) for job in ("train", "crash")]
    asked += [queries.DryRunQuery(msgspec.Raw(b'{"type": "job.submitted", "job": "x", "priority": 9}'))]
    assert {type(each) for each in asked} == set(get_args(queries.Query))
    async with connect(site.deployment.endpoint(BO)) as cluster:
        seen = []
        for query in asked:
            answers = await cluster.nc.subscribe(cluster.nc.new_inbox())
            await cluster.nc.publish(
                cluster.subject("queries", type_of(query)), encode(query), answers.subject
            )
            seen.append(await anext(each.data async for each in answers.messages if each.data))
            assert "error" not in json.loads(seen[-1])
        for seq in range(1, (await cluster.info("NOTICES")).state.last_seq + 1):
            seen.append((await cluster.message("NOTICES", seq)).data)

    run = site.host.job("train")["job_id"]
    paths = [each.path for each in OPERATIONS if each.method == "GET" and not each.streams]
    paths += ["/data/frame", "/data/feed", "/data/feed?kind=job&name={job}", "/data/list"]
    paths += ["/data/facts?kind=job&name={job}", "/data/advice?name={job}", "/data/starts"]
    with web(site, BO) as bo:
        wait_until(lambda: bo.get("/data/span").json()["ready"])
        for job in ("train", "crash"):
            seen += [bo.get(path.format(job=job, job_id=run)).raise_for_status().content for path in paths]
    assert sum(b"train" in each for each in seen) > 10
    assert [each for each in seen if SECRET.encode() in each] == []


def test_a_user_has_no_way_into_the_journal(site):
    assert "may not" in site.host.refused(BO, "export", "-o", "journal.jsonl")


async def test_a_notice_in_the_overflow_store_does_not_stop_a_users_client(site):
    async with (
        connect(site.deployment.endpoint("scheduler")) as scheduler,
        connect(site.deployment.endpoint(BO)) as bo,
        follow_notices(bo, "release") as notices,
    ):
        subject = scheduler.subject("notices", "release")
        await scheduler.js.publish(subject, await spill(scheduler, b'{"type": "release", "job": "large"}'))
        await scheduler.js.publish(subject, b'{"type": "release", "job": "small"}')
        assert [each.notice.job for each in await eventually(lambda: notices.read(1))] == ["small"]


def test_users_come_and_go_with_a_reload_of_the_servers(site):
    def reload(*options):
        site.deployment.configure(*options)
        signals = (DEPLOY / "systemd" / "keelrack-nats.service").read_text().count("ExecReload=/bin/kill")
        for server in site.deployment.servers * signals:
            count = server.output.count("Reloaded server configuration")
            server.send(signal.SIGHUP)
            wait_until(lambda: server.output.count("Reloaded server configuration") > count)  # noqa: B023

    reload("--add-user", "cy")
    site.host.run("user-cy", "submit", "--name", "first", "--gpus", 1, "--wait", "--", "true")
    file = site.deployment.directory / "clients" / "user-cy.env"
    kept = file.read_text()
    reload("--remove-user", "cy")
    file.write_text(kept)
    assert "refused the credentials" in site.host.refused("user-cy", "status")
