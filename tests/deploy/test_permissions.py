"""What each of the deployment's users may not do. test_services.py has them do their work."""

import pytest

from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.streams import StreamOptions, create_streams
from keelrack.events.schema import EVENT_TYPES
from tests.support.deployment import Deployment, plain_client
from tests.support.services import eventually

EXECUTORS = "executor agents-executor kubernetes-executor"
JOURNAL_READERS = "scheduler reader operator gateway agents-executor"
OVERFLOW_READERS = f"scheduler job-publisher health-publisher operator gateway {EXECUTORS}"
# Who may, of all the users but `admin`.
PUBLISH = {
    "keelrack.prod.events.job.submitted": "job-publisher operator gateway",
    "keelrack.prod.events.job.cancelled": "job-publisher operator gateway",
    "keelrack.prod.events.user.ann.job.submitted": "user-ann",
    "keelrack.prod.events.user.bo~b.job.cancelled": "user-bo.b",
    "keelrack.prod.events.user.ann.job.completed": "",
    "keelrack.prod.events.job.completed": f"operator {EXECUTORS}",
    "keelrack.prod.events.node.failed": (
        "health-publisher operator gateway agents-executor kubernetes-executor"
    ),
    "keelrack.prod.events.node.suspected": (
        "health-publisher operator gateway agents-executor kubernetes-executor"
    ),
    "keelrack.prod.events.node.cordoned": "operator kubernetes-executor",
    "keelrack.prod.events.rack.registered": "operator kubernetes-executor",
    "keelrack.prod.events.policy.changed": "operator",
    "keelrack.prod.events.team.configured": "operator",
    "keelrack.prod.events.maintenance.planned": "operator",
    "keelrack.prod.events.maintenance.cancelled": "operator",
    "keelrack.prod.events.node.recovered": (
        "health-publisher operator gateway agents-executor kubernetes-executor"
    ),
    "keelrack.prod.events.node.uncordoned": "operator kubernetes-executor",
    "keelrack.prod.events.job.updated": "job-publisher operator gateway",
    "keelrack.prod.events.job.progressed": EXECUTORS,
    "keelrack.prod.events.job.checkpointed": f"job-publisher operator gateway {EXECUTORS}",
    "keelrack.prod.events.command.succeeded": EXECUTORS,
    "keelrack.prod.events.command.progressed": EXECUTORS,
    "keelrack.prod.events.command.failed": EXECUTORS,
    "keelrack.prod.events.clock.ticked": "",
    "keelrack.prod.events.scheduler.resumed": "",
    "keelrack.other.events.job.submitted": "",
    "keelrack.prod.journal": "scheduler",
    "keelrack.prod.commands.place": "scheduler",
    "keelrack.prod.notices.accepted": "scheduler",
    "keelrack.prod.leases.scheduler": "scheduler",
    "keelrack.prod.leases.health": "health-publisher operator gateway kubernetes-executor",
    "keelrack.prod.agents.n1.order": "agents-executor",
    "keelrack.prod.agents.n1.report": "node-n1",
    "keelrack.prod.agents.n2%2Elab.report": "node-n2.lab",
    "keelrack.prod.agents.n1.ping": "agents-executor node-n1",
    "keelrack.prod.agents.logs": "job-publisher operator gateway",
    "keelrack.prod.agents.n1.read": "job-publisher operator gateway",
    "keelrack.prod.agents.logs.user.ann": "user-ann gateway",
    "keelrack.prod.agents.n1.read.ann": "user-ann gateway",
    "keelrack.prod.agents.n1.exec": "operator",
    "keelrack.prod.agents.n1.exec.ann": "user-ann",
    "keelrack.prod.mirror.STREAM.DELETE.KEELRACK_prod_NOTICES": "scheduler",
    "$O.KEELRACK_prod_SNAPSHOTS.C.x": "scheduler",
    "$JS.API.STREAM.MSG.GET.KEELRACK_prod_JOURNAL": JOURNAL_READERS,
    "$JS.API.CONSUMER.CREATE.KEELRACK_prod_JOURNAL": JOURNAL_READERS,
    "$JS.API.STREAM.MSG.GET.OBJ_KEELRACK_prod_SNAPSHOTS": JOURNAL_READERS,
    "$JS.API.CONSUMER.CREATE.OBJ_KEELRACK_prod_SNAPSHOTS": JOURNAL_READERS,
    "$JS.API.STREAM.MSG.GET.OBJ_KEELRACK_prod_OVERFLOW": OVERFLOW_READERS,
    "$JS.API.CONSUMER.CREATE.OBJ_KEELRACK_prod_OVERFLOW": OVERFLOW_READERS,
    "$JS.API.STREAM.MSG.GET.KEELRACK_prod_COMMANDS": "scheduler",
    "$JS.API.CONSUMER.CREATE.KEELRACK_prod_EVENTS": "scheduler",
    "$JS.API.STREAM.CREATE.COPY": "scheduler",
    "$JS.API.STREAM.MSG.GET.KEELRACK_prod_EVENTS": "scheduler",
    "$JS.API.CONSUMER.MSG.NEXT.KEELRACK_prod_COMMANDS.executors": f"scheduler {EXECUTORS}",
    "$JS.API.CONSUMER.DELETE.KEELRACK_prod_COMMANDS.executors": "scheduler",
    "$JS.API.STREAM.PURGE.KEELRACK_prod_JOURNAL": "scheduler",
    "$JS.API.STREAM.UPDATE.KEELRACK_prod_JOURNAL": "scheduler",
    "$JS.API.STREAM.DELETE.KEELRACK_prod_JOURNAL": "",
}
SUBSCRIBE = {
    "keelrack.prod.notices.>": "job-publisher health-publisher operator user-ann user-bo.b",
    "keelrack.prod.events.>": "",
    "keelrack.prod.journal": "",
    "keelrack.prod.commands.>": "",
    "keelrack.prod.queries.status": "scheduler",
    "keelrack.prod.agents.n1.order": "node-n1",
    "keelrack.prod.agents.n2%2Elab.order": "node-n2.lab",
    "keelrack.prod.agents.*.order": "",
    "keelrack.prod.agents.n1.report": "agents-executor",
    "_INBOX.reader.x": "reader",
    "_INBOX.user-ann.x": "user-ann",
    "keelrack.prod.agents.logs.user.ann": "node-n1 node-n2.lab kubernetes-executor",
    "$O.KEELRACK_prod_OVERFLOW.>": "",
    "_INBOX.>": "",
}


