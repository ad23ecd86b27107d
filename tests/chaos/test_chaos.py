"""A short chaos run, and proof that its checks can fail."""

from copy import deepcopy

import pytest

from tests.chaos import checks
from tests.chaos.faults import plan
from tests.chaos.load import Ledger
from tests.chaos.run import run_chaos
from tests.support.tools import installed

SEED, FAULTS, LONGEST_S = 9062, 8, 4


@pytest.mark.timeout(600)
async def test_a_short_storm_loses_nothing(nats_program, tmp_path):
    program = installed("nats-server") or nats_program  # a 2.9 cluster can itself lose an event, rarely
    result = await run_chaos(tmp_path, program, seed=SEED, count=FAULTS, longest_s=LONGEST_S)
    assert {check: breaches for check, breaches in result["breaches"].items() if breaches} == {}
    assert result["faults"] == FAULTS
    assert min(result["events_acknowledged"], result["commands_carried_out"]) > 20


def test_the_short_storm_kills_and_freezes_every_kind_of_process():
    faults = [fault for each in plan(SEED, FAULTS, LONGEST_S) for fault in each.faults]
    for kind in ("leading scheduler", "server", "executor", "projector"):
        assert {fault.action for fault in faults if kind in fault.target} == {"kill", "freeze"}


A, B = ("once", "0"), ("once", "1")
PLACE = {"type": "place", "job": "a", "generation": 1}
STOP = {"type": "stop", "job": "a", "generation": 2}
SOUND = {
    "records": [
        {"seq": 1, "event": {"type": "job.submitted", "source": "once", "id": "0"}, "decisions": [PLACE]},
        {"seq": 2, "event": {"type": "job.cancelled", "source": "once", "id": "1"}, "decisions": [STOP]},
        {"seq": 3, "event": {"type": "command.succeeded", "job": "a", "generation": 2}, "decisions": []},
    ],
    "ledger": Ledger([A, B], [A, B], {A: {1}, B: {2}}),
    "traced": [STOP],
}


def failing(records, ledger, traced):
    found = {
        "once": checks.exactly_once(records, ledger),
        "order": checks.in_order(records, ledger),
        "verdicts": checks.verdicts_stand(records, ledger),
        "done": checks.commands_done(records, traced),
        "genuine": checks.commands_genuine(records, traced),
        "alarm": checks.no_alarm(records),
    }
    return " ".join(name for name, breaches in found.items() if breaches)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda run: None, ""),
        (lambda run: run["records"].pop(0), "once verdicts"),
        (
            lambda run: run["records"].append({**run["records"][0], "seq": 4, "decisions": []}),
            "once verdicts",
        ),
        (lambda run: run["ledger"].sent.pop(), "once"),
        (lambda run: run["ledger"].acknowledged.reverse(), "order"),
        (lambda run: run["ledger"].verdicts.pop(A), "verdicts"),
        (lambda run: run["ledger"].verdicts[A].add(2), "verdicts"),
        (lambda run: run["records"].pop(), "done"),
        (lambda run: run["traced"].clear(), "done"),
        (lambda run: run["traced"].append({**PLACE, "job": "b"}), "genuine"),
        (lambda run: run["records"][2]["decisions"].append({"type": "alarm", "reason": "?"}), "alarm"),
    ],
)
def test_each_kind_of_damage_is_noticed(damage, expected):
    run = deepcopy(SOUND)
    damage(run)
    assert failing(**run) == expected
