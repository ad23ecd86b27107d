"""The timeline gives the very states that the reducer went through, however it has thinned itself out."""

import random

import pytest

from keelrack.core import initial_state
from keelrack.core.queries import views
from keelrack.events.schema import NodeFailed
from keelrack.replay.journal.rebuild import Until
from keelrack.replay.stories import timeline as module
from keelrack.replay.stories.story import Subject, tell
from keelrack.replay.stories.timeline import Moment, Recorder
from keelrack.workers.dashboard.feed import MOST_ENTRIES, Topic, feed
from keelrack.workers.dashboard.frames import frame
from keelrack.workers.dashboard.series import series
from tests.support.incident import START_MS, Script


@pytest.fixture(scope="module")
def storm():
    chance = random.Random(5)
    script = Script()
    script.racks("a", "b", "c", size=6)
    for number in range(150):
        second = 10 * number
        node, job = f"{chance.choice('abc')}-n0{chance.randint(1, 6)}", f"j{chance.randint(0, 9)}"
        type, fields = chance.choice(
            [
                ("job.submitted", {"job": job, "nodes": chance.randint(1, 4)}),
                ("job.submitted", {"job": job, "gpus": 1}),
                ("job.completed", {"job": job}),
                ("node.failed", {"node": node}),
                ("node.recovered", {"node": node}),
                ("node.recovered", {"node": node}),
                ("clock.ticked", {}),
            ]
        )
        script.at(second, type, **fields)
    return script


@pytest.fixture(params=[1024, 4], ids=["dense", "thinned"])
def recorded(request, storm, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_RECORDS", 7)
    monkeypatch.setattr(module, "MOST_CHECKPOINTS", request.param)

    def record(**options):
        recorder = Recorder(initial_state(), **options)
        for each in storm.records:
            recorder.add(each)
        timeline = recorder.timeline()
        assert sum(chunk.before is not None for chunk in timeline.chunks) <= request.param + 1
        return timeline

    return record


def test_every_record_and_time_is_reached(storm, recorded):
    timeline = recorded()
    for seq, state in enumerate(storm.states):
        moment = timeline.at(Until(seq=seq))
        assert (moment.seq, moment.state) == (seq, state)
    for time_ms in range(START_MS - 500, START_MS + 1_600_000, 9_500):
        assert timeline.at(Until(time_ms=time_ms)).seq == sum(
            each.time_ms <= time_ms for each in storm.records
        )


def test_the_oldest_records_are_forgotten(storm, recorded):
    timeline = recorded(most_records=50)
    assert 50 <= timeline.end.seq - timeline.start.seq < 100
    assert timeline.at(Until(seq=1)).state == storm.states[timeline.start.seq]
    for seq in range(timeline.start.seq, timeline.end.seq + 1):
        assert timeline.at(Until(seq=seq)).state == storm.states[seq]


@pytest.mark.parametrize("incidents_only", [False, True])
def test_the_feed_skips_nothing_that_the_whole_story_has(storm, recorded, incidents_only):
    timeline = recorded()
    subjects = [None, Subject("rack", "b"), *(Subject("job", f"j{i}") for i in range(10))]
    for subject in subjects + [Subject("node", f"a-n0{i}") for i in range(1, 7)]:
        told = (tell(*step, subject) for step in zip(storm.states, storm.records, strict=False))
        seqs = [entry.seq for entry in told if entry and (entry.incident or not incidents_only)]
        for seq in (0, 70, 71, len(storm.records)):
            found = feed(timeline, timeline.at(Until(seq=seq)), Topic(subject, incidents_only))
            assert [entry.seq for entry in found.entries] == [n for n in seqs if n <= seq][::-1][
                :MOST_ENTRIES
            ]
            assert found.previous == max((n for n in seqs if n < seq), default=None)
            assert found.next == min((n for n in seqs if n > seq), default=None)


def test_a_frame_says_what_status_says(storm):
    for state in storm.states:
        status, shown = views.status(state, 0), frame(Moment(state, 0, 0), None)
        waiting = [(job.job, job.reason) for job in status.jobs if job.state == "waiting"]
        assert [(row.status.job, row.status.reason) for row in shown.queue] == waiting
        racks = zip(status.racks, shown.states, shown.tenants, strict=True)
        for place, (rack, letters, tenants) in enumerate(racks):
            for at, node in enumerate(rack.nodes):
                assert letters[at] == node.state[0]
                assert tuple(job for job, _, places in tenants if at in places) == node.jobs
                assert (at in shown.closed.get(place, {})) == bool(node.faults or node.quarantined)


def test_the_charts_samples_are_the_totals_at_their_times(storm, recorded):
    timeline = recorded()
    for _ in range(2):  # the second time from memory
        sampled = series(timeline, START_MS, START_MS + 1_500_000)
        assert len(sampled.times) > 250
        assert sampled.failures == [
            each.time_ms for each in storm.records if isinstance(each.event, NodeFailed)
        ]
        for time_ms, totals in zip(sampled.times, sampled.totals, strict=True):
            assert totals == views.totals(
                storm.states[sum(each.time_ms <= time_ms for each in storm.records)]
            )
