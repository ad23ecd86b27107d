"""The thin commands of Slurm, by hand and under real submitit."""

import os
import sys
from functools import partial

import anyio
import pytest

from tests.cli.test_lists_and_changes import live
from tests.cli.test_submit import submitted
from tests.support.agents import Site
from tests.support.command_line import CommandLine, rack

SWEEP = """
import os, submitit

executor = submitit.AutoExecutor(folder="logs")
assert executor.cluster == "slurm"
executor.update_parameters(timeout_min=10, gpus_per_node=1, slurm_array_parallelism=2)
jobs = executor.map_array(pow, [2, 3, 4], [2, 2, 2])
single = executor.submit(lambda: (submitit.JobEnvironment().job_id, os.environ["SLURM_JOB_NAME"]))
assert [job.result() for job in jobs] == [4, 9, 16]
assert single.result() == (single.job_id, "submitit")
executor.update_parameters(slurm_additional_parameters={"hold": True})
held = executor.map_array(abs, [1, 2])
held[0].cancel()
print([job.watcher.get_state(job.job_id, "force") for job in held])
"""


@pytest.fixture
def slurm(keelrack):
    return lambda *words, **options: keelrack("slurm", *words, **options).stdout


def test_jobs_of_one_name_are_submitted_listed_and_cancelled_by_slurms_ids(keelrack, client, slurm):
    client.send(rack("r1"))
    script = "#!/bin/bash\n#SBATCH -J train --hold -N 2\necho $1\n"
    first = slurm("sbatch", input=script).removeprefix("Submitted batch job ").strip()
    array = slurm(
        "sbatch", "--parsable", "-a", "1,2", "-N1", f"--dependency=afterok:{first}", input=script
    ).strip()
    last = slurm("sbatch", "--parsable", "-d", f"afterany:{array}", "--wrap", "echo done").strip()
    jobs = list(submitted(keelrack).values())
    assert [(job.nodes, job.after) for job in jobs[:2]] == [(2, ()), (1, (jobs[0].job,))]
    assert jobs[3].after_any == (jobs[1].job, jobs[2].job)
    assert slurm("squeue", "--me", "-h", "-n", "train", "-o", "%i %j %t").splitlines() == [
        f"{each} train PD" for each in (first, f"{array}_1", f"{array}_2")
    ]
    assert slurm("scancel", f"{array}_2") == ""
    assert slurm("sacct", "-P", "-o", "JobID,State%20", "-j", f"{array},999", "-j", last).splitlines() == [
        "JobID|State",
        f"{array}_1|PENDING",
        f"{array}_2|CANCELLED",
        f"{last}|PENDING",
    ]
    client.submit("theirs", user="not-me", held=True)
    slurm("scancel", "--state", "PD")
    assert [client.wait(job.job).outcome for job in jobs[:3]] == ["cancelled"] * 3
    assert "theirs" in live(client)


def test_a_singleton_waits_for_every_earlier_job_of_its_name_and_user(keelrack, client, slurm):
    client.send(rack("r1"))
    client.submit("train", user="not-me", held=True)
    for options in ("-H -J train", "-H -J other", "-H -J train -a 1,2", "-J train -d singleton"):
        slurm("sbatch", *options.split(), "--wrap", "true")
    _, plain, _, *array, singleton = submitted(keelrack).values()
    assert sorted(singleton.after_any) == sorted(job.job for job in (plain, *array))
    assert client.job(singleton.job).state == "waiting"
    for job in (plain, *array):
        client.cancel(job.job)
    assert client.job(singleton.job).slices


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["scancel"], 2, "give an id"),
        (["scancel", "99"], 1, "Invalid job id"),
        (["scancel", "1", "--signal", "USR1"], 2, "No such option"),
        (["squeue", "-o", "%Z"], 2, "no '%Z'"),
        (["sacct", "-o", "MaxRSS"], 2, "no field"),
        (["sacct", "-j", "train"], 2, "not a job's id"),
        (["sbatch", os.devnull], 2, "script is empty"),
        (["sbatch", "--reservation=x", "--wrap", "true"], 2, "--ignore reservation"),
    ],
)
def test_what_cannot_be_done_is_refused(keelrack, words, code, message):
    assert message in keelrack("slurm", *words, code=code).stderr


def test_installing_replaces_no_other_program(offline, tmp_path):
    (tmp_path / "squeue").write_text("the real one")
    assert "another program" in offline("slurm", "install", tmp_path, code=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["squeue"]


async def test_submitit_runs_a_sweep(scheduled, tmp_path):
    site, url = Site(scheduled, tmp_path), scheduled.endpoint.url
    await anyio.to_thread.run_sync(partial(CommandLine(url), "slurm", "install", tmp_path / "bin"))
    env = os.environ | {"KEELRACK_URL": url, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    try:
        await site.open(grace_s=600, r1="a")
        with anyio.fail_after(200):
            done = await anyio.run_process([sys.executable, "-c", SWEEP], cwd=tmp_path, env=env, check=False)
    finally:
        await site.close()
    assert done.stdout == b"['CANCELLED', 'PENDING']\n", done.stderr.decode()
