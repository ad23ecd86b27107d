"""Random loops lose workers at random points, and always end with the weights of PyTorch alone.

`make fuzz-torch` runs many more seeds. A seed fixes the loop and the faults, but not the threads' timing.
"""

import os
import random

import pytest

from tests.training.forked import Job, undisturbed

LAYOUTS = (
    "ddp",
    "ddp_with_expert",
    "fsdp",
    "hsdp",
    "tensor",
    "tensor_and_data",
    "pipeline",
    "experts",
    "zero",
)
HABITS = ("dropout", "batch_norm", "scaler", "accumulation", "no_sync", "two_optimizers", "find_unused")
FIRST, _, LAST = os.environ.get("KEELRACK_TORCH_SEEDS", str(len(LAYOUTS))).rpartition("-")


def scene(seed):
    """Nine seeds in a row have every layout, and each number of losses three times."""
    chance, layout = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)]
    shapes = [(4, 4, 1), (4, 2, 1), (2, 2, 2)]
    if layout not in ("hsdp", "tensor_and_data"):
        shapes += [(2, 2, 1), (3, 3, 1)] * 2
    nodes, slice_size, workers = chance.choice(shapes)
    first, second = chance.sample(range(nodes * workers), 2)
    step, point = chance.randrange(7), chance.choice(("start", "backward", "voted"))

    def fault(worker, step, point):
        return [
            worker,
            step,
            point,
            chance.choice(("freeze", "kill")),
            chance.choice((0, chance.random() / 40)),
        ]

    faults = [fault(first, step, point)]
    if chance.random() < 0.15:
        faults.append([second, "start", chance.choice(("meet", "form", "build")), "freeze", 0])
    match (seed + seed // len(LAYOUTS)) % 3:
        case 1:
            faults.append(fault(second, step, point))
        case 2:
            faults.append(
                fault(
                    chance.choice((first, second)), "swap", chance.choice(("meet", "form", "build", "send"))
                )
            )
    return {
        "nodes": nodes,
        "slice_size": slice_size,
        "workers": workers,
        "layout": layout,
        "habits": [habit for habit in HABITS if chance.random() < 0.5],
        "copy_every": chance.choice((1, 1, 3)),
        "one_keeper": chance.random() < 0.5,
        "faults": faults,
    }


@pytest.mark.parametrize("seed", range(int(FIRST or 0), int(LAST)))
def test_whatever_is_lost_the_weights_are_those_of_plain_pytorch(tmp_path, seed):
    options = scene(seed)
    expected = undisturbed(tmp_path, "train", **options)
    with Job(tmp_path, "train", **options) as job:
        for ours, right in zip(job.run(), expected, strict=True):
            assert ours == pytest.approx(right, abs=1e-5)
        lost = len(list(tmp_path.glob("lost-*")))
        assert lost or options["faults"][0][-1]  # a delayed fault may come after the end
        excused = [each for each in job.restarts if each == "left" or "gloo cannot recover" in each]
        if lost == 1 and not excused:  # one node's loss is mended in place
            assert not job.restarts
            assert job.lines("starts").total() == (options["nodes"] + 1) * options["workers"]
            holds_back = {"accumulation", "no_sync"} <= set(options["habits"])
            repeated = {line.split()[1] for line, times in job.lines("steps").items() if times > 1}
            assert len(repeated) <= 1 + options["copy_every"] + 2 * holds_back
    print(f"lost {lost} nodes, and restarted because of {job.restarts}")
