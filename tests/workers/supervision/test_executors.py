"""One suite of cases, run with real processes under agents and in pods."""

import json
import re

import pytest

from keelrack.events.codec import encode
from keelrack.events.errors import KeelrackError
from keelrack.events.jetstream.inbox import publish_event
from keelrack.events.jetstream.queries import ask_job
from keelrack.events.schema import (
    CommandSucceeded,
    JobCheckpointed,
    JobCompleted,
    JobProgressed,
    JobSubmitted,
    NodeCordoned,
    NodeFailed,
    PolicyChanged,
    Run,
    SettingsChange,
)
from keelrack.workers.runtime.launch import nodes_of
from keelrack.workers.runtime.logs import Selection, read_lines
from tests.support import agents, kubernetes_site
from tests.support.services import eventually, journal_records

# Notes its start, and then runs whatever a test leaves for it in the file cue.RANK.
RANK = """
cd "$0"
echo "hello from $KEELRACK_RANK"
echo "$KEELRACK_RANK $KEELRACK_JOB_KEY $KEELRACK_MEMBERS_FILE" >>starts
while :; do
  mv "cue.$KEELRACK_RANK" "taken.$KEELRACK_RANK" 2>/dev/null && . "./taken.$KEELRACK_RANK"
  sleep 0.1
done
"""


class Job:
    """The job "j", on racks a, b and c of three nodes each. `kill(node)` ends what runs there."""

    def __init__(self, cluster, folder, kill, **run):
        self.cluster, self.folder, self.kill, self._run = cluster, folder, kill, run
        (folder / "starts").touch()

    async def start(self, nodes=2, run=(), **fields):
        await self.publish(PolicyChanged(settings=SettingsChange(failure_grace_s=0)))
        run = Run(command=("sh", "-c", RANK, str(self.folder)), **self._run, **dict(run))
        await self.publish(JobSubmitted(job="j", nodes=nodes, run=run, **fields))
        return nodes_of((await self.settled(1, nodes)).slices)

    async def settled(self, commands, starts):
        """The status, once so many commands have been confirmed and so many processes have started."""

        async def reached():
            return len(await self.events(CommandSucceeded)) >= commands and len(self.starts()) >= starts

        await eventually(reached)
        return await ask_job(self.cluster, "j")

    async def ended(self):
        async def reached():
            return (status := await ask_job(self.cluster, "j")).state == "ended" and status

        return await eventually(reached)

    def starts(self):
        return [line.split() for line in (self.folder / "starts").read_text().splitlines()]

    def started(self):
        return sorted(int(rank) for rank, *_ in self.starts())

    def members(self, rank):
        path = [path for number, _, path in self.starts() if number == str(rank)][-1]
        return json.loads((self.folder / path).read_text())

    async def cue(self, script, *ranks):
        for rank in ranks:
            (self.folder / "draft").write_text(script)
            (self.folder / "draft").rename(self.folder / f"cue.{rank}")
        await eventually(lambda: not list(self.folder.glob("cue.*")))

    async def lose(self, node):
        await self.kill(node)
        await self.publish(NodeFailed(node=node))

    async def publish(self, event):
        await publish_event(self.cluster, event)

    async def events(self, kind):
        return [each.event for each in await journal_records(self.cluster) if isinstance(each.event, kind)]

    async def report(self):
        return (await eventually(lambda: self.events(JobCompleted)))[0]

    async def output(self, user=None, **selection):
        lines = read_lines(self.cluster, "j", Selection(**selection), print, user=user)
        return [(log.rank, text) async for log, text in lines]


