"""`keelrack demo --torch` and `keelrack bench recovery` run and report. Their times are not judged here."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import KEELRACK

pytestmark = pytest.mark.timeout(900)


def output_of(*args):
    return json.loads(subprocess.check_output([*KEELRACK, *args, "--json"]))


def test_the_demo_resumes_where_the_node_froze(pytorch):
    assert output_of("demo", "--torch")["resumed_at_step"] >= 20


def test_the_benchmark_of_copies_measures_two_sizes(pytorch):
    figures = output_of("bench", "copies", "--quick")
    small, large = (each["value"] for each in figures if each["name"].endswith("a worker's state"))
    assert large == pytest.approx(10 * small, rel=0.01)


def test_the_benchmark_splits_each_recovery_into_phases(pytorch):
    figures = {each["name"]: each["value"] for each in output_of("bench", "recovery", "--quick")}
    for mode in ("hot", "hot, cold spare", "restart", "slice"):
        phases = [figures[f"{mode}: {phase}"] for phase in ("detection", "decision", "start", "rejoin")]
        assert min(phases) >= 0
        assert sum(phases) == pytest.approx(figures[f"{mode}: freeze to next step"])
    assert figures["hot: work lost"] <= 1  # a busy machine may freeze the node while a copy is on its way
    assert figures["torchrun alone: freeze to next step"] > 0


@pytest.mark.parametrize("args", [("demo", "--torch"), ("bench", "recovery"), ("bench", "copies")])
def test_without_pytorch_they_say_how_to_install_it(args):
    program = "import sys; sys.modules['torch'] = None; from keelrack.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, *args], capture_output=True, text=True)
    assert done.returncode == 1 and "pip install '.[torch]'" in done.stderr
