"""Waking is an optimisation: it never changes a decision, and it leaves nothing undone."""

import os

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from keelrack.core.policy import budget, wake
from keelrack.events.schema import Recheck
from tests.support.reducer import Bench
from tests.support.storm import Storm

EXAMPLES = int(os.environ.get("KEELRACK_STORMS", 8))


def decided(seed, waking):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wake, "ENABLED", waking)
        for name in ("STEP_WORK", "FRONT_WORK"):  # or the way that looks at more would be cut short sooner
            patch.setattr(budget, name, 10**9)
        records = Storm(seed).rage(400, check=False).bench.records
    return [(r.time, each) for r in records for each in r.decisions if not isinstance(each, Recheck)]


@pytest.mark.slow
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
)
@example(117570133)  # a job with a claim could jump a reservation that it had queued behind
@example(88)  # a job with a claim could go to a rack once another regular job had begun it
@given(st.integers(0, 2**32))
def test_looking_at_everything_in_every_step_decides_the_same(seed):
    assert decided(seed, waking=True) == decided(seed, waking=False)


def test_the_settled_check_finds_a_drain_that_was_not_woken(monkeypatch):
    bench = Bench(2)
    bench.run("train", 2)
    bench.send("node.cordoned", node="r0n0", drain=True)
    with monkeypatch.context() as patch:
        patch.setattr(wake, "troubled_job", lambda *_: False)
        bench.register("r1", 2)
    with pytest.raises(AssertionError, match="relocate train"):
        bench.check_settled()
