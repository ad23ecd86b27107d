"""A short chaos run, and proof that its checks can fail."""

from copy import deepcopy

import pytest

from tests.chaos import checks
from tests.chaos.faults import TARGETS, Fault, Round, plan
from tests.chaos.load import Ledger
from tests.chaos.run import run_chaos
from tests.support.tools import tool

# One fault of each kind, overlapping, since most of a round's time goes on waiting for elections.
SHORT_STORM = [
    Round(
        [
            Fault("step forward", "every scheduler", length_s=4),
            Fault("kill", "leading scheduler", after_s=1),
            Fault("freeze", "executor", length_s=4),
            Fault("kill", "projector and its files"),
        ],
        flood=True,
    ),
    Round([Fault("cut out", "leader's server"), Fault("step forward", "agent")]),
    Round(
        [
            Fault("kill", "JOURNAL server"),
            Fault("freeze", "leading scheduler", length_s=4),
            Fault("step back", "standby scheduler"),
            Fault("kill", "executor"),
        ],
        flood=True,
    ),
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("server", ["nats-server", "nats-server-newest"])
async def test_a_short_storm_loses_nothing(server, tmp_path):
    result = await run_chaos(tmp_path, tool(server), SHORT_STORM, seed=1, rate=10)
    assert {check: breaches for check, breaches in result["breaches"].items() if breaches} == {}
    assert result["faults"] == sum(len(each.faults) for each in SHORT_STORM)
    assert min(result["events_acknowledged"], result["commands_carried_out"]) > 20
    assert result["floods"] == 2


def test_a_long_plan_has_every_kind_of_fault():
    planned = {(fault.action.split()[0], fault.target) for each in plan(1, 300) for fault in each.faults}
    assert {target for kind, target in planned if kind == "step"} == set(TARGETS["clock"])
    assert {target for kind, target in planned if kind == "cut"} == set(TARGETS["network"])
    assert {kind for kind, _ in planned} == {"kill", "freeze", "step", "cut"}


A, B = ("once", "0"), ("once", "1")
PLACE = {"type": "place", "job": "a", "generation": 1}
STOP = {"type": "stop", "job": "a", "generation": 2}
SOUND = {
    "records": [
        {"seq": 1, "event": {"type": "job.submitted", "source": "once", "id": "0"}, "decisions": [PLACE]},
        {"seq": 2, "event": {"type": "job.cancelled", "source": "once", "id": "1"}, "decisions": [STOP]},
        {"seq": 3, "event": {"type": "command.succeeded", "job": "a", "generation": 2}, "decisions": []},
    ],
    "ledger": Ledger([A, B], [A, B], {A: {1}, B: {2}}, sent_at={A: 9, B: 9}, heard_at={A: 11, B: 11}),
    "traced": [STOP],
}
for each in SOUND["records"]:
    each["time"] = "1970-01-01T00:00:10Z"


def failing(records, ledger, traced):
    found = {
        "once": checks.exactly_once(records, ledger),
        "order": checks.in_order(records, ledger),
        "verdicts": checks.verdicts_stand(records, ledger),
        "done": checks.commands_done(records, traced),
        "genuine": checks.commands_genuine(records, traced),
        "sound": checks.no_sound_job_stopped(records, "witness"),
        "time": checks.time_is_true(records, ledger),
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
        (lambda run: run["records"][2]["event"].update(type="command.failed"), "done sound"),
        (
            lambda run: run["records"][2]["event"].update(type="node.failed", source="keelrack/agents"),
            "done sound",
        ),
        (
            lambda run: [each.update(job="witness") for each in checks.commands_in(run["records"])],
            "done sound",
        ),
        (lambda run: run["records"][1].update(time="1970-01-02T00:00:10Z"), "time"),
        (lambda run: run["records"][1].update(time="1970-01-01T00:00:00Z"), "time"),
    ],
)
def test_each_kind_of_damage_is_noticed(damage, expected):
    run = deepcopy(SOUND)
    damage(run)
    assert failing(**run) == expected
