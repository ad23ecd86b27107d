"""Pipelines, arrays, task files and slice advice, as `keelrack submit` sends them to a scheduler."""

import sys

import anyio
import pytest

from keelrack.events.schema import JobSubmitted
from tests.support.agents import Site
from tests.support.command_line import rack
from tests.support.processes import PATIENCE_S

PRODUCT = "nvidia.com/gpu.product"


def submitted(keelrack):
    return {each.event.job: each.event for each in keelrack.journal() if isinstance(each.event, JobSubmitted)}


def test_a_job_comes_after_jobs_ids_and_whole_arrays(keelrack, client):
    client.send(rack("r1"))
    keelrack("submit", "--name", "prepare", "--hold")
    keelrack("submit", "--name", "sweep_up", "--hold")
    keelrack("submit", "--name", "sweep", "--array", "0-4:2,10", "--after", "prepare", "--", "train")
    keelrack("submit", "--name", "report", "--after", f"sweep,{client.job('prepare').job_id}")
    jobs = submitted(keelrack)
    assert jobs["report"].after == ("sweep_0", "sweep_2", "sweep_4", "sweep_10", "prepare")
    assert (jobs["sweep_4"].after, jobs["sweep_4"].run.env["KEELRACK_ARRAY_INDEX"]) == (("prepare",), "4")
    assert (client.job("prepare").held, client.job("sweep_0").state) == (True, "waiting")
    assert "'ghost'" in keelrack("submit", "--array", "0-9", "--after", "ghost", code=1).stderr
    assert len(submitted(keelrack)) == len(jobs) + 1  # only the first of that array was tried


def test_of_a_job_and_an_array_with_one_name_the_later_is_waited_for(keelrack, client):
    client.send(rack("r1"))
    client.submit("sweep", held=True)
    client.cancel("sweep")
    keelrack("submit", "--name", "sweep", "--array", "0,1", "--hold")
    keelrack("submit", "--name", "first", "--after", "sweep")
    client.submit("sweep", held=True)
    keelrack("submit", "--name", "second", "--after", "sweep")
    jobs = submitted(keelrack)
    assert (jobs["first"].after, jobs["second"].after) == (("sweep_0", "sweep_1"), ("sweep",))


def test_an_array_is_waited_for_and_safe_to_repeat(keelrack, client):
    client.send(rack("r1"))
    command = ("submit", "--array", "1,2", "--id", "x", "--wait", "--", "sleep", "0")
    first, second = keelrack.json(*command), keelrack.json(*command)
    assert [row["status"]["outcome"] for row in first] == ["succeeded"] * 2
    assert [(row["job"], row["outcome"]) for row in second] == [(row["job"], "duplicate") for row in first]
    keelrack("submit", "--array", "1,2", "--time-limit", "1s", "--wait", code=1)


def test_slurm_habits_are_understood_or_pointed_out(keelrack, client):
    client.send(rack("r1"))
    for name, limit in {"a": "30:00", "b": "2-12", "c": "1-00:30"}.items():
        keelrack("submit", "--name", name, "--time-limit", limit)
    remarks = keelrack("submit", "-n", 8, "--time-limit", "30s").stderr
    assert [job.time_limit_s for job in submitted(keelrack).values()] == [1800, 216_000, 88_200, 30]
    assert "not a number of tasks" in remarks
    assert "give --nodes 4" in keelrack("submit", "--gpus", 16, code=2).stderr


def test_a_task_gets_the_gpus_it_names_or_is_refused(keelrack, client):
    client.send(rack("r1", labels={PRODUCT: "NVIDIA-GB200"}))
    client.send(rack("r2", gpus_per_node=8, labels={PRODUCT: "NVIDIA-H100-80GB-HBM3"}))

    def submit(name, accelerators, *options, code=0):
        task = f"{{name: {name}, num_nodes: 2, resources: {{accelerators: {accelerators}}}, run: train}}"
        return keelrack("submit", "-", *options, input=task, code=code).stderr

    submit("second", "['B200:4', 'h100:8']")
    submit("fewer", "'GB200:2'")
    assert "--ignore gpu-type" in submit("type", "'B200:4'", code=2)
    assert "are --nodes 4" in submit("count", "'GB200:8'", code=2)
    submit("anyway", "'GB200:8'", "--nodes", 4, "--ignore", "gpu-count")
    jobs = submitted(keelrack)
    assert {name: (job.nodes, job.selector[PRODUCT]) for name, job in jobs.items()} == {
        "second": (2, "NVIDIA-H100-80GB-HBM3"),
        "fewer": (2, "NVIDIA-GB200"),
        "anyway": (4, "NVIDIA-GB200"),
    }
    assert {"CUDA_VISIBLE_DEVICES=0,1", "SKYPILOT_NUM_GPUS_PER_NODE=2"} < set(jobs["fewer"].run.command)


