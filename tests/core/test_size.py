"""What one user, or one array, can add to the state."""

from keelrack.core import snapshot
from keelrack.events.schema import Reject, limits
from tests.support.reducer import Bench


def test_a_script_that_many_jobs_share_is_stored_once():
    bench, script = Bench(4), "echo step\n" * 2000
    for index in range(50):
        run = {"command": ["bash", "-c", script], "env": {"INDEX": str(index), "LONG": script}}
        bench.run(f"sweep_{index}", run=run)
    bench.check_books()
    assert snapshot.dump(bench.state).count(b"echo step") == 2 * 2000
    for state in bench.state, snapshot.load(snapshot.dump(bench.state)):
        assert len({id(job.spec.run.command[2]) for job in state.jobs.values()}) == 1
        assert state.jobs["sweep_7"].spec.run.env["INDEX"] == "7"


def test_one_user_cannot_fill_the_queue(monkeypatch):
    monkeypatch.setattr(limits, "USER_JOBS", 2)
    bench = Bench(1)
    bench.run("a", user="ann"), bench.run("b", user="ann")
    (refusal,) = bench.run("c", user="ann")
    assert isinstance(refusal, Reject) and "most for one user" in refusal.reason
    bench.run("other", user="bo"), bench.send("job.completed", job="a"), bench.run("c", user="ann")
    assert {"other", "c"} <= set(bench.state.jobs)
    bench.check_books()
