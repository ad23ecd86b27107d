import json
import re
import subprocess
import sys

import pytest

from keelrack.events.schema import BaseCommand, Place, type_of
from keelrack.replay.journal.files import read_journal
from tests.support.processes import Processes, free_port


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """One run, with KEELRACK_URL naming a server that is not there."""
    with Processes(tmp_path_factory.mktemp("demo")) as processes:
        processes.env["KEELRACK_URL"] = f"nats://127.0.0.1:{free_port()}"
        processes.printed = processes.run("demo", "--dir", "out").stdout
        processes.journal = processes.directory / "out/journal.jsonl"
        yield processes


def commands(journal):
    records = read_journal(journal).records
    return [
        (record.seq, each) for record in records for each in record.decisions if isinstance(each, BaseCommand)
    ]


def test_it_tells_exactly_what_the_journal_holds(demo):
    issued = commands(demo.journal)
    told = re.findall(r"record (\d+): (\w+) ([\w-]+)", demo.printed)
    assert told == [(str(seq), type_of(command), command.job) for seq, command in issued]
    assert {kind for _, kind, _ in told} == {"place", "swap", "relocate", "defrag"}
    first = issued[0][1]
    assert isinstance(first, Place)
    assert [len(part.nodes) for part in first.slices] == [16] * 8


def test_the_database_has_the_whole_journal(demo):
    counted = demo.run("sql", "SELECT count(*) AS n FROM events", "--db", "out/capacity.duckdb", "--json")
    records = len(list(read_journal(demo.journal).records))
    assert json.loads(counted.stdout) == [{"n": records}]
    assert f"Verified {records} records" in demo.printed


def test_an_independent_referee_accepts_the_journal(demo, shared):
    subprocess.run([sys.executable, shared / "acceptance/referee.py", demo.journal], check=True)


def test_it_replaces_its_own_files(demo):
    result = json.loads(demo.run("demo", "--dir", "out", "--json").stdout)
    assert sum(result["commands"].values()) == len(commands(demo.journal))


def test_it_replaces_nobody_elses(offline, tmp_path):
    (tmp_path / "journal.jsonl").write_text(mine := '{"type": "clock.ticked"}\n')
    assert "another --dir" in offline("demo", "--dir", tmp_path, code=2).stderr
    assert (tmp_path / "journal.jsonl").read_text() == mine
