"""Measures what HotSwap's copies cost in time and memory, for two models of which one is ten times the other.

Two workers stand for two nodes and share a model under FSDP, so that every byte of their state has to travel.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from keelrack.events.schema import Place, Slice
from keelrack.replay.bench.figures import Figure
from keelrack.workers.bench.nodes import Nodes, python
from keelrack.workers.bench.trial import JOB_ENV, free_ports, own_environment, require_torch
from keelrack.workers.runtime import launch

_LAYERS = (1, 10)
_TOKENS = 4096  # a worker's batch; the least that a GPU is commonly given
_AIM_PERCENT = 5


async def measure(quick: bool) -> list[Figure]:
    require_torch()
    figures: list[Figure] = []
    for layers in _LAYERS:
        with tempfile.TemporaryDirectory(prefix="keelrack-bench-") as scratch:
            figures += _figures(await _run(Path(scratch), layers, *((128, 1) if quick else (_TOKENS, 7))))
    return figures


async def _run(folder: Path, *arguments: int) -> dict[str, float]:
    job = Place(job="bench", generation=1, reason="", slices=(Slice(rack="r1", nodes=("n1", "n2")),))
    members = launch.members_of(job, ["127.0.0.1"] * 2, free_ports(1)[0])
    (file := folder / "members.json").write_bytes(launch.members_file(members))
    env = own_environment() | JOB_ENV | {launch.JOB_KEY: launch.new_job_key()}
    nodes, argv = Nodes(folder), python("keelrack.torch.trial.copy_cost", *map(str, arguments))
    with ExitStack() as stack:
        for member in members.members:
            own = launch.rank_environment(members, member.rank, env=env, gpus=(), members_path=str(file))
            stack.enter_context(nodes.running(member.node, argv, own))
        found = await nodes.until(
            "the figures", lambda: [each for each in nodes.lines if each.text[:1] == "{"]
        )
    return dict(json.loads(found[0].text))


def _figures(found: dict[str, float]) -> Iterator[Figure]:
    model = f"{found['parameters'] / 1e6:.1f} million parameters"
    yield Figure(f"{model}: a worker's state", found["state"] / 2**20, "MiB")
    yield Figure(f"{model}: host memory for copies", found["memory"] / 2**20, "MiB")
    yield Figure(f"{model}: a step without a copy", found["step_s"] * 1e3, "ms")
    yield Figure(f"{model}: a step with a copy", found["copied_step_s"] * 1e3, "ms")
    yield Figure(f"{model}: the pause for the snapshot", found["pause_s"] * 1e3, "ms")
    yield Figure(f"{model}: a whole copy", found["cost_s"] * 1e3, "ms")
    share = found["cost_s"] / min(found["step_s"], found["copied_step_s"])  # noise must not flatter it
    yield Figure(f"{model}: its share of a step", share * 100, "%", _AIM_PERCENT)
