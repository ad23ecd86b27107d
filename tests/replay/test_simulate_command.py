"""`keelrack simulate`, as its users run it."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.verify import verify
from tests.support.command_line import CommandLine

keelrack = CommandLine()
SMALL = ("--racks", 2, "--days", 2)


@pytest.fixture
def jobs(tmp_path):
    path = tmp_path / "jobs.csv"
    path.write_text("job_id,submission_time,duration,num_gpu\n[red]big,0,172800,64\nsmall,60,600,8\n")
    return path


def test_traces_run_to_a_journal_that_verifies(tmp_path, jobs):
    reports = [{"node_id": n, "event_time": 1 + n / 100, "event_type": "fault_start"} for n in range(8)]
    (faults := tmp_path / "faults.json").write_text(json.dumps(reports))
    journal = tmp_path / "out.jsonl.gz"
    result = keelrack.json("simulate", "--racks", 3, "--jobs", jobs, "--faults", faults, "--journal", journal)
    assert (result["succeeded"], result["faults"]) == (2, 8)
    checked = verify(read_journal(journal))
    assert (checked.passed, checked.difference) == (result["records"], None)


def test_a_sweep_shows_what_more_or_fewer_racks_do_to_a_recorded_workload(tmp_path):
    (jobs := tmp_path / "jobs.csv").write_text(
        "job_id,submission_time,duration,num_gpu\n" + "".join(f"j{n},0,3570,64\n" for n in range(4))
    )
    journal = tmp_path / "past.jsonl"
    keelrack("simulate", "--racks", 2, "--jobs", jobs, "--journal", journal)
    result = keelrack.json("simulate", "--recorded", journal, "--add-racks", "-1..2")
    # Each job has a rack for an hour, so they wait 0 + 1 + 2 + 3 hours on one rack, and 1 + 1 on two.
    waits = [(run["racks"], run["figures"]["wait_mean_s"] * 4 / 3600) for run in result["runs"]]
    assert waits == [(1, 6), (2, 2), (3, 1), (4, 0)]
    assert result["runs"][1]["figures"] == result["recorded"]
    assert "+4" in keelrack("simulate", "--recorded", journal, "--add-racks", 4).stdout
    for options, message in [
        (("--racks", 4), "--add-racks"),
        (("--add-racks", "four"), "not a number"),
        (("--add-racks", "1..9999"), "over 12 runs"),
        (("--add-racks", -2), "rack"),
    ]:
        assert message in keelrack("simulate", "--recorded", journal, *options, code=2).stderr


def test_a_seed_gives_the_same_journal_in_any_process(tmp_path):
    def journal(hash_seed, seed):
        command = [
            "simulate",
            *SMALL,
            "--seed",
            seed,
            "--journal",
            tmp_path / "out.jsonl",
            "--compare",
            "--json",
        ]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output(
            [sys.executable, "-m", "keelrack", *map(str, command)], env=environment
        )
        return (tmp_path / "out.jsonl").read_bytes(), printed

    assert journal("1", 5) == journal("2", 5) != journal("1", 6)


def test_a_setting_is_shown_beside_the_defaults_and_the_models(jobs):
    options = ("--racks", 1, "--jobs", jobs, "--compare", "--set", "spares=0", "--price", 2)
    rules = keelrack.json("simulate", *options)["rules"]
    assert list(rules) == ["keelrack", "defaults", "naive", "kueue", "slurm", "slurm-fair"]
    assert rules["keelrack"]["wait_max_s"] == 0 < rules["defaults"]["wait_max_s"]
    assert rules["slurm"]["cost_held"] == pytest.approx(2 * rules["slurm"]["gpu_hours_held"])

    text = " ".join(keelrack("simulate", *options).stdout.split())
    for words in (
        "Set: spares=0",
        "Models of those rules",
        "14.4% slower is an input",
        "GPU-hours",
        "Racks 8",
    ):
        assert words in text


def test_runs_are_averaged():
    each = [keelrack.json("simulate", *SMALL, "--seed", seed)["jobs"] for seed in (4, 5)]
    assert keelrack.json("simulate", *SMALL, "--seed", 4, "--runs", 2)["jobs"] == sum(each) / 2


def test_synthetic_jobs_fit_other_rack_sizes():
    result = keelrack.json("simulate", "--racks", 8, "--rack-size", 9, "--gpus-per-node", 8, "--days", 2)
    assert result["succeeded"] == result["jobs"]
    assert result["rack_scale_wait_mean_s"] is not None


def test_a_job_that_can_never_run_is_named(jobs):
    result = keelrack("simulate", "--racks", 1, "--rack-size", 4, "--jobs", jobs)
    assert "'[red]big', of 16 nodes: the racks could never hold it" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "spare=1"], "spares"),
        (["--set", "spares=-1"], "spares"),
        (["--jobs", "absent.csv"], "absent.csv: cannot be read"),
        (["--jobs", "jobs.csv", "--days", 3], "do not go with --jobs"),
        (["--jobs", "jobs.csv", "--journal", "./jobs.csv"], "would overwrite"),
        (["--journal", "no/such/folder.jsonl"], "cannot be written"),
        (["--journal", "out.jsonl", "--runs", 2], "records one run"),
        (["--racks", 30_000], "over the limit"),
        (["--load", "nan"], "--load"),
    ],
)
def test_bad_arguments(arguments, message, jobs, monkeypatch):
    monkeypatch.chdir(jobs.parent)
    assert message in keelrack("simulate", *arguments, code=2).stderr
    assert [path.name for path in jobs.parent.iterdir()] == ["jobs.csv"]


def test_public_traces_run_to_their_end(shared, tmp_path):
    with tarfile.open(shared / "data/microsoft-itp/raw-traces.tar.gz") as archive:
        (jobs := tmp_path / "jobs.csv").write_bytes(archive.extractfile("cluster01.csv").read())
    faults = shared / "data/infinitehbd/fault_trace.json"
    result = keelrack.json("simulate", "--racks", 4, "--jobs", jobs, "--faults", faults)
    assert result["succeeded"] == len(jobs.read_text().splitlines()) - 1
    assert result["faults"] > 0 == result["alarms"]
