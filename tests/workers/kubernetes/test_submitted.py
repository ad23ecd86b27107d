"""Where a pod starts, and what its command does when it comes from a task file."""

import os
import subprocess

import pytest

from keelrack.events.schema import Run
from keelrack.workers.intake.sbatch.reader import read_script
from keelrack.workers.intake.skypilot import read_task
from keelrack.workers.runtime.launch import SUBMIT_DIR
from tests.support.kubernetes import environment, expand
from tests.workers.kubernetes.test_manifests import container, manifests

TEMPLATE = """\
spec:
  volumes: [{name: home, hostPath: {path: /home}}, {name: scratch, emptyDir: {}}]
  containers:
  - name: main
    volumeMounts: [{name: home, mountPath: /home}, {name: scratch, mountPath: /tmp}]
"""


@pytest.mark.parametrize("stored_in_format_2", [False, True])
def test_the_directory_of_submission_counts_only_on_lasting_storage(tmp_path, stored_in_format_2):
    (template := tmp_path / "pod.yaml").write_text(TEMPLATE)

    def directory(submitted_in, workdir=None):
        fields = {"env": {SUBMIT_DIR: submitted_in}} if stored_in_format_2 else {"submit_dir": submitted_in}
        pod = manifests(Run(image="x", workdir=workdir, **fields), template=template).pod(0, 4)
        assert environment(pod)[SUBMIT_DIR] == submitted_in
        return container(pod).get("workingDir")

    assert [directory(path) for path in ("/home/ann", "/homes/ann", "/tmp/x")] == ["/home/ann", None, None]
    assert [directory("/home/ann", path) for path in ("code", "/opt")] == ["/home/ann/code", "/opt"]


def test_a_tasks_command_works_as_a_kubelet_would_start_it():
    run = read_task("setup: echo $(echo $SKYPILOT_SETUP_NODE_RANK)\nrun: echo ran", "f").run
    second = manifests(run, nodes=2, image="x").pod(1, 4)
    env = environment(second)
    command = [expand(word, env) for word in container(second)["command"]]
    assert subprocess.check_output(command, env=env | {"PATH": os.environ["PATH"]}, text=True) == "1\nran\n"


def test_a_script_and_the_program_that_runs_it_reach_the_container_unchanged():
    run = read_script("#!/bin/bash\n#SBATCH -N2\nsrun echo $(KEELRACK_RANK) $$", "f").run
    second = manifests(run, nodes=2, image="x").pod(1, 4)
    assert tuple(expand(word, environment(second)) for word in container(second)["command"]) == run.command
