"""`keelrack logs`, run as a real process against agents."""

import asyncio
import json
import sys
from functools import partial

import pytest
from anyio.to_thread import run_sync

from keelrack.events.jetstream.queries import JobsQuery, ask_jobs
from keelrack.events.schema import JobSubmitted, NodeFailed, Run
from keelrack.workers.runtime.logs.omissions import omissions
from keelrack.workers.runtime.logs.protocol import RankLog
from tests.support.services import eventually


@pytest.fixture
def logs(site, processes):
    processes.env["KEELRACK_URL"] = site.cluster.endpoint.url
    return lambda *args, code=0: run_sync(partial(processes.run, "logs", *args, code=code))


async def finish(site, script, nodes=1):
    before = len(await site.events("job.completed"))
    await site.publish(JobSubmitted(job="j", nodes=nodes, run=Run(command=(sys.executable, "-c", script))))

    async def completed():
        return len(await site.events("job.completed")) > before

    await eventually(completed)


async def test_an_ended_jobs_output_is_shown_rank_by_rank_and_a_missing_rank_is_named(site, logs):
    await site.open(grace_s=600, r1="ab")
    await finish(
        site, "import os, sys; print('out', os.environ['PET_NODE_RANK']); sys.stderr.write('err')", 2
    )
    assert (await logs("j")).stdout == "[0 a] out 0\n[0 a] err\n[1 b] out 1\n[1 b] err\n"
    assert (await logs("j", "--rank", 1)).stdout == "out 1\nerr\n"
    await site.stop("b")
    done = await logs("j")
    assert (done.stdout, "rank 1" in done.stderr) == ("[0 a] out 0\n[0 a] err\n", True)


async def test_the_rank_that_died_is_named_until_its_node_is_back(site, logs):
    await site.open(grace_s=600, r1="abcd")
    dead = [(await site.run_job(nodes=2, recovery="hot"))[1]]
    for count in (3, 4):
        await site.power_off(dead[-1])
        await site.publish(NodeFailed(node=dead[-1]))
        dead.append((await site.started(count))[1]["KEELRACK_NODE"])
        await site.job_when(state="running")
    first, second, last = dead
    site.start_agents(first)
    await site.report_of(first)
    # Together, since each waits for the dead node's answer.
    *of_rank_1, of_rank_0 = await asyncio.gather(
        *(logs("j", *options) for options in ((), ("--rank", 1), ("--all",), ("--rank", 0)))
    )
    for done in of_rank_1:
        assert done.stderr == (
            f"keelrack: rank 1 ran on {second} before {last}, and that output is missing: "
            "no agent that answers has it\n"
        )
    assert of_rank_0.stderr == ""

    site.start_agents(second)
    await site.report_of(second)
    done = await logs("j", "--rank", 1)
    assert [line.split()[-1] for line in done.stdout.splitlines() if "hello" in line] == dead
    assert done.stderr == ""


def log(node, rank, start, since, replaced=None):
    facts = {"epoch": "e", "ranks": 2, "size": 0, "written": 0}
    return RankLog(node=node, rank=rank, start=start, since=since, replaced=replaced, **facts)


def test_a_dead_rank_is_named_also_when_the_swap_restarted_the_job():
    old, new = [log("a", 0, 1, 1), log("b", 1, 1, 1)], [log("a", 0, 2, 2), log("c", 1, 2, 2, "b")]
    assert omissions(new, old + new) == ["rank 1 ran on b before c; --all shows that output"]
    assert omissions(old + new, old + new) == []
    assert omissions(old[:1] + new, old[:1] + new) == [
        "no agent answers for rank 1 of the run that began at generation 1",
        "rank 1 ran on b before c, and that output is missing: no agent that answers has it",
    ]


async def test_output_stays_text_on_a_terminal_and_exact_in_json(site, logs):
    await site.open(r1="a")
    await finish(site, r"import os; os.write(1, b'10%\r\x1b[31m99%\x1b[0m\t\x1b]0;title\x07\xff\r\n')")
    assert (await logs("j")).stdout == "99%\t\\x1b]0;title\\x07\ufffd\n"
    assert json.loads((await logs("j", "--json")).stdout) == {
        "rank": 0, "node": "a", "start": 1, "text": "10%\r\x1b[31m99%\x1b[0m\t\x1b]0;title\x07\ufffd\r"
    }  # fmt: skip


async def test_a_log_larger_than_a_message_is_read_whole_or_from_its_end(site, logs):
    await site.open(r1="a")
    await finish(site, "for n in range(1500): print(n, 'x' * 1000)")
    for option, first in (((), 0), (("--tail", 400), 1100), (("--tail", 9000), 0)):
        lines = (await logs("j", *option)).stdout.splitlines()
        assert lines == [f"{n} {'x' * 1000}" for n in range(first, 1500)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops old output")
async def test_only_the_end_of_a_long_log_stays_on_the_disk(site, logs):
    await site.open(r1="a")
    await site.stop("a")
    site.start_agents("a", log_bytes=2**20)
    await finish(site, "for n in range(4500): print(f'{n:01023}')")
    (file,) = site.folder.glob("agents/a/jobs/*/*.log")
    assert 2**20 <= file.stat().st_blocks * 512 <= 2 * 2**20
    kept = [f"{n:01023}" for n in range(3072, 4500)]
    whole = ["keelrack: 3,145,728 bytes of older output were dropped", *kept]
    for option, lines in (((), whole), (("--tail", 1400), kept[-1400:]), (("--tail", 2000), whole)):
        assert (await logs("j", *option)).stdout.splitlines() == lines


async def test_an_earlier_job_of_the_name_is_shown_only_when_asked_for(site, logs):
    await site.open(r1="a")
    await finish(site, "print('first')")
    await finish(site, "print('second')")
    assert (await logs("j")).stdout == "second\n"
    assert (await logs("j", "--all")).stdout == "first\nsecond\n"
    second, first = (await ask_jobs(site.cluster, JobsQuery())).jobs
    assert (await logs(first.job_id)).stdout == "first\n"
    assert (await logs(second.job_id, "--all")).stdout == "second\n"


async def test_following_waits_for_the_job_and_ends_with_it(site, logs, processes):
    await site.publish(
        JobSubmitted(
            job="j",
            run=Run(
                command=("sh", "-c", "echo one; until [ -e go ]; do sleep 0.05; done; printf two"),
                workdir=str(site.folder),
            ),
        )
    )
    waiting, unknown = await asyncio.gather(logs("j", code=1), logs("k", code=1))
    assert "has not started" in waiting.stderr
    assert "no job called 'k'" in unknown.stderr
    follower = processes.start("logs", "j", "--follow")
    await site.open(r1="a")
    await eventually(lambda: follower.output)
    (site.folder / "go").touch()
    await eventually(lambda: follower.poll() is not None)
    assert (follower.returncode, follower.output) == (0, "one\ntwo\n")
