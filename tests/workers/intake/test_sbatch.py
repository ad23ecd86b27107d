"""sbatch scripts: what is read from them, what is refused, and what they do when bash runs them."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from keelrack.events.errors import BadInput
from keelrack.events.schema import Place, Slice
from keelrack.events.times import slurm_seconds
from keelrack.workers.intake.sbatch.reader import read_script
from keelrack.workers.intake.task import Accelerator
from keelrack.workers.runtime.launch import RankFiles, launch_environment, members_of


def script(options, body="srun train"):
    return "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in options.split("\n")) + body + "\n"


def read(options, body="srun train", **more):
    return read_script(script(options, body), "job.sbatch", **more)


def start(task, folder, rank):
    layout = (Slice("r", tuple(f"n{n}" for n in range(task.nodes))),)
    place = Place(job="j", job_id=7, attempt=1, generation=1, reason="", slices=layout, run=task.run)
    members = members_of(place, [f"n{n}.test" for n in range(task.nodes)])
    files = RankFiles(members="", stop="", checkpoint="", heartbeat="", stall="", restart="")
    env = launch_environment(place, members, rank, gpus=range(4), files=files, grace_s=1)
    env |= {"PATH": os.environ["PATH"], "TMPDIR": str(folder), "HOME": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    # As a rank's keeper does it: a suite that was started in the background has SIGINT ignored.
    session = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    return subprocess.Popen(task.run.command, env=env, cwd=folder, text=True, **session, **pipes)


def run(task, folder):
    """Each node's exit code, and its lines in order of the alphabet."""
    ranks = [start(task, folder, rank) for rank in range(task.nodes)]
    outputs = [sorted(rank.communicate(timeout=120)[0].splitlines()) for rank in ranks]
    return [(rank.returncode, lines) for rank, lines in zip(ranks, outputs, strict=True)]


def test_the_lines_with_a_meaning_are_read_and_the_rest_are_named():
    task = read(
        "-N 4 --gres=gpu:h100:4  # a remark\n-t 1-12\n--segment 2\n-J 'my job' -Allm\n--array=0-3%2\n"
        "--requeue --dependency=afterok:a:b,singleton,afterany:c,12 -x n[08-09],login\n--signal=SIGUSR1@90\n"
        "--mem=0 -o %j.out\n--export=ALL,A=1,B\n-H",
        "srun train\n#SBATCH --nodes=9",
        shell={"B": "2"},
    )
    assert (task.name, task.nodes, task.array) == ("my job", 4, "0-3%2")
    assert task.accelerators == (Accelerator("h100", 4),)
    assert task.fields == {
        "time_limit_s": 129_600,
        "slice_size": 2,
        "team": "llm",
        "after": ("a", "b"),
        "after_any": ("c", "12"),
        "exclude": ("n08", "n09", "login"),
        "held": True,
        "recovery": "restart",
    }
    assert (task.run.stop_signal, task.run.stop_grace_s) == ("USR1", 90)
    assert task.run.env == {"A": "1", "B": "2", "SLURM_JOB_ACCOUNT": "llm"}
    assert [each.split(" (")[0] for each in task.ignored] == ["--mem", "--output", "line 13"]
    assert task.obstacles == ()


def test_times_are_read_as_slurm_reads_them():
    times = {"30": 1800, "30:10": 1810, "2:00:05": 7205, "1-2": 93_600, "1-2:30": 95_400, "1-0:0:9": 86_409}
    assert {text: slurm_seconds(text) for text in times} == times
    assert "time_limit_s" not in read("--time=0").fields


