"""What the dashboard's lists say, and which words of a sentence become links."""

import pytest

from keelrack.events.schema.reports import Closure
from keelrack.workers.dashboard import jobs, nodes
from keelrack.workers.dashboard.links import Link, Linker
from keelrack.workers.dashboard.search import Search, page_of
from tests.support.incident import START_MS, Script, clock


@pytest.fixture(scope="module")
def link():
    script = Script()
    script.racks("r1", "r2", size=2)
    for job in ("a", "8", "prep", "eval", "my long job", "x.1"):
        script.at(1, "job.submitted", job=job, team="vision", held=True)
    return Linker(script.states[-1])


@pytest.mark.parametrize(
    ("sentence", "wanted"),
    [
        ("Job a saved a checkpoint after a while.", ["job a"]),
        ("Job 8 takes 8 nodes, team vision.", ["job 8", "team vision"]),
        ("Job my long job was cancelled.", ["job my long job"]),
        ("wait for, or cancel, prep, eval, x.1", ["job prep", "job eval", "job x.1"]),
        ("the prep step failed on r1-n02: x.1's fault", ["node r1-n02", "job x.1"]),
        ("it is placed on r2-n[01-02].", ["rack r2"]),
        ("Job gone failed on r9-n01 in racks r[1-99999999].", []),
    ],
)
def test_names_become_links_and_words_do_not(link, sentence, wanted):
    parts = link(sentence)
    assert [f"{part.kind} {part.name}" for part in parts if isinstance(part, Link)] == wanted
    assert "".join(part.label if isinstance(part, Link) else part for part in parts) == sentence


def test_a_list_that_has_shrunk_gives_its_last_page():
    assert page_of(range(60), 9, str)["rows"] == [str(number) for number in range(50, 60)]
    assert page_of([], 9, str)["first"] == 0


def test_an_old_run_is_told_apart_from_a_new_one_of_its_name():
    script = Script()
    old = script.at(1, "job.submitted", job="a")
    script.at(2, "job.cancelled", job="a")
    script.at(3, "job.submitted", job="a")
    states = [jobs.job_facts(script.states[-1], "a", job_id).status.state for job_id in (old.seq, None)]
    assert states == ["ended", "waiting"]


def test_a_busy_node_drains_as_maintenance_nears_and_is_then_in_it():
    def causes(second):
        script.at(second, "clock.ticked")
        return [list(found.closures) for found in nodes.find_nodes(script.states[-1], Search(""))]

    script = Script()
    script.racks("r", size=1)
    script.at(1, "job.submitted", job="a")
    script.at(2, "maintenance.planned", name="bios", node="r-n01", starts=clock(10_000), ends=clock(20_000))
    assert causes(3) == []
    assert [row["jobs"] for row in nodes.maintenance(script.states[-1], Search(""))] == [["a"]]
    assert causes(9_000) == [[Closure("draining", "maintenance bios is near", START_MS + 10_000_000)]]
    assert causes(10_000) == [[Closure("maintenance", "bios", START_MS + 20_000_000)]]
    assert causes(20_000) == []
