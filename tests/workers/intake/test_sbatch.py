"""sbatch scripts: what is read from them, what is refused, and what they do when bash runs them."""

from pathlib import Path

import pytest

from keelrack.events import decode_event, encode
from keelrack.events.errors import BadInput
from keelrack.events.schema import JobSubmitted
from keelrack.events.times import slurm_seconds
from keelrack.workers.intake.sbatch.reader import read_script
from keelrack.workers.intake.task import Accelerator


def script(options, body="srun train"):
    return "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in options.split("\n")) + body + "\n"


def read(options, body="srun train", **more):
    return read_script(script(options, body), "job.sbatch", **more)


def test_the_lines_with_a_meaning_are_read_and_the_rest_are_named():
    task = read(
        "-N 4 --gres=gpu:h100:4  # a remark\n-t 1-12\n--segment 2\n-J 'my job' -Allm\n--array=0-3%2\n"
        "--requeue --dependency=afterok:a:b,afterany:c,12 -x n[08-09],login\n--signal=SIGUSR1@90\n"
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
    assert (task.run.warn_signal, task.run.warn_before_s, task.run.stop_grace_s) == ("USR1", 90, 90)
    assert task.run.env == {"A": "1", "B": "2", "SLURM_JOB_ACCOUNT": "llm"}
    assert [each.split(" (")[0] for each in task.ignored] == ["--mem", "line 13"]
    assert task.obstacles == ()


def test_times_are_read_as_slurm_reads_them():
    times = {"30": 1800, "30:10": 1810, "2:00:05": 7205, "1-2": 93_600, "1-2:30": 95_400, "1-0:0:9": 86_409}
    assert {text: slurm_seconds(text) for text in times} == times
    assert "time_limit_s" not in read("--time=0").fields


@pytest.mark.parametrize(
    ("options", "nodes", "gpus"),
    [
        ("--nodes=2 --gpus=4", 2, 2),
        ("--nodes=2-2 --gpus-per-node=a100:4 --ntasks-per-node=4", 2, 4),
        ("-n 8 --tasks-per-node=4 --gpus-per-task=1", 2, 4),
        ("-N2 -n3 --gpus-per-task=2", 2, 4),
        ("--gpus=8 --gpus-per-node=4", 2, 4),
        ("--gres=gpu", 1, 1),
        ("--gres=gpu:4 --gpus-per-node=4", 1, 4),
        ("--gres=lscratch:10,gpu:v100", 1, 1),
        ("--nodes=3 --nodes=2 --ntasks-per-no=2", 2, None),
    ],
)
def test_sizes(options, nodes, gpus):
    task = read(options)
    assert (task.nodes, task.gpus_per_node, task.obstacles) == (nodes, gpus, ())


def test_a_singleton_waits_in_a_group_of_its_name():
    task = read("-J chain --dependency=singleton")
    assert (task.name, task.fields["group"], task.fields["max_running"]) == (None, "chain", 1)


def test_pyxis_options_become_the_jobs_image_and_mounts():
    run = read("--container-image='nvcr.io#nvidia/pytorch:25.01' --container-mounts=/a:/b:ro,/c").run
    assert (run.image, run.mounts) == ("nvcr.io/nvidia/pytorch:25.01", ("/a:/b:ro", "/c"))


def test_the_command_line_overrides_the_script():
    task = read_script(script("-N 2 -J a"), "job.sbatch", options={"nodes": "3", "test-only": ""})
    assert (task.nodes, task.name, task.dry_run) == (3, "a", True)


def test_sbatchs_variables_override_the_script_and_give_way_to_the_command_line():
    shell = {"SBATCH_TIMELIMIT": "5", "SBATCH_ACCOUNT": "env", "SBATCH_ARRAY_INX": "1-2", "SBATCH_NODES": "9"}
    shell |= {"SBATCH_EXCLUSIVE": "0", "SBATCH_GPUS_PER_NODE": "2", "SBATCH_JOB_NAME": ""}
    task = read_script(script("-N 2 -t 60 -A script -J a"), "f", shell=shell, options={"account": "typed"})
    assert (task.fields["time_limit_s"], task.fields["team"], task.array) == (300, "typed", "1-2")
    assert (task.nodes, task.gpus_per_node, task.exclusive, task.name) == (2, 2, False, "a")


def test_a_variable_that_cannot_be_honoured_is_named():
    (obstacle,) = read("-N 1", shell={"SBATCH_RESERVATION": "r"}).obstacles
    assert obstacle.part == "reservation" and "$SBATCH_RESERVATION" in obstacle.reason
    with pytest.raises(BadInput, match="SBATCH_TIMELIMIT: --time: '2h'"):
        read("-N 1", shell={"SBATCH_TIMELIMIT": "2h"})


def test_gres_and_gpus_per_node_must_agree():
    assert read("--gres=gpu:h100:4 --gpus-per-node=4").accelerators == (Accelerator("h100", 4),)
    for options in ("--gres=gpu:2 --gpus-per-node=4", "--gres=gpu:h100:4 --gpus-per-node=a100:4"):
        assert [each.part for each in read(options).obstacles] == ["gres"]
    (obstacle,) = read("--gpus-per-node=4", shell={"SBATCH_GRES": "gpu:1"}).obstacles
    assert "$SBATCH_GRES" in obstacle.reason


def test_a_script_of_the_stated_size_leaves_room_for_the_program_that_runs_it():
    job = JobSubmitted(job="j", run=read("-N 1", "x" * (40 * 1024 - 30)).run)
    assert decode_event(encode(job)) == job


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (script("--nodes=$N"), "line 2: --nodes: .*no variables"),
        (script("--time=2h"), "line 2: --time: '2h' is not a time"),
        (script("--nodes = 2"), "line 2: '2' is not an option"),
        (script("-N 2 --gpus 3"), "evenly"),
        (script("--signal=KILL"), "the signals are"),
        (script("-N 1\nhetjob"), "line 3: .*submit each part"),
        (script("-J 'open"), "left open"),
        (script("-N 1", "x" * 41 * 1024), "40 KiB"),
    ],
)
def test_a_bad_script(text, message):
    with pytest.raises(BadInput, match=message):
        read_script(text, "job.sbatch")


