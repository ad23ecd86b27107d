"""`keelrack capacity`: the published figures, the reducer's agreement with them, and a journal's rate."""

from itertools import product
from math import prod
from xml.etree import ElementTree

import pytest

from keelrack.replay.capacity.model import usable_nodes
from keelrack.replay.capacity.trial import trial
from keelrack.replay.workloads.scenario import UniformFleet
from tests.support.command_line import CommandLine
from tests.support.journals import event, rack, write_lines

keelrack = CommandLine()


def test_the_published_figures_for_128_racks():
    plan = keelrack.json("capacity", "--racks", 128, "--unavailable", 0.02, "--slice-size", 16)
    usable = {row["slice_size"]: row["usable_nodes"] for row in plan["slice_sizes"]}
    assert [round(each) for each in (plan["usable_nodes"], usable[18], plan["healthy_nodes"])] == [
        2037,
        1602,
        2258,
    ]
    assert round(usable[16] / usable[9], 2) == 1.04
    assert (plan["best_slice_size"], round(plan["best_slice_size_until"], 3)) == (16, 0.033)
    assert (round(plan["rack_mtbi_days"]), round(plan["cluster_mtbi_hours"])) == (27, 5)


def test_smaller_slices_win_when_more_nodes_are_down():
    assert keelrack.json("capacity", "--unavailable", "5%")["best_slice_size"] == 8


@pytest.mark.parametrize("size", range(1, 8))
def test_the_closed_form_equals_a_count_of_every_case(size):
    cases = product((0, 1), repeat=7)
    counted = sum(prod(0.9 if up else 0.1 for up in case) * (sum(case) // size * size) for case in cases)
    assert usable_nodes(3, 7, size, 0.1) == pytest.approx(3 * counted)


def test_the_extremes():
    assert (usable_nodes(2, 18, 16, 0), usable_nodes(2, 18, 16, 1)) == (32, 0)
    assert usable_nodes(1, 4096, 1, 0.5) == pytest.approx(2048)


@pytest.mark.parametrize("size", [8, 9, 16, 18])
def test_the_reducer_places_all_that_is_possible_and_lends_the_rest(size):
    result = trial(UniformFleet(12), size, 0.08, seed=1)
    assert result.placed == result.possible < result.healthy == result.with_lending


def test_simulation_agrees_with_the_closed_form():
    plan = keelrack.json("capacity", "--racks", 8, "--unavailable", "8%", "--slice-size", 16, "--simulate")
    simulated = plan["simulated"]
    assert abs(simulated["usable_nodes"] - plan["usable_nodes"]) < 3 * simulated["standard_error"]


def test_a_journal_gives_the_fleet_and_its_failure_rate(tmp_path):
    day = 86_400
    events = [
        rack("r1", 10),
        rack("r2", 10),
        event(1 * day, "node.failed", node="r1-n0"),
        event(2 * day, "node.failed", node="r1-n0", fault="a second fault is the same outage"),
        event(4 * day, "node.recovered", node="r1-n0", fault="*"),
        event(5 * day, "node.failed", node="unknown"),
        event(9 * day, "node.failed", node="r2-n0"),
        event(10 * day, "clock.ticked"),
    ]
    plan = keelrack.json("capacity", "--journal", write_lines(tmp_path / "events.jsonl", events))
    assert (plan["racks"], plan["rack_size"], plan["unavailable"]) == (2, 10, 4 / 200)
    assert plan["node_mtbi_days"] == 196 / 2
    assert keelrack.json("capacity", "--journal", tmp_path / "events.jsonl", "--racks", 7)["nodes"] == 70


def test_the_text_and_the_chart(tmp_path):
    output = keelrack("capacity", "--chart", tmp_path / "chart.svg").stdout
    assert "2,037 of 2,304 nodes are usable in 16-node slices" in output
    texts = [each.text for each in ElementTree.parse(tmp_path / "chart.svg").iter()]
    assert {"16-node slices", "18-node slices", "Healthy nodes"} <= set(texts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--unavailable", 2], "0.02 or 2%"),
        (["--unavailable", "nan"], "not a share"),
        (["--slice-size", 19], "does not fit in a rack of 18"),
        (["--racks", 0], "--racks"),
        (["--node-mtbi-days", "nan"], "--node-mtbi-days"),
        (["--chart", "chart.png"], "must end in .svg"),
    ],
)
def test_bad_arguments(arguments, message):
    assert message in keelrack("capacity", *arguments, code=2).stderr
