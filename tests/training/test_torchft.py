"""The torchft example, with a real lighthouse and a replica group on each of two slices."""

from importlib.metadata import files

import pytest

from keelrack.events.schema import Relocate
from keelrack.workers.bench.trial import TORCHRUN, free_ports, open_trial
from tests.training.trials import EXAMPLES, SILENCE_S, listening_addresses, needs


def lighthouse():
    return next(str(file.locate()) for file in files("torchft") if file.name == "torchft_lighthouse")


@pytest.mark.timeout(900)
async def test_the_other_slice_keeps_stepping_through_a_relocation(tmp_path, pytorch):
    needs("torchft")
    racks = {"r1": ["a1", "a2"], "r2": ["b1", "b2"], "r3": ["c1", "c2"]}  # no rack has a spare
    async with open_trial(tmp_path, racks, silence_s=SILENCE_S) as trial:
        address = f"127.0.0.1:{free_ports(7)[-1]}"
        options = ("--min_replicas", "1", "--bind", address)
        trial.start("lighthouse", (lighthouse(), *options))
        command = (*TORCHRUN, str(EXAMPLES / "torchft_slices.py"), "--steps", "100000", "--timeout-s", "4")
        env = {"TORCHFT_LIGHTHOUSE": f"http://{address}"}
        layout = await trial.submit("j", command, env, nodes=4, slice_size=2, spares=0, recovery="slice")

        def together(node):
            return [step for step in trial.steps_of(node) if step.text.endswith("slices 2")]

        await trial.until("both slices to train", lambda: all(len(together(n)) >= 5 for n in layout))
        assert listening_addresses(trial, [*layout, "lighthouse"]) == {"127.0.0.1"}
        trial.freeze(layout[0])
        await trial.first_command(Relocate)
        relocated = await trial.layout("j", without=layout[0])
        moved, stayed = relocated[:2], relocated[2:]
        assert stayed == layout[2:] and not set(moved) & set(layout)
        await trial.until("the moved slice to rejoin", lambda: all(len(together(n)) >= 5 for n in moved))

    left_at, back_at = trial.steps_of(layout[0])[-1].number, trial.steps_of(moved[0])[0].number
    assert back_at > left_at + 1  # it took the other slice's later state
    for node in stayed:
        steps = trial.steps_of(node)
        assert len({step.process for step in steps}) == 1
        assert [step.number for step in steps] == list(range(steps[0].number, steps[-1].number + 1))
        assert any(left_at < step.number < back_at and step.text.endswith("slices 1") for step in steps)
    weights = {
        (step.number, step.text.split("weights ")[1][:16]) for step in trial.steps if step.number > back_at
    }
    assert len(weights) == len({number for number, _ in weights})
