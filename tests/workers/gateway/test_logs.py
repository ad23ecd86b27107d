"""A job's output over HTTP, from real agents."""

import json

import pytest

from keelrack.events.schema import JobCancelled, JobSubmitted, Run
from tests.support.agents import Site
from tests.workers.gateway.test_gateway import gateway

ANN, BO = {"Authorization": "Bearer anns"}, {"Authorization": "Bearer bos"}


@pytest.fixture
async def site(scheduled, tmp_path):
    site = Site(scheduled, tmp_path)
    await site.open(grace_s=600, r1="a")
    yield site
    await site.close()


@pytest.fixture
async def http(scheduled):
    async with gateway(
        scheduled, token="right", user_tokens={"ann": "anns", "bo": "bos"}, open_reads=True
    ) as http:
        yield http


async def run(site, user, script, state):
    await site.publish(JobSubmitted(job="j/1", user=user, run=Run(command=("sh", "-c", script))))
    return await site.job_when("j/1", user=user, state=state)


def texts(response):
    data = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]
    return [each["text"] for each in data if "text" in each]


async def test_a_token_reads_its_own_users_output_and_nobody_elses(site, http):
    first = await run(site, "ann", "echo one; echo two", "ended")
    response = await http.get("/v1/logs/j%2F1?tail=1", headers=ANN)
    assert (texts(response), "event: end" in response.text) == (["two"], True)
    assert [(await http.get("/v1/logs/j%2F1", headers=each)).status_code for each in (BO, {})] == [403, 401]

    await run(site, "bo", "echo mine", "ended")
    assert texts(await http.get("/v1/logs/j%2F1?all=true", headers=BO)) == ["mine"]
    by_id = f"/v1/logs/j%2F1?job_id={first.job_id}"
    assert (await http.get(by_id, headers=BO)).status_code == 403
    for token in ANN, {"Authorization": "Bearer right"}:
        assert texts(await http.get(by_id, headers=token)) == ["one", "two"]
    assert "event: error" in (await http.get("/v1/logs/j%2F1?rank=5", headers=BO)).text
    assert (await http.get("/v1/logs/ghost", headers=BO)).status_code == 404


async def test_output_is_followed_until_the_job_ends(site, http):
    await run(site, "ann", "echo up; sleep 600", "running")
    async with http.stream("GET", "/v1/logs/j%2F1?follow=true", headers=ANN) as response:
        lines = response.aiter_lines()
        while '"text":"up"' not in await anext(lines):
            pass
        await site.publish(JobCancelled(job="j/1"))
        assert "event: end" in [line async for line in lines]