@pytest.mark.parametrize(
    ("options", "nodes", "gpus", "tasks"),
    [
        ("--nodes=2 --gpus=4", 2, 2, None),
        ("--nodes=2-2 --gpus-per-node=a100:4 --ntasks-per-node=4", 2, 4, "4"),
        ("-n 8 --tasks-per-node=4 --gpus-per-task=1", 2, 4, "4"),
        ("-N2 -n4 --gpus-per-task=2", 2, 4, "2"),
        ("--gpus=8 --gpus-per-node=4", 2, 4, None),
        ("--gres=gpu", 1, 1, None),
        ("--gres=lscratch:10,gpu:v100", 1, 1, None),
        ("--node=3 --nodes=2 --ntasks-per-no=2", 2, None, "2"),
    ],
)
def test_sizes(options, nodes, gpus, tasks):
    task = read(options)
    assert (task.nodes, task.gpus_per_node, task.run.env.get("SLURM_NTASKS_PER_NODE")) == (nodes, gpus, tasks)


def test_a_script_for_larger_nodes_runs_on_more_of_ours_when_told_to(tmp_path):
    options, body = "-N 1 -n 1 --gpus-per-task=8", "srun printenv CUDA_VISIBLE_DEVICES"
    assert run(read(options, body, nodes=2, ignore=["gpu-count"]), tmp_path) == [(0, ["0,1,2,3"])] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (script("--nodes=$N"), "line 2: --nodes: .*no variables"),
        (script("--time=2h"), "line 2: --time: '2h' is not a time"),
        (script("--nodes = 2"), "line 2: '2' is not an option"),
        (script("-N 2 -n 3"), "evenly"),
        (script("-N 2 --gpus 3"), "evenly"),
        (script("--signal=KILL"), "the signals are"),
        (script("-N 1\nhetjob"), "line 3: .*submit each part"),
        (script("-J 'open"), "left open"),
        ("#!/usr/bin/env python3\n#SBATCH -N 1\n", "is for python3"),
    ],
)
def test_a_bad_script(text, message):
    with pytest.raises(BadInput, match=message):
        read_script(text, "job.sbatch")


@pytest.mark.parametrize(
    ("options", "body", "parts"),
    [
        ("-N 2", "python train.py", ["srun"]),
        ("-N 2", "srun a\nsrun b", ["srun"]),
        ("-N 2", "for i in 1 2; do srun a; done", ["srun"]),
        ("-N 2", "srun -N1 a", ["srun"]),
        ("-N 2", "mpirun a", ["mpi"]),
        ("-N 2", "srun --mpi=pmix --container-image=x a", ["mpi", "container"]),
        ("-N 2", "rm -rf out\nsrun a", ["preamble"]),
        ("-N 2", "PORT=$(python free_port.py)\nsrun a $PORT", ["preamble"]),
        ("-N 2", "OUT=run-$(date +%s)\nsrun a $OUT", ["varying"]),
        ("-N 2", "export PORT=$(expr $RANDOM + 1)\nsrun a", ["varying"]),
        ("-N 2", "export PORT=$$\nsrun a", ["varying"]),
        ("-N 2", 'T=$(date +%s)\necho "at $(date), $T"\ndate\n# srun b\nsrun a\npython report.py $T', []),
        ("-N 2", "cat <<END >config\nx\nEND\nsrun a", ["preamble"]),
        ("-N 2", "srun a >out 2>&1", ["output"]),
        ("-N 2", "srun a 2>&1 | tee out", ["output"]),
        ("-N 2", "cd x >/dev/null && srun a 2>>err | tee -a out\necho >done", []),
        ("-N 1", "cp a $SLURM_TMPDIR/", ["variables"]),
        ("-N 1", "echo $SLURM_X; a ${SLURM_TMPDIR:-/tmp} $SLURM_ARRAY_JOB_ID $SLURM_PROCID", []),
        ("-N 1", "python prepare.py\nsrun a\nsrun b", []),
        ("-N 1", "srun a &\nsrun b &\nwait", ["steps"]),
        ("-N 1", "a; sbatch $0; scontrol requeue 1", ["sbatch", "scontrol"]),
        ("-N 1", "a ${MODEL:-small} $HOME", ["environment"]),
        ("-N 1", "MODEL=x; a $MODEL", []),
        ("-N 1-4 -d afternotok:a --no-requeue", "a", ["no-requeue", "nodes", "dependency"]),
        ("--signal=B:USR1@60", "a", ["signal"]),
    ],
)
def test_what_needs_more_of_slurm_is_an_obstacle(options, body, parts):
    task = read(options, body, shell={"MODEL": "large", "HOME": "/home"})
    assert [obstacle.part for obstacle in task.obstacles] == parts


