import json
from contextlib import aclosing, asynccontextmanager

import anyio
import httpx
import jsonschema
import pytest
from anyio.to_thread import run_sync

from keelrack.events import encode
from keelrack.events.client import AsyncClient
from keelrack.events.jetstream.job_feed import first_position
from keelrack.events.jetstream.streams import purge_before
from keelrack.events.schema import JobSubmitted
from keelrack.workers.gateway import streams
from tests.support.command_line import rack
from tests.support.processes import free_ports
from tests.workers.gateway.test_gateway import JOB, TOKEN, check_against_description, gateway


@pytest.fixture
async def client(scheduled):
    async with AsyncClient.over(scheduled) as connected:
        yield connected


@asynccontextmanager
async def following(http, query="", **headers):
    """Gives a function that returns the fields of the next message."""
    with anyio.fail_after(60):
        async with http.stream("GET", f"/v1/feed{query}", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            lines = response.aiter_lines()

            async def message():
                fields = {}
                while line := await anext(lines, ""):
                    name, _, value = line.partition(": ")
                    fields[name] = value
                return fields

            yield message


async def items(message, count):
    found = []
    while len(found) < count:
        if "data" in (fields := await message()):
            found.append(json.loads(fields["data"]))
            assert found[-1]["position"] == int(fields["id"])
    return found


def story(found):
    return [(item["notice"]["type"], item["notice"]["job"]) for item in found]


async def test_jobs_are_filtered_and_paged(scheduled, client):
    await client.send_all(JobSubmitted(job=f"j{n}", user="ann" if n % 2 else "bo") for n in range(7))
    await client.cancel("j1")
    await client.submit("j1")
    async with gateway(scheduled) as http:
        response = await http.get("/v1/jobs?user=ann&limit=2")
        await check_against_description(http, "/v1/jobs", response)
        first = response.json()
        last = (await http.get(f"/v1/jobs?user=ann&limit=2&before={first['next']}")).json()
        assert [job["job"] for job in first["jobs"] + last["jobs"]] == ["j5", "j3", "j1"]
        assert (first["total"], last["next"]) == (3, None)
        (cancelled,) = (await http.get("/v1/jobs?state=CANCELLED,failed&name=j?&name=x")).json()["jobs"]
        response = await http.get(f"/v1/runs/{cancelled['job_id']}")
        await check_against_description(http, "/v1/runs/{job_id}", response)
        assert response.json() == cancelled
        assert (await http.get("/v1/runs/99")).status_code == 404
        for path, word in {
            "/v1/jobs?state=pending": "waiting",
            "/v1/jobs?owner=ann": "user",
            "/v1/jobs?limit=10001": "limit",
            "/v1/jobs?before=-1": "before",
            f"/v1/jobs?name={'x' * 300}": "name",
            "/v1/runs/j1": "job_id",
            "/v1/feed?after=x": "after",
            "/v1/feed?since=1": "after",
        }.items():
            response = await http.get(path)
            assert (response.status_code, word in response.json()["error"]) == (400, True)


async def test_the_feed_resumes_on_another_gateway_with_no_gap(scheduled, client):
    await client.send(rack("r1"))
    await client.submit("a", held=True, metadata={"text": "two\nlines"})
    async with gateway(scheduled) as http:
        api = (await http.get("/openapi.json")).json()
        async with following(http) as message:
            await client.cancel("a")
            before = await items(message, 2)
    await client.submit("b")
    async with (
        gateway(scheduled) as http,
        following(http, "?after=0", **{"Last-Event-ID": str(before[-1]["position"])}) as message,
    ):
        await client.submit("c")
        after = await items(message, 2)
    assert story(before + after) == [
        ("job_accepted", "a"),
        ("job_ended", "a"),
        ("job_accepted", "b"),
        ("job_accepted", "c"),
    ]
    assert before[1]["notice"]["metadata"] == {"text": "two\nlines"}
    schema = api["paths"]["/v1/feed"]["get"]["responses"]["200"]["content"]["text/event-stream"]["schema"]
    jsonschema.Draft202012Validator(schema | {"components": api["components"]}).validate(before[1])


async def test_a_quiet_feed_keeps_the_position_fresh_and_a_gap_is_refused(scheduled, client, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.05)
    async with gateway(scheduled) as http:
        async with following(http) as message:
            await client.send(rack("r1"))
            position = (await http.get("/v1/feed/position")).json()["position"]
            assert position > 0
            while await message() != {"id": str(position)}:
                pass
        await purge_before(scheduled, "NOTICES", position - await first_position(scheduled) + 1)
        for after in position - 1, position + 1:
            response = await http.get(f"/v1/feed?after={after}")
            assert response.status_code == 410
            await check_against_description(http, "/v1/feed", response)
        async with following(http, f"?after={position}") as message:
            await client.submit("a")
            assert story(await items(message, 1)) == [("job_accepted", "a")]


async def test_both_feeds_go_on_after_the_server_and_every_service_restart(processes):
    port, gateway_port = free_ports(2)

    async def start():
        process = processes.start(
            "up", "--dir", "data", "--port", port, "--gateway-port", gateway_port, "--json"
        )
        await run_sync(process.wait_for, '"database":"')
        return process

    first = await start()
    async with (
        AsyncClient(f"nats://127.0.0.1:{port}") as client,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{gateway_port}", trust_env=False, timeout=60) as http,
        aclosing(client.feed()) as in_python,
    ):
        await client.send(rack("r1"))
        await client.submit("a", held=True)
        seen = [await anext(in_python)]
        async with following(http) as message:
            over_http = await items(message, 1)
            await client.submit("b", held=True)
            assert await run_sync(first.stop) == 0
        assert "Traceback" not in first.output and "error" not in first.output
        await start()
        await client.submit("c", held=True)
        async with following(http, f"?after={over_http[0]['position']}") as message:
            over_http += await items(message, 2)
            seen += [await anext(in_python), await anext(in_python)]
    assert story(over_http) == [("job_accepted", name) for name in "abc"]
    assert json.loads(encode(seen)) == over_http


async def test_the_feed_is_filtered_and_tells_of_a_job_that_can_never_be_placed(scheduled, client):
    await client.submit("a", user="ann")
    await client.submit("b", user="bo", group="web")
    await client.submit("c", user="ann")
    await client.cancel("c")
    async with gateway(scheduled) as http:
        for query, expected in {
            "?name=w*": [("job_accepted", "b"), ("unplaceable", "b")],
            "?user=ann&type=job_accepted": [("job_accepted", "a"), ("job_accepted", "c")],
            "?type=job_ended&type=job_started": [("job_ended", "c")],
        }.items():
            async with following(http, query) as message:
                assert story(await items(message, len(expected))) == expected
        assert (await http.get("/v1/feed?type=ended")).status_code == 400


async def test_a_trace_context_reaches_the_jobs_notices_however_it_is_sent(scheduled):
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    cloud = {"specversion": "1.0", "type": "keelrack.job.submitted", "source": "s"}
    binary = {f"ce-{name}": value for name, value in (cloud | {"id": "2", "traceparent": trace}).items()}
    requests = [
        ("events", JOB | {"job": "field", "traceparent": trace}, {}),
        ("events", JOB | {"job": "header"}, {"traceparent": trace}),
        ("events", cloud | {"id": "1", "traceparent": trace, "data": {"job": "structured"}}, {}),
        ("events", {"job": "binary"}, binary),
        ("events/batch", [JOB | {"job": "batch"}], {"traceparent": trace}),
        ("events", JOB | {"job": "malformed"}, {"traceparent": "00-x"}),
    ]
    async with gateway(scheduled, token="right") as http:
        http.headers.update(TOKEN)
        for path, body, headers in requests:
            assert (await http.post(f"/v1/{path}", json=body, headers=headers)).status_code == 200
        await http.post("/v1/events", json={"type": "job.cancelled", "job": "header"})
        async with following(http, "?type=job_accepted&type=job_ended") as message:
            traces = [item["notice"]["traceparent"] for item in await items(message, 7)]
    assert traces == [trace] * 5 + [None, trace]
