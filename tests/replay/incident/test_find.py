"""`replay --find`: the first record at which conditions hold."""

import pytest

from keelrack.core.queries import views
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.rebuild import states
from keelrack.replay.stories.conditions import find, parse_condition
from tests.support.journals import save
from tests.support.storm import Storm


def test_the_record_from_which_a_job_had_no_spare(replay, incident, journal):
    said = replay(journal, "--job", "train", "--find", "No spare").stdout
    assert f"first holds at record {incident.failures[1]}" in said and "in place of" in said


@pytest.mark.parametrize(
    ("words", "failure"),
    [
        (["--find", "down"], 0),
        (["--find", "down >= 2"], 1),
        (["--find", "relocate"], 2),
        (["--find", "swap", "--find", "down>1"], 1),
        (["--job", "train", "--find", "node.failed"], 0),
        (["--rack", "{0.rack}", "--find", "no-spare"], 1),
        (["--node", "{0.nodes[2]}", "--find", "down"], 2),
        (["--find", "swap", "--since", "{0.failures[1]}"], 1),
    ],
)
def test_conditions(replay, incident, journal, words, failure):
    found = replay(journal, *(word.format(incident) for word in words), "--json").data
    assert (found["seq"], found["already"]) == (incident.failures[failure], False)


def test_a_condition_that_held_before_the_stretch_is_not_said_to_begin_in_it(replay, incident, journal):
    assert "already holds" in replay(journal, "--find", "down", "--since", incident.failures[1]).stdout


def test_nothing_found_is_told_from_a_mistyped_name(replay, journal):
    assert "At no record" in replay(journal, "--find", "down>3", code=1).stdout
    assert "no job 'trian'" in replay(journal, "--job", "trian", "--find", "waiting", code=1).stderr


def test_the_counts_that_are_kept_up_agree_with_the_status(tmp_path):
    path = save(tmp_path / "j", Storm(1).rage(250).bench.records)
    seen = [(record.seq, views.totals(after).nodes) for _, record, after in states(read_journal(path))]
    for name in ("down", "busy", "lent", "cordoned", "held", "spare"):
        most = max(nodes[name] for _, nodes in seen)
        found = find(read_journal(path), [parse_condition(f"{name}={most}", None)])
        assert found.seq == next(seq for seq, nodes in seen if nodes[name] == most), name
