"""Runs the commands of docs/start/tutorial.md as written, and looks for the output that the page shows."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from tenacity import Retrying, stop_after_attempt, stop_after_delay, wait_fixed

PAGE = Path(__file__).resolve().parents[1] / "docs" / "start" / "tutorial.md"
SIMULATED, REAL = PAGE.read_text().split("## Do it with real processes")
STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
# A reader is slower than the services, and a test is not, so it may ask these again.
QUESTIONS = ("keelrack status", "keelrack explain", "keelrack sql", "keelrack logs")


def follow(commands, shown, **shell):
    patience = stop_after_delay(60) if commands.startswith(QUESTIONS) else stop_after_attempt(1)
    in_order = ".*".join(map(re.escape, shown.splitlines()))
    for attempt in Retrying(stop=patience, wait=wait_fixed(0.5), reraise=True):
        with attempt:
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", commands], capture_output=True, **shell)
            assert done.returncode == 0, commands + done.stderr
            assert re.search(in_order, done.stdout + done.stderr, re.DOTALL), commands + done.stdout


@pytest.fixture
def shell(tmp_path):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return {"cwd": tmp_path, "env": env, "text": True}


@contextmanager
def first_terminal(up, shell):
    with subprocess.Popen(["bash", "-c", f"exec {up}"], stdout=subprocess.PIPE, **shell) as cluster:
        try:
            export = next(line for line in cluster.stdout if "export KEELRACK_URL=" in line)
            shell["env"]["KEELRACK_URL"] = export.partition("=")[2].strip()
            yield
        finally:
            cluster.send_signal(signal.SIGINT)
            cluster.communicate()
    assert cluster.returncode == 0


def test_with_simulated_workers(shell):
    online, offline = (STEP.findall(part) for part in SIMULATED.split("Stop the cluster with Ctrl-C"))
    (up, _), *steps = online
    assert steps and offline
    with first_terminal(up, shell):
        for commands, shown in steps:
            follow(commands, shown, **shell)
    for commands, shown in offline:
        follow(commands, shown, **shell)


def test_with_real_processes(shell, tmp_path):
    (up, _), *steps = STEP.findall(REAL)
    with first_terminal(up, shell):
        try:
            for commands, shown in steps:
                follow(commands, shown, **shell)
        except BaseException:  # the page's own last step has not ended them
            for noted in (*tmp_path.glob("*.agent"), *tmp_path.glob("*.rank")):
                with suppress(ProcessLookupError):
                    os.kill(int(noted.read_text()), signal.SIGKILL)
            raise
    assert sorted(noted.stem for noted in tmp_path.glob("*.rank")) == ["n1", "n2", "n3"]
