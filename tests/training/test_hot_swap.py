"""The examples that use `keelrack.torch`, with real PyTorch on real agents.

Silence never fails a node here, so only the survivors' word can.
"""

import sys

import pytest

from keelrack.events.schema import NodeCordoned, NodeFailed
from keelrack.workers.bench.trial import TORCHRUN_ON_EACH_NODE, open_trial
from tests.training.trials import EXAMPLES, NEVER_S, final_weights, listening_addresses

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("pytorch")]


def steps_and_processes(trial, node):
    """The steps of a node's first worker, and the processes that have made steps on the node."""
    steps = trial.steps_of(node)
    first = min(step.worker for step in steps)
    return [step.number for step in steps if step.worker == first], {step.process for step in steps}


async def test_under_torchrun_a_frozen_node_is_found_and_a_drain_repeats_no_step(tmp_path):
    command = (*TORCHRUN_ON_EACH_NODE, str(EXAMPLES / "ddp_hot_swap.py"), "--steps", "100000")
    async with open_trial(tmp_path, {"r1": ["n1", "n2", "n3", "n4"]}, silence_s=NEVER_S, workers=2) as trial:
        drained, survivor = await trial.submit("j", command, nodes=2, slice_size=2, recovery="hot")
        await trial.stepped([drained, survivor], times=6)
        assert listening_addresses(trial, [drained, survivor]) == {"127.0.0.1"}

        await trial.client.send(NodeCordoned(node=drained, drain=True))
        frozen, _ = await trial.layout("j", without=drained)
        await trial.stepped([frozen], times=6)
        steps = steps_and_processes(trial, drained)[0] + steps_and_processes(trial, frozen)[0]
        assert steps == list(range(len(steps)))
        assert sum("has handed over" in line.text for line in trial.lines) == 2

        trial.freeze(frozen)
        newcomer, _ = await trial.layout("j", without=frozen)
        await trial.stepped([newcomer], times=6)
        assert {step.worker for step in trial.steps_of(newcomer)} == {0, 1}
        assert len(steps_and_processes(trial, survivor)[1]) == 2


async def test_the_transformer_ends_the_same_after_a_relocation_and_from_its_checkpoint(tmp_path):
    racks = {f"r{rack}": [f"n{rack}{node}" for node in "ab"] for rack in range(3)}
    options = ("--steps", "20", "--save-every", "19", "--checkpoints", str(tmp_path / "checkpoints"))
    command = (sys.executable, str(EXAMPLES / "sharded_transformer.py"), *options)
    job = {"nodes": 4, "slice_size": 2, "spares": 0, "recovery": "hot"}
    async with open_trial(tmp_path, racks, silence_s=NEVER_S) as trial:
        lost, _, *survivors = await trial.submit("stormy", command, **job)
        await trial.stepped([lost], times=2)
        trial.freeze(lost)
        await trial.client.send(NodeFailed(node=lost))
        weights = await final_weights(trial, "stormy")
        assert len(set(weights)) == 4
        assert len({step.node for step in trial.steps}) == 6
        assert all(len(steps_and_processes(trial, node)[1]) == 1 for node in survivors)

        trial.lines.clear(), trial.steps.clear()
        await trial.submit("resumed", command, **job)
        assert sorted(await final_weights(trial, "resumed")) == sorted(weights)
        assert {step.number for step in trial.steps} == {19}
