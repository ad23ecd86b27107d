"""Notices posted to the site's URL, with a real HTTP server on loopback as the receiver."""

from contextlib import asynccontextmanager, suppress

import pytest
from nats.js.errors import NotFoundError
from starlette.requests import Request
from starlette.responses import Response
from structlog.testing import capture_logs

from keelrack.events.client import AsyncClient
from keelrack.events.errors import BadInput
from keelrack.workers.gateway import GatewayOptions, posts
from keelrack.workers.hosting.http import listen, serve_http
from tests.support.processes import free_port
from tests.support.services import background, eventually
from tests.workers.gateway.test_gateway import gateway

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(posts, "LONGEST_PAUSE_S", 0.01)


@asynccontextmanager
async def receiver(port, *statuses):
    """Gives the posts that came, each with its headers. It answers with `statuses`, and then with 200."""
    came, answers = [], iter(statuses)

    async def app(scope, receive, send):
        request = Request(scope, receive)
        came.append(await request.json() | {"headers": request.headers})
        await Response(status_code=next(answers, 200))(scope, receive, send)

    async def serve(task_status):
        with listen("127.0.0.1", port) as listener:
            task_status.started()
            await serve_http(app, listener)

    async with background(serve):
        yield came


@asynccontextmanager
async def posting(cluster, port, **options):
    async def follows():
        with suppress(NotFoundError):
            return await cluster.js.consumer_info(cluster.stream("NOTICES"), posts.CONSUMER)

    async with gateway(cluster, notify_url=f"http://127.0.0.1:{port}/hush", **options):
        await eventually(follows)
        yield


async def end(cluster, *jobs, **fields):
    async with AsyncClient.over(cluster) as client:
        for job in jobs:
            await client.submit(job, **fields)
            await client.cancel(job)


def jobs_in(came):
    return [each["notice"]["job"] for each in came]


async def test_two_gateways_post_each_end_once_in_order_and_try_again(scheduled):
    await end(scheduled, "before")
    port = free_port()
    async with receiver(port, 503, 429, 200, 400) as came, posting(scheduled, port), posting(scheduled, port):
        await end(scheduled, "a", "refused", "<!channel>`", user="ann", traceparent=TRACE)
        await eventually(lambda: len(came) == 5)
    assert jobs_in(came) == ["a", "a", "a", "refused", "<!channel>`"]
    assert (came[0]["text"], came[0]["headers"]["traceparent"]) == ("Job `a` of `ann`: cancelled", TRACE)
    assert came[-1]["text"] == "Job `&lt;!channel&gt;'` of `ann`: cancelled"


async def test_nothing_is_lost_while_the_receiver_or_every_gateway_is_down(scheduled, monkeypatch):
    """A gateway that stops may have a notice in hand, which can then be posted twice."""
    monkeypatch.setattr(posts, "ANSWER_S", 0.5)
    port, types = free_port(), ("job_accepted", "job_ended")
    with capture_logs() as lines:
        async with posting(scheduled, port, notify=types):
            await end(scheduled, "a")
            await eventually(lambda: any(each.get("answer") == "ConnectError" for each in lines))
    assert "hush" not in str(lines)
    await end(scheduled, "b")
    async with receiver(port) as came, posting(scheduled, port, notify=types):
        await eventually(lambda: len({each["position"] for each in came}) == 4)
    came = list({each["position"]: each for each in came}.values())
    assert jobs_in(came) == ["a", "a", "b", "b"]
    async with AsyncClient.over(scheduled) as client:
        feed = client.feed(came[2]["position"], type="job_ended")
        assert (await anext(feed)).position == came[3]["position"]
        await feed.aclose()


async def test_a_notice_that_breaks_the_receiver_does_not_hold_up_the_rest_for_ever(scheduled):
    port = free_port()
    async with receiver(port, *[500] * 20) as came, posting(scheduled, port):
        await end(scheduled, "poison", "next")
        await eventually(lambda: "next" in jobs_in(came))
    assert jobs_in(came) == ["poison"] * 20 + ["next"]


@pytest.mark.parametrize("url", ["hooks.test/x", "ftp://hooks.test", "http://", "http://hooks.test:99999"])
def test_a_wrong_url_is_refused_at_the_start(url):
    with pytest.raises(BadInput, match="should look like"):
        GatewayOptions(notify_url=url)
