import os
import subprocess

import pytest

from keelrack.events.errors import BadInput
from keelrack.workers.intake.skypilot import read_task

TASK = """\
name: pretrain
num_nodes: 16
resources:
  accelerators: GB200:4
  priority: 100
  image_id: docker:example/train:1
  cloud: kubernetes
envs: {MODEL: small, VERSION: 1.10, MASK: 010, RESUME: no, EMPTY: ""}
secrets: {TOKEN: hunter2}
setup: pip install .
run: |
  echo "$SKYPILOT_NODE_RANK"
"""


def test_a_task():
    task = read_task(TASK, "f", {"env": {"MODEL": "large"}})
    assert (task.name, task.nodes, task.gpus_per_node, task.priority) == ("pretrain", 16, 4, 100)
    assert task.run.command[-1].endswith('echo "$SKYPILOT_NODE_RANK"\n')
    assert task.run.env == {"MODEL": "large", "VERSION": "1.10", "MASK": "010", "RESUME": "no", "EMPTY": ""}
    assert (task.run.image, task.run.secrets) == ("example/train:1", ("TOKEN",))


def test_what_is_ignored_is_named_and_a_secrets_value_goes_nowhere():
    task = read_task(TASK, "f")
    for part in ("resources.cloud", "values in secrets"):
        assert any(part in each for each in task.ignored)
    assert "hunter2" not in repr(task)


@pytest.mark.parametrize(
    ("resources", "gpus"),
    [
        ("accelerators: H100", 1),
        ("gpus: H100:8", 8),
        ("accelerators: {H100: 2}", 2),
        ("accelerators: ['A100:2', 'V100:4']", 2),
        ("accelerators: {'A100:2', 'V100:4'}", 2),
        ("accelerators: L4:0.5", 1),
        ("any_of: [{accelerators: 'B200:8'}, {accelerators: 'H100:4'}]", 8),
        ("cpus: 4", None),
    ],
)
def test_accelerators(resources, gpus):
    assert read_task(f"resources:\n  {resources}", "f").gpus_per_node == gpus


def test_anchors_and_merges():
    assert read_task("x: &base {A: '1', B: '2'}\nenvs: {<<: *base, B: '3'}", "f").run.env == {
        "A": "1",
        "B": "3",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a SkyPilot task"),
        ("kind: Pod", "not a SkyPilot task"),
        ("run: a\n---\nrun: b", "pipeline"),
        ("num_nodes: many", "num_nodes"),
        ("run: a\nrun: b", "line 2: .*given twice"),
        ("envs: {KEY: }", "--env KEY=VALUE"),
        ("resources: {accelerators: 'H100:x'}", "accelerators must be"),
        ("resources: {accelerators: 4}", "accelerators must be"),
        ("resources: {priority: high}", "resources.priority"),
        ("run: [a", "line 1: not valid YAML"),
    ],
)
def test_a_bad_task(text, message):
    with pytest.raises(BadInput, match=message):
        read_task(text, "f")


def test_recovery_spot_and_workdir_are_honoured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    resources = "{any_of: [{use_spot: true}, {use_spot: true}], job_recovery: {max_restarts_on_errors: 3}}"
    task = read_task(f"workdir: code/$V\nenvs: {{V: v2}}\nresources: {resources}", "f")
    assert task.fields == {"recovery": "restart", "retries": 3, "preemptible": True}
    assert (task.run.workdir, task.ignored, task.obstacles) == (str(tmp_path / "code/v2"), (), ())
    assert read_task("resources: {any_of: [{use_spot: true}, {use_spot: false}]}", "f").fields == {}


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("file_mounts: {/data: s3://bucket}\nservice: {replicas: 2}", ["file_mounts", "service"]),
        ("file_mounts:\nrun: a", []),
        ("workdir: {url: 'https://example.org/a.git'}", ["workdir"]),
        ("resources: {job_recovery: {recover_on_exit_codes: [3]}}", ["recover_on_exit_codes"]),
        ("run: cd ~/sky_workdir", ["sky_workdir"]),
        ("num_nodes: 2\nrun: mpirun a", ["ssh"]),
        ("num_nodes: 2\nworkdir: .\nsetup: uv venv", ["shared-workdir"]),
        ("run: a $SKY_NODE_RANK", ["variables"]),
        ("run: a ${SKYPILOT_NODE_RANK} ${SKYPILOT_USER:-me}", []),
        ("num_nodes: 1\nrun: mpirun a", []),
        ("num_nodes: 2\nrun: ray start --address a", ["ray"]),
        ("num_nodes: 2\nrun: ray start --address a --block", []),
    ],
)
def test_what_would_change_the_result_is_an_obstacle(text, parts):
    assert [obstacle.part for obstacle in read_task(text, "f").obstacles] == parts


def test_run_has_a_shell_of_its_own_and_starts_only_after_a_good_setup():
    def outcome(setup):
        command = read_task(f"setup: '{setup}'\nrun: echo run $LEFT $#", "f").run.command
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout

    assert outcome("export LEFT=1; echo setup; exit 0") == (0, "setup\nrun 0\n")
    assert outcome("exit 4") == (4, "")


def test_nodes_that_each_fetch_code_do_so_in_directories_of_their_own(tmp_path):
    setup = "git() { mkdir code; }; git clone somewhere"
    command = read_task(f"num_nodes: 2\nsetup: {setup}\nrun: cd code", "f").run.command
    for _ in range(2):
        subprocess.run(command, cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)}, check=True)
    assert len(list(tmp_path.glob("*/code"))) == 2


def test_a_pipeline_of_one_task_is_that_task():
    assert read_task(f"name: nightly\n---\n{TASK}", "f", {}) == read_task(TASK, "f", {})
    assert read_task("name: nightly\n---\nrun: a\n", "f", {}).name == "nightly"