@pytest.fixture(scope="module")
def deployment(production_nats, tmp_path_factory):
    folder, nodes = tmp_path_factory.mktemp("site"), ["n1", "n2.lab"]
    with Deployment(folder, production_nats, "prod", ["ann", "bo.b"], nodes=nodes) as running:
        yield running


async def allowed(endpoint):
    errors = []
    async with plain_client(endpoint, errors) as client:
        for subject in PUBLISH:
            await client.publish(subject, b"{}")
        for subject in SUBSCRIBE:
            await client.subscribe(subject)
        await client.publish("the.end")  # refusals come in order, and nobody may publish this
        await eventually(lambda: any("the.end" in error for error in errors))
    errors = [error.replace("keelrack.prod.api.", "$js.api.") for error in errors]  # as a user calls it
    tried = [("publish", each) for each in PUBLISH] + [("subscription", each) for each in SUBSCRIBE]
    return [
        (verb, subject)
        for verb, subject in tried
        if not any(f'{verb} to "{subject.lower()}"' in error for error in errors)
    ]


def test_the_table_says_who_may_publish_each_type_of_event():
    assert {f"keelrack.prod.events.{name}" for name in EVENT_TYPES} <= set(PUBLISH)


async def test_the_server_lets_each_user_do_only_what_its_role_needs(deployment):
    may = {"publish": {each: set() for each in PUBLISH}, "subscription": {each: set() for each in SUBSCRIBE}}
    for env in (deployment.directory / "clients").glob("*.env"):
        for verb, subject in await allowed(deployment.endpoint(env.stem)):
            may[verb][subject].add(env.stem)
    assert may["publish"] == {subject: set(users.split()) for subject, users in PUBLISH.items()}
    assert may["subscription"] == {subject: set(users.split()) for subject, users in SUBSCRIBE.items()}


async def test_a_job_publisher_can_neither_fail_a_node_nor_write_the_journal_or_a_command(deployment):
    async with connect(deployment.endpoint("scheduler")) as cluster:
        await create_streams(cluster, StreamOptions())
        errors = []
        async with plain_client(deployment.endpoint("job-publisher"), errors) as client:
            for subject in ("events.node.failed", "journal", "commands.stop", "events.job.submitted"):
                await client.publish(cluster.subject(subject), b'{"type": "node.failed", "node": "n1"}')
            await eventually(lambda: len(errors) == 3)
            stored = await eventually(lambda: cluster.message("EVENTS", 1))
        assert stored.subject == cluster.subject("events.job.submitted")
        states = [(await cluster.info(kind)).state for kind in ("EVENTS", "JOURNAL", "COMMANDS")]
        assert [state.messages for state in states] == [1, 0, 0]


def test_nobody_gets_in_without_a_password_and_the_ca(deployment, processes):
    def complaint(**changes):
        variables = {**deployment.env("reader"), **changes}
        processes.env = {key: value for key, value in (processes.env | variables).items() if value}
        return processes.run("status", code=1).stderr

    assert "refused the credentials" in complaint(KEELRACK_PASSWORD="guess")
    assert "wants credentials" in complaint(KEELRACK_USER="", KEELRACK_PASSWORD="")
    assert "TLS" in complaint(KEELRACK_TLS_CA="")
