import json
import stat
from contextlib import asynccontextmanager
from urllib.parse import quote

import httpx
import jsonschema
import pytest
from playwright.sync_api import expect
from starlette.responses import Response

from keelrack.events import encode
from keelrack.events.errors import BadInput
from keelrack.workers.gateway import GatewayOptions, calls, routes, serve, service, stored_token
from keelrack.workers.gateway.guard import Guard
from tests.support.browser import chromium
from tests.support.command_line import rack
from tests.support.processes import free_port
from tests.support.services import background, eventually, journal_records

TOKEN = {"Authorization": "Bearer right"}
JOB = {"type": "job.submitted", "job": "a"}
WRITES = [each.path for each in routes.OPERATIONS if each.method == "POST"]


@asynccontextmanager
async def gateway(cluster, **options):
    async with (
        background(serve, cluster, GatewayOptions(port=0, **options)) as url,
        httpx.AsyncClient(base_url=url, verify=False, trust_env=False, timeout=60) as http,
    ):
        yield http


@pytest.fixture
async def http(scheduled):
    async with gateway(scheduled, token="right", webhook_token="hooks") as client:
        client.headers.update(TOKEN)
        yield client


async def post(http, path, body, status=200):
    """Post with the token, and check the answer against the OpenAPI description."""
    content = body if isinstance(body, bytes | str) else encode(body)
    response = await http.post(path, content=content, headers=TOKEN)
    assert response.status_code == status, response.text
    await check_against_description(http, path.partition("?")[0], response)
    return response.json()


async def check_against_description(http, path, response):
    api = (await http.get("/openapi.json", headers=TOKEN)).json()
    described = api["paths"][path][response.request.method.lower()]["responses"][str(response.status_code)]
    schema = described["content"]["application/json"]["schema"] | {"components": api["components"]}
    jsonschema.Draft202012Validator(schema).validate(response.json())


async def test_an_event_gets_its_verdict(http):
    cloud = {
        "specversion": "1.0",
        "type": "keelrack.job.submitted",
        "source": "s",
        "id": "1",
        "data": {"job": "a"},
    }
    assert (await post(http, "/v1/events", cloud))["outcome"] == "accepted"
    assert (await post(http, "/v1/events", cloud))["outcome"] == "duplicate"
    assert "in use" in (await post(http, "/v1/events", JOB, 409))["reason"]
    assert "in use" in (await post(http, "/v1/dry-run", JOB, 409))["error"]
    assert (await post(http, "/v1/dry-run", JOB | {"job": "b"}))["job"]["state"] == "waiting"


async def test_a_batch_goes_whole_or_not_at_all(http):
    assert "event 2" in (await post(http, "/v1/events/batch", [JOB, {"type": "x"}], 400))["error"]
    receipts = await post(http, "/v1/events/batch", b"\r\n".join(map(encode, [JOB, JOB])))
    assert [each["outcome"] for each in receipts] == ["accepted", "rejected"]


@pytest.mark.parametrize("path", WRITES)
async def test_bad_bodies_get_a_reason_and_change_nothing(http, scheduled, path):
    for body in b"{", b"\xff\xfe\xfd", b'[{"a":' * 100_000, b'{"alerts": 3}':
        assert (await post(http, path, body, 400))["error"]
    await post(http, path, b" " * (calls.BODY_BYTES + 1), 413)
    assert await journal_records(scheduled) == []


async def test_reading(http):
    name = "team/../a b?#%é"
    await post(http, "/v1/events/batch", [rack("r1"), JOB | {"job": name}, JOB | {"nodes": 4}])
    for path in "/v1/status", "/v1/jobs/{job}", "/v1/explain/{job}":
        response = await http.get(path.format(job=quote(name, safe="")))
        assert (response.status_code, json.dumps(name, ensure_ascii=False) in response.text) == (200, True)
        await check_against_description(http, path, response)
    assert len((await http.get("/v1/status?waiting=0")).json()["jobs"]) == 1
    wrong = {"/v1/jobs/ghost": 404, "/v1/nothing": 404, "/v1/events": 405, "/v1/status?waiting=x": 400}
    for path, status in wrong.items():
        response = await http.get(path)
        assert (response.status_code, bool(response.json()["error"])) == (status, True)
    assert "text/html" in (await http.get("/")).headers["content-type"]