@pytest.mark.parametrize(
    ("options", "body", "parts"),
    [
        ("-N 2", "rm -rf out\nfor i in 1 2; do srun -N1 a >out & done; scontrol requeue 1", []),
        ("-N 2", "mpirun a", ["mpi"]),
        ("-N 1", "mpirun a\n# srun --mpi=pmix a", []),
        ("-N 1", "srun --mpi=pmix a", ["mpi"]),
        ("-N 1", "a ${MODEL:-small} $HOME", ["environment"]),
        ("-N 1", "MODEL=${MODEL:-small}; a $MODEL", ["environment"]),
        ("-N 1", "MODEL=x; a $MODEL", []),
        ("-N 1-4 -d afternotok:a", "a", ["nodes", "dependency"]),
        (
            "-C h100 --qos=high --reservation=r --licenses=x",
            "a",
            ["constraint", "qos", "reservation", "licenses"],
        ),
        ("--qos=normal --mail-type=END --signal=B:USR1@60", "a", []),
    ],
)
def test_what_needs_more_of_slurm_is_an_obstacle(options, body, parts):
    task = read(options, body, shell={"MODEL": "large", "HOME": "/home"})
    assert [obstacle.part for obstacle in task.obstacles] == parts


def test_the_example_in_the_manual_is_accepted():
    page = (Path(__file__).parents[3] / "docs/jobs/scripts.md").read_text()
    task = read_script(page[page.index("#!/bin/bash") :].split("```")[0], "example")
    assert (task.nodes, task.gpus_per_node, task.obstacles, task.ignored) == (16, 4, (), ())


@pytest.mark.parametrize("option", ["container=/bundle", "container-name=c", "container-save=x.sqsh"])
def test_a_container_that_cannot_be_had_is_refused_and_not_left_out(option):
    assert [each.part for each in read(f"--{option}").obstacles] == [option.partition("=")[0]]
    assert read(f"--{option}", ignore=["container"]).obstacles == ()


def test_a_script_that_counts_on_running_on_every_node_is_refused():
    with pytest.raises(BadInput, match="first node only"):
        read("-N 2", "# no srun\ntorchrun train.py", ignore=["srun"])
    assert read("-N 2", "srun a; srun b", ignore=["srun"]).nodes == 2
