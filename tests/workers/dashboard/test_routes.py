"""The dashboard's server side: what it refuses, what it keeps back, and how it follows a live journal."""

from itertools import product

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from keelrack.events.jetstream.cluster import connect
from keelrack.events.jetstream.inbox import publish_event
from keelrack.events.jetstream.queries import ask_settings
from keelrack.events.jetstream.streams import StreamOptions, create_streams
from keelrack.events.schema import RackRegistered
from keelrack.replay.journal.files import read_journal
from keelrack.workers.dashboard import LiveDashboard, live
from keelrack.workers.dashboard.answers import QUICK, SLOW, Showing
from keelrack.workers.dashboard.app import dashboard_app
from keelrack.workers.dashboard.recorded import record_journal, recorded_dashboard
from tests.support.incident import SECRETS, incident
from tests.support.services import background, eventually
from tests.workers.dashboard.scenes import crowded


def client_of(app, base_url="http://127.0.0.1"):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=base_url)


async def run(dashboard, task_status):
    task_status.started()
    await dashboard.run()


@pytest.fixture
def app(tmp_path):
    journal = read_journal(incident().script.write(tmp_path / "j.jsonl"))
    return recorded_dashboard(record_journal(journal), "j.jsonl")


async def test_it_only_reads_and_only_for_loopback_names(app):
    async with client_of(app) as client:
        assert "default-src 'self'" in (await client.get("/")).headers["content-security-policy"]
        assert (await client.post("/data/frame")).status_code == 405
        assert (await client.get("/static/%2e%2e/app.py")).status_code == 404
        assert (await client.get("/data/frame", headers={"host": "rebound.example"})).status_code == 400


@pytest.mark.parametrize(
    "path",
    [
        "frame?at=soon",
        "feed?kind=user&name=x",
        "list?page=0",
        "list?only=odd",
        "check?at=999",
        "series?from=2&to=1",
        "series?from=x",
        f"series?to={2**70}",
    ],
)
async def test_a_bad_question_gets_its_reason(app, path):
    async with client_of(app) as client:
        response = await client.get(f"/data/{path}")
    assert response.status_code == 400 and response.json()["error"]


async def test_a_moment_outside_the_journal_is_refused(app):
    async with client_of(app) as client:
        for at in ("1999-01-01", "2999-01-01", "9999"):
            answer = await client.get(f"/data/frame?at={at}")
            assert answer.status_code == 400 and "the history here" in answer.json()["error"]


async def test_names_of_nodes_are_sent_only_when_they_have_changed(app):
    async with client_of(app) as client:
        layout = (await client.get("/data/frame?at=3")).json()["layout"]
        later, earlier = [(await client.get(f"/data/frame?at={at}&layout={layout}")).json() for at in (9, 2)]
    assert later["racks"] is None and len(later["states"]) == 3
    assert len(earlier["racks"]) == 2


async def test_no_route_gives_out_commands_or_metadata(tmp_path):
    journal = read_journal(crowded().write(tmp_path / "j.jsonl"))
    async with client_of(recorded_dashboard(record_journal(journal), "j.jsonl")) as client:
        for route, kind in product(("span", *QUICK, *SLOW), ("job", "team")):
            name = {"job": "sweep-001", "team": "vision"}[kind]
            response = await client.get(f"/data/{route}?at=30&kind={kind}&name={name}")
            assert response.status_code == 200 and not any(secret in response.text for secret in SECRETS)


async def test_pages_share_one_forecast(tmp_path, monkeypatch):
    timeline = record_journal(read_journal(incident().script.write(tmp_path / "j.jsonl")))
    made = []
    monkeypatch.setitem(SLOW, "starts", lambda _, query: made.append(query.at))
    async with client_of(dashboard_app(lambda: Showing(timeline, ""))) as client:
        for query in ("", "", "at=5", "at=5", ""):
            await client.get(f"/data/starts?{query}")
    assert made == [None, "5"]


async def test_a_live_journal_is_followed_only_while_somebody_looks(scheduled, monkeypatch):
    async def readers():
        return (await scheduled.info("JOURNAL")).state.consumer_count

    async def has_rack():
        response = await client.get("/anywhere/data/frame")
        # Until the journal has been read there is no frame, rather than one of an empty cluster.
        assert response.status_code == 503 or response.json()["totals"]["racks"] == 1
        return response.status_code == 200

    async def has_let_go():
        return await readers() == before

    await publish_event(scheduled, RackRegistered(rack="r", nodes=("n",)))
    await ask_settings(scheduled)  # which waits for the event to be decided
    dashboard = LiveDashboard(scheduled)
    app = Starlette(routes=[Mount("/anywhere", dashboard.app)])
    async with client_of(app) as client, background(run, dashboard):
        before = await readers()
        await eventually(has_rack)
        assert await readers() == before + 1
        monkeypatch.setattr(live, "IDLE_S", 0)
        await eventually(has_let_go)
        monkeypatch.undo()
        await eventually(has_rack)


async def test_a_journal_that_cannot_be_read_is_reported_until_it_can(endpoint):
    async def note():
        return (await client.get("/data/span")).json()["note"]

    async def complains():
        return "cannot be read" in await note()

    async def is_content():
        return (await client.get("/data/frame")).status_code == 200 and "journal" not in (await note() or "")

    async with connect(endpoint) as cluster:
        dashboard = LiveDashboard(cluster)
        async with client_of(dashboard.app) as client, background(run, dashboard):
            await eventually(complains)
            await create_streams(cluster, StreamOptions())
            await eventually(is_content)