async def test_webhooks_open_and_close_faults(http):
    async def down():
        nodes = (await http.get("/v1/status")).json()["racks"][0]["nodes"]
        return [node["node"] for node in nodes if node["state"] == "down"]

    def alerts(status):
        labels = [{"alertname": "GpuXid", "hostname": host, "err_code": "79"} for host in ("ghost", "r1-n1")]
        return {"status": status, "alerts": [{"labels": each} for each in [*labels, {"alertname": "Disk"}]]}

    await post(http, "/v1/events", rack("r1"))
    result = await post(http, "/v1/webhooks/alertmanager", alerts("firing"))
    assert [change["receipt"]["outcome"] for change in result["changes"]] == ["rejected", "accepted"]
    assert result["ignored"] == {"Disk is not about GPU hardware": 1}
    await post(
        http, "/v1/webhooks/nvsentinel", {"checkName": "GpuMemWatch", "nodeName": "r1-n2", "isFatal": True}
    )
    await post(http, "/v1/webhooks/xid?node=r1-n3", "NVRM: Xid (PCI:0000:03:00): 79, gone")
    await post(http, "/v1/webhooks/xid?node=r1-n4", "NVRM: Xid (PCI:0000:03:00): 13, a bug")
    assert await down() == ["r1-n1", "r1-n2", "r1-n3"]
    await post(http, "/v1/webhooks/alertmanager", alerts("resolved"))
    assert await down() == ["r1-n2", "r1-n3"]


async def test_without_a_scheduler_an_event_is_stored(cluster, monkeypatch):
    monkeypatch.setattr(service, "ANSWER_S", 0.1)
    async with gateway(cluster, token="right") as http:
        assert (await post(http, "/v1/events", JOB, 202))["outcome"] == "stored"
    assert (await cluster.info("EVENTS")).state.messages == 1


async def test_a_lost_server_is_named(cluster, nats_server):
    async with gateway(cluster, token="right") as http:
        nats_server.process.terminate()
        await eventually(lambda: not cluster.nc.is_connected)
        assert nats_server.url in (await post(http, "/v1/events", JOB, 503))["error"]


async def test_every_write_needs_the_token(http, scheduled):
    for path in WRITES:
        for header in "", "Bearer", "Bearer wrong", "Basic ***", "right":
            assert (await http.post(path, json=JOB, headers={"Authorization": header})).status_code == 401
    assert await journal_records(scheduled) == []
    assert (await http.post("/v1/events", json=JOB, auth=("anyone", "right"))).status_code == 200


async def test_the_webhook_token_cannot_submit_a_job(http):
    hooks = {"Authorization": "Bearer hooks"}
    assert (
        await http.post("/v1/webhooks/alertmanager", json={"alerts": []}, headers=hooks)
    ).status_code == 200
    assert (await http.post("/v1/events", json=JOB, headers=hooks)).status_code == 403


async def test_a_gateway_with_no_token_only_reads(scheduled):
    async with gateway(scheduled) as http:
        assert (
            await http.post("/v1/events", json=JOB, headers={"Authorization": "Basic Og=="})
        ).status_code == 401
        assert (await http.get("/v1/status")).status_code == 200
        assert (await http.get("/v1/status", headers={"Host": "rebound.test"})).status_code == 403