class Cases:
    async def test_a_job_succeeds_once_all_its_ranks_have(self, job):
        await job.start()
        await job.cue("exit 0", 0)
        await job.cue('touch "$KEELRACK_CHECKPOINT_FILE"', 1)
        await eventually(lambda: job.events(JobCheckpointed))
        assert not await job.events(JobCompleted)
        await job.cue("exit 0", 1)
        assert (await job.ended()).outcome == "succeeded"

    async def test_a_crash_fails_the_job_and_names_the_rank(self, job):
        nodes = await job.start()
        await job.cue("exit 3", 1)
        status, report = await job.ended(), await job.report()
        assert (status.outcome, status.exit_code) == ("failed", 3)
        assert (report.reason, report.rank) == (f"rank 1 on {nodes[1]} exited with 3", None)

    @pytest.mark.parametrize(("recovery", "again"), [(None, [0, 1, 2, 3]), ("hot", [3]), ("slice", [2, 3])])
    async def test_which_ranks_a_swap_starts_again(self, job, recovery, again):
        nodes = await job.start(4, slice_size=2, recovery=recovery)
        await job.lose(nodes[3])
        status = await job.settled(2, 4 + len(again))
        assert job.started() == sorted([0, 1, 2, 3, *again])
        assert (await job.events(CommandSucceeded))[-1].restarted == (recovery is None)
        await eventually(lambda: job.members(0)["generation"] == status.generation)

    async def test_a_relocation_of_a_hot_job_starts_only_the_ranks_that_move_and_with_the_jobs_key(self, job):
        nodes = await job.start(6, slice_size=3, recovery="hot")
        await job.lose(nodes[4])
        status = await job.settled(2, 9)
        assert nodes_of(status.slices)[:3] == nodes[:3] and not set(status.slices[1].nodes) & set(nodes)
        assert job.started() == [0, 1, 2, 3, 3, 4, 4, 5, 5]
        await eventually(
            lambda: [each["node"] for each in job.members(0)["members"]] == nodes_of(status.slices)
        )
        [key] = {key for _, key, _ in job.starts()}
        assert re.fullmatch("[0-9a-f]{64}", key)
        assert key.encode() not in encode(await journal_records(job.cluster))

    async def test_a_drained_rank_has_its_grace_to_hand_over_before_its_peers_hear_of_the_swap(self, job):
        nodes = await job.start(recovery="hot", run={"stop_grace_s": 600})
        before = job.members(0)
        await job.cue("""trap 'cp "$KEELRACK_STOP_FILE" draft.json; mv draft.json stop.json' TERM""", 1)
        await job.publish(NodeCordoned(node=nodes[1], drain=True))
        await eventually((job.folder / "stop.json").exists)
        request = json.loads((job.folder / "stop.json").read_text())
        assert (request["reason"], request["hands_over"], request["grace_s"]) == ("drain", True, 600)
        assert job.members(0) == before
        await job.cue("exit 0", 1)
        status = await job.settled(2, 3)
        assert job.started() == [0, 1, 1] and not await job.events(JobCompleted)
        await eventually(lambda: job.members(0)["generation"] == status.generation)

    async def test_a_rank_that_crashes_alone_starts_again_alone_while_there_is_a_retry(self, job):
        nodes = await job.start(3, recovery="hot", retries=1)
        await job.cue("exit 3", 1)
        status = await job.settled(2, 4)
        assert (job.started(), nodes_of(status.slices)) == ([0, 1, 1, 2], nodes)
        await eventually(lambda: job.members(0)["generation"] == status.generation)
        await job.cue("exit 4", 2)
        assert (await job.ended()).exit_code == 4 and job.started() == [0, 1, 1, 2]

    @pytest.mark.parametrize(
        ("script", "words"),
        [('echo no copy >"$KEELRACK_RESTART_FILE"; exit 1', "no copy"), ("exit 1", "soon after a swap")],
    )
    async def test_a_job_that_a_swap_broke_starts_again_whole_with_no_retry(self, job, script, words):
        nodes = await job.start(recovery="hot")
        await job.lose(nodes[1])
        await job.settled(2, 3)
        await job.cue(script, 0)
        report = await job.report()
        assert report.cause == "state_lost" and words in report.reason
        assert (await job.settled(3, 5)).state == "running" and job.started() == [0, 0, 1, 1, 1]
        await job.cue("exit 1", 0)
        assert (await job.ended()).outcome == "failed"

    async def test_the_rank_that_hangs_is_named(self, job):
        nodes = await job.start(3, run={"hang_after_s": 4, "hang_start_s": 600, "progress": "heartbeat"})
        beat = 'until [ -e "hang" ]; do touch "$KEELRACK_HEARTBEAT_FILE"; sleep 0.2; done'
        await job.cue(f'{beat}; touch "$KEELRACK_STALL_FILE"', 0, 2)
        await job.cue(beat, 1)
        await eventually(lambda: job.events(JobProgressed))
        (job.folder / "hang").touch()
        report = await job.report()
        assert (report.cause, report.rank) == ("hang", 1) and f"rank 1 on {nodes[1]}" in report.reason

    async def test_output_is_read_by_one_call_and_only_by_its_owner(self, job, monkeypatch):
        # On a busy machine, the stand-in for a kubelet needs longer for so many lines than a dead one gets.
        monkeypatch.setattr("keelrack.workers.kubernetes.output._ANSWER_S", 100)
        monkeypatch.setattr("keelrack.workers.runtime.logs.reader._READ_WAIT_S", 120)
        await job.start(user="ann")
        await job.cue("seq 70000", 1)
        whole = [(0, "hello from 0"), (1, "hello from 1"), *((1, str(n)) for n in range(1, 70001))]

        async def is_whole():
            return await job.output("ann") == whole

        await eventually(is_whole)
        assert await job.output(rank=1, tail=50000) == whole[-50000:]
        assert await job.output(tail=0) == []
        with pytest.raises(KeelrackError, match="may not read"):
            await job.output("bo")


class TestAgents(Cases):
    @pytest.fixture
    async def job(self, scheduled, tmp_path, quick_verdicts):
        site = agents.Site(scheduled, tmp_path)
        await site.open(grace_s=600, a="abc", b="def", c="ghi")
        yield Job(scheduled, tmp_path, site.power_off)
        await site.close()


class TestPods(Cases):
    @pytest.fixture
    async def job(self, scheduled, endpoint, kube, kubelets, tmp_path):
        async def kill(node):
            kubelets.silent.add(node)

        for rack in "abc":
            kubelets.add_rack(rack, 3)
        async with kubernetes_site.Site(kube, scheduled, endpoint).executor(dead_node_s=600):
            yield Job(scheduled, tmp_path, kill, image="x")