def test_a_refusal_names_every_reason_and_the_option_that_overrides_them(keelrack):
    script = "#!/bin/bash\n#SBATCH -J j -N 2 --reservation=r -d afternotok:x\nsrun --mpi=pmix train\n"
    assert "--ignore reservation,mpi,dependency" in keelrack("submit", "-", input=script, code=2).stderr
    keelrack("submit", "--name", "x")
    keelrack("submit", "-", "--ignore", "reservation,mpi", "--after", "x", input=script)
    assert (submitted(keelrack)["j"].nodes, submitted(keelrack)["j"].after) == (2, ("x",))


def test_degrees_of_parallelism_give_the_slice(keelrack, client):
    client.send(rack("r1", 18))
    assert "can use 16 of 18" in keelrack("submit", "-n", "a", "--tp", 8, "--ep", 32, "--pp", 4).stderr
    keelrack("submit", "-n", "b", "--tp", 2, "--nodes", 3)
    keelrack("submit", "-n", "c", "--tp", 8, "--ep", 12, "--nodes", 24, "--slice-size", 12)
    assert [(job.nodes, job.slice_size) for job in submitted(keelrack).values()] == [
        (32, 8),
        (3, 1),
        (24, 12),
    ]
    for options, message in [
        (("--ep", 128), "a rack has 72"),
        (("--ep", 32, "--pp", 4, "--nodes", 40), "a multiple of 32 nodes"),
        (("--ep", 32, "--nodes", 24, "--slice-size", 12), "a multiple of 8"),
    ]:
        assert message in keelrack("submit", *options, code=2).stderr


@pytest.mark.parametrize(
    ("options", "least", "best"),
    [(("--tp", 8, "--ep", 32, "--pp", 4), 8, 16), (("--ep", 72), 18, 18), (("--tp", 12), 3, 3)],
)
def test_capacity_takes_the_same_degrees(offline, options, least, best):
    plan = offline.json("capacity", *options)
    assert (plan["slice_size"], plan["best_slice_size"], plan["best_of_any_size"] % least) == (least, best, 0)
    assert "a rack has 36" in offline("capacity", "--ep", 64, "--rack-size", 9, code=2).stderr


def test_a_script_gets_a_variable_of_the_shell_only_when_asked_and_a_secret_never(keelrack):
    script, shell = (
        "#!/bin/bash\n#SBATCH -J j --export=TOKEN\ntrain $MODEL $TOKEN\n",
        {"MODEL": "m", "TOKEN": "t"},
    )
    assert "--env MODEL" in keelrack("submit", "-", input=script, env=shell, code=2).stderr
    keelrack("submit", "-", "--env", "MODEL", "--secret", "TOKEN", input=script, env=shell)
    run = submitted(keelrack)["j"].run
    assert (run.env["MODEL"], "TOKEN" in run.env, run.secrets) == ("m", False, ("TOKEN",))


def test_a_scripts_signal_gets_as_much_time_to_save_as_the_site_allows(keelrack):
    script = "#!/bin/bash\n#SBATCH --signal=USR1@1200\nsrun train\n"
    for most in ("60", "1h"):
        keelrack("policy", f"max_stop_grace_s={most}")
        keelrack("submit", "-", input=script)
    keelrack("submit", "-", "--stop-grace", "30m", input=script)
    runs = [job.run for job in submitted(keelrack).values()]
    assert [(run.warn_before_s, run.stop_grace_s) for run in runs] == [(1200, 60), (1200, 1200), (1200, 1800)]


@pytest.mark.parametrize(
    ("option", "value"),
    [("--slice-size", 0), ("--retries", -1), ("--warn-before", "0s"), ("--time-limit", "99999d")],
)
def test_a_value_out_of_range_is_refused_under_the_name_of_its_option(offline, option, value):
    said = offline("submit", option, value, code=2).stderr
    assert option in said and "not in the range" in said


def test_a_person_is_told_of_a_team_that_is_not_among_the_configured_ones(keelrack):
    def remarks(team):
        return keelrack("submit", "--team", team, env={"TTY_COMPATIBLE": "1"}).stderr

    assert remarks("lmm") == ""
    keelrack("team", "llm", "--quota", 8)
    assert remarks("llm") == ""
    assert "the team lmm has no quota or limits; those that have are llm" in remarks("lmm")


@pytest.mark.parametrize(
    ("command", "phrases"),
    [
        (["sh", "-c", "exit 3"], ["reported failure", "exit code 3", "`keelrack logs j`"]),
        (["no-such-program"], ["no-such-program", "tried again", "`keelrack cancel j`"]),
    ],
)
async def test_a_user_who_waits_is_told_at_once_what_went_wrong(scheduled, tmp_path, command, phrases):
    site, said = Site(scheduled, tmp_path), b""
    words = [sys.executable, "-m", "keelrack", "submit", "-n", "j", "--wait", "--url", scheduled.endpoint.url]
    try:
        await site.open(grace_s=600, r1="a")
        async with await anyio.open_process([*words, "--", *command]) as process:
            with anyio.move_on_after(PATIENCE_S):
                while not all(phrase.encode() in said for phrase in phrases):
                    said += await process.stdout.receive()
            process.terminate()
    finally:
        await site.close()
    assert [phrase for phrase in phrases if phrase.encode() not in said] == []