async def test_cross_origin_requests_are_refused_even_with_the_token(http):
    for foreign in {"Origin": "http://other.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}:
        for method, path in (
            ("POST", "/v1/events"),
            ("OPTIONS", "/v1/events"),
            ("GET", "/v1/status"),
            ("GET", "/"),
        ):
            response = await http.request(method, path, json=JOB, headers=TOKEN | foreign)
            assert response.status_code == 403
            assert "access-control-allow-origin" not in response.headers
    own = {"Origin": str(http.base_url).rstrip("/"), "Sec-Fetch-Site": "same-origin"}
    assert (await http.post("/v1/events", json=JOB, headers=TOKEN | own)).status_code == 200
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert (await http.get("/", headers=link)).status_code == 200


async def test_a_gateway_with_a_token_wants_it_for_every_read(http):
    reads = [each.path for each in routes.OPERATIONS if each.method == "GET"]
    for path in *reads, "/", "/openapi.json":
        refused = await http.get(path, headers={"Authorization": ""})
        assert (refused.status_code, refused.headers["www-authenticate"][:5]) == (401, "Basic")
    assert (await http.get("/v1/jobs", headers={"Authorization": "Bearer hooks"})).status_code == 403


@pytest.mark.parametrize(("host", "status"), [("127.0.0.1", 200), ("0.0.0.0", 401)])
async def test_reads_can_be_open_only_on_loopback(host, status):
    """The guard is called directly, so that the test opens no port on another address."""
    guard = Guard(Response("inside"), GatewayOptions(host=host, token="right", open_reads=True))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(guard), base_url="http://localhost") as http:
        assert [(await http.request(method, "/")).status_code for method in ("GET", "POST")] == [status, 401]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "gateway.test"])
def test_any_other_address_needs_a_token(host):
    with pytest.raises(BadInput, match="needs a token"):
        GatewayOptions(host=host)


def test_a_token_file_is_private_and_made_once(tmp_path):
    token = stored_token(path := tmp_path / "token")
    assert (stored_token(path), stat.S_IMODE(path.stat().st_mode)) == (token, 0o600)
    path.write_text("\n")
    with pytest.raises(BadInput, match="one token"):
        stored_token(path)


def test_the_command(live):
    port = free_port()
    process = live.start("gateway", "--port", port, "--gateway-token-file", "token")
    process.wait_for("gateway listening")
    token = (live.directory / "token").read_text().strip()
    response = httpx.post(f"http://127.0.0.1:{port}/v1/events", json=JOB, auth=("", token), trust_env=False)
    assert response.json()["outcome"] == "accepted"
    assert process.stop() == 0
    assert token not in process.output


async def test_a_receipt_has_the_jobs_id_and_an_id_serves_one_event(http):
    first, again = [await post(http, "/v1/events", JOB | {"id": "1"}) for _ in range(2)]
    assert (first["job_id"], again["job_id"], again["outcome"]) == (first["seq"], first["seq"], "duplicate")
    for other in JOB | {"job": "b"}, {"type": "job.cancelled", "job": "a"}:
        assert "already used" in (await post(http, "/v1/events", other | {"id": "1"}, 409))["reason"]


async def test_a_binary_cloudevent_is_taken(http, scheduled):
    headers = {
        "ce-specversion": "1.0",
        "ce-type": "keelrack.job.submitted",
        "ce-source": "/a%20b",
        "ce-id": "1",
    }
    assert (await http.post("/v1/dry-run", json={"job": "a"}, headers=headers)).status_code == 200
    assert (await http.post("/v1/events", json={"job": "a"}, headers=headers)).status_code == 200
    assert (await http.post("/v1/events", content='{}, "id": "2"', headers=headers)).status_code == 400
    (record,) = await journal_records(scheduled)
    assert (record.event.job, record.event.source, record.event.id) == ("a", "/a b", "1")


def test_the_dashboard_works_with_the_token_as_its_password(live):
    port = free_port()
    live.run("publish", "-", input=encode(rack("only-rack")).decode())
    live.start("gateway", "--port", port, "--gateway-token-file", "token").wait_for("gateway listening")
    token = (live.directory / "token").read_text().strip()
    with chromium() as browser:
        page = browser.new_context(http_credentials={"username": "", "password": token}).new_page()
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.get_by_text("only-rack").first).to_be_attached()