def test_every_node_agrees_on_the_rendezvous_and_only_the_first_runs_the_rest(tmp_path):
    body = """
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
ip=$(srun --nodes=1 --ntasks=1 -w "${nodes[0]}" hostname --ip-address)
export MEET="$ip $(hostname) ${#nodes[@]} $1"
OPTIONS="--kill-on-bad-exit=1 -ul --cpu_bind none"
export DRAW=$RANDOM
srun $OPTIONS sh -c 'echo $DRAW >draw.$SLURM_NODEID
  echo $SLURM_PROCID/$SLURM_NTASKS $SLURM_NODEID $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $MEET' | cat
echo after $SLURM_JOB_ID"""
    task = read("-N 2 --ntasks-per-node=2 --gpus-per-task=2", body, arguments=["$(x)"])
    assert task.obstacles == ()
    meet = "n0.test n0.test 2 $(x)"
    assert run(task, tmp_path) == [
        (0, [f"0/4 0 0 0,1 {meet}", f"1/4 0 1 2,3 {meet}", "after 7"]),
        (0, [f"2/4 1 0 0,1 {meet}", f"3/4 1 1 2,3 {meet}"]),
    ]
    first, second = tmp_path.iterdir()  # and the stand-ins are gone
    assert first.read_text() == second.read_text()


def test_a_failing_task_ends_its_neighbours_and_gives_the_node_its_code(tmp_path):
    task = read("-N 2 -n 4", "srun sh -c '[ $SLURM_LOCALID = 1 ] && exit 127; exec sleep 600'")
    assert [code for code, _ in run(task, tmp_path)] == [127, 127]


def test_an_option_that_comes_out_of_a_variable_is_refused_when_the_script_runs(tmp_path):
    body = "X='--mpi=pmix'\nsrun $X echo ran"
    refusal = (1, ["keelrack: srun --mpi=pmix has no counterpart here"])
    assert run(read("-N 2", body), tmp_path) == [refusal, refusal]
    assert run(read("-N 2", body, ignore=["mpi"]), tmp_path) == [(0, ["ran"]), (0, ["ran"])]


def test_a_second_step_is_refused_unless_every_node_is_to_run_the_whole_script(tmp_path):
    body = "step() { srun echo $1; }\nstep a\nstep b"
    assert run(read("-N 2", body), tmp_path)[0][0] == 1
    assert run(read("-N 2", body, ignore=["srun"]), tmp_path) == [(0, ["a", "b"])] * 2


def test_the_example_in_the_manual_is_accepted():
    page = (Path(__file__).parents[3] / "docs/task-files.md").read_text()
    task = read_script(page[page.index("#!/bin/bash") :].split("```")[0], "example")
    assert (task.nodes, task.gpus_per_node, task.obstacles, task.ignored) == (16, 4, (), ())


@pytest.mark.parametrize("name", ["TERM", "INT", "USR1"])
def test_the_script_outlasts_a_task_that_is_saving(tmp_path, name):
    saver = f"trap 'sleep 0.5; touch saved; exit' {name}; touch up; while :; do sleep 0.05; done"
    rank = start(read(f"--signal={name}", f'srun bash -c "{saver}"'), tmp_path, 0)
    try:
        while not (tmp_path / "up").exists():
            assert rank.poll() is None
            time.sleep(0.02)
        os.killpg(rank.pid, signal.Signals[f"SIG{name}"])
        rank.wait(120)
        assert (tmp_path / "saved").exists()
    finally:
        if rank.poll() is None:
            os.killpg(rank.pid, signal.SIGKILL)
        rank.communicate()
