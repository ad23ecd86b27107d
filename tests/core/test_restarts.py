"""What commands tell a job about its past and its time, and a job that asks to be requeued."""

import pytest

from keelrack.events.schema import JobEnded, LayoutCommand
from tests.support.reducer import Bench


def told(bench):
    made = [each for record in bench.records for each in record.decisions if isinstance(each, LayoutCommand)]
    return [(each.restarts, each.time_left_s) for each in made]


def test_every_restart_counts_and_only_a_requeue_renews_the_time_limit():
    bench = Bench(3, spares=0)
    bench.run("a", 2, time_limit_s=100), bench.advance(30)
    bench.send("node.failed", node="r0n0"), bench.settle()
    bench.send("job.completed", job="a", outcome="failed", cause="requeue"), bench.settle(), bench.advance(1)
    assert told(bench) == [(0, 100), (1, 70), (2, 100)]
    assert bench.state.jobs["a"].retries_used == 0 and not bench.state.strikes
    bench.check_books()


def test_a_hot_swap_is_no_restart():
    bench = Bench(3, spares=0)
    bench.run("a", 2, recovery="hot"), bench.send("node.failed", node="r0n0")
    assert told(bench) == [(0, None), (0, None)]


@pytest.mark.parametrize(("nodes", "recovery"), [(2, "slice"), (1, "hot")])
def test_a_swap_that_leaves_no_rank_running_is_a_restart(nodes, recovery):
    bench = Bench(4, spares=0)
    bench.run("a", nodes, recovery=recovery)
    for node in ("r0n0", f"r0n{nodes}"):
        bench.send("node.failed", node=node)
        bench.send("command.succeeded", job="a", generation=bench.state.generation, restarted=True)
    assert told(bench) == [(0, None), (1, None), (2, None)]


def test_a_start_that_can_never_work_fails_the_job_at_once():
    bench = Bench(3, spares=0)
    bench.send("job.submitted", job="a", nodes=2, retries=3)
    generation = bench.state.jobs["a"].generation
    bench.send("command.failed", job="a", generation=generation, reason="no such mount", final=True)
    bench.settle()
    [end] = [each for record in bench.records for each in record.decisions if isinstance(each, JobEnded)]
    assert (end.outcome, end.reason) == ("failed", "the worker said: no such mount")
    assert len(told(bench)) == 1 and not bench.state.strikes
    bench.check_books()


def test_only_a_listed_member_or_a_trusted_sender_gets_a_teams_secrets():
    bench = Bench(4)
    bench.send("team.configured", team="closed", members=["ann"])
    owners = [{"team": "closed", "user": "ann"}, {"team": "open", "user": "ann"}, {"team": "open"}]
    places = [bench.run(f"j{at}", **owner)[0] for at, owner in enumerate(owners)]
    assert [place.secrets_team for place in places] == ["closed", "default", "open"]
