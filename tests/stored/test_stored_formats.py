"""Whatever a released version has stored, every later one opens."""

import base64
import json
from dataclasses import replace
from pathlib import Path

import pytest

from keelrack.core import snapshot
from keelrack.core.queries import views
from keelrack.events.jetstream.objects import put_object
from keelrack.events.jetstream.queries import ask_status
from keelrack.events.schema import FORMAT_VERSION
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.rebuild import rebuild
from keelrack.workers.following.checkpoints import newest_checkpoint
from tests.stored.facts import facts_of
from tests.workers.services.support import scheduler

# What a journal of each format gives, and its snapshots never held.
NOT_IN_FORMAT_2 = {"metadata", "seen_as"}
NOT_IN_FORMAT_1 = NOT_IN_FORMAT_2 | {"fault_reason", "since_ms", "ended_ms", "use_ms"}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return Path(__file__).with_name(f"format-{request.param}")


def read_json(path):
    return json.loads(path.read_bytes())


def as_stored_in(folder, state):
    unknown = {"format-1": NOT_IN_FORMAT_1, "format-2": NOT_IN_FORMAT_2}.get(folder.name, ())

    def without(value):
        if isinstance(value, dict):
            return {key: without(each) for key, each in value.items() if key not in unknown}
        return [without(each) for each in value] if isinstance(value, list) else value

    stored = json.loads(snapshot.dump(state))
    if folder.name == "format-1":
        stored["ended"] = [each | {"number": 0} for each in stored["ended"]]
    return without(stored)


def test_the_files_all_give_the_same_cluster(folder):
    state = rebuild(read_journal(folder / "journal.jsonl")).state
    assert facts_of(views.status(state, state.now_ms)) == read_json(folder / "facts.json")
    excerpted = rebuild(read_journal(folder / "since.jsonl")).state
    for other in (excerpted, snapshot.load((folder / "snapshot.json").read_bytes())):
        assert as_stored_in(folder, other) == as_stored_in(folder, state)


async def test_a_scheduler_carries_on_from_what_a_server_holds(folder, cluster):
    stored = read_json(folder / "server.json")
    config = (await cluster.info("JOURNAL")).config
    await cluster.js.update_stream(replace(config, description=stored["description"]))
    for _ in range(stored.get("trimmed", 0)):
        await cluster.js.publish("keelrack.default.journal", b"")
        await cluster.js.purge_stream(config.name)
    for message in stored["journal"]:
        headers = {"Keelrack-Entry": message["head"]}
        await cluster.js.publish("keelrack.default.journal", message["body"].encode(), headers=headers)
    for each in stored["snapshots"]:
        await put_object(
            cluster, "SNAPSHOTS", each["name"], base64.b64decode(each["base64"]), each["description"]
        )

    assert (await newest_checkpoint(cluster)).seq == json.loads(stored["snapshots"][-1]["description"])["seq"]
    async with scheduler(cluster.endpoint):
        assert facts_of(await ask_status(cluster)) == read_json(folder / "facts.json")
