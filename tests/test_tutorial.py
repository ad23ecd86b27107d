"""Runs the commands of docs/start/tutorial.md as written, and looks for the output that the page shows."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tenacity import Retrying, stop_after_attempt, stop_after_delay, wait_fixed

PAGE = Path(__file__).resolve().parents[1] / "docs" / "start" / "tutorial.md"
STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
# A reader is slower than the services, and a test is not, so it may ask these again.
QUESTIONS = ("keelrack status", "keelrack explain", "keelrack sql")


def follow(commands, shown, **shell):
    patience = stop_after_delay(60) if commands.startswith(QUESTIONS) else stop_after_attempt(1)
    in_order = ".*".join(map(re.escape, shown.splitlines()))
    for attempt in Retrying(stop=patience, wait=wait_fixed(0.5), reraise=True):
        with attempt:
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", commands], capture_output=True, **shell)
            assert done.returncode == 0, commands + done.stderr
            assert re.search(in_order, done.stdout + done.stderr, re.DOTALL), commands + done.stdout


def test_the_tutorial(tmp_path):
    online, offline = (STEP.findall(part) for part in PAGE.read_text().split("Stop the cluster with Ctrl-C"))
    (up, _), *steps = online
    assert steps and offline
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    shell = {"cwd": tmp_path, "env": env, "text": True}

    with subprocess.Popen(["bash", "-c", f"exec {up}"], stdout=subprocess.PIPE, **shell) as cluster:
        try:
            export = next(line for line in cluster.stdout if "export KEELRACK_URL=" in line)
            env["KEELRACK_URL"] = export.partition("=")[2].strip()
            for commands, shown in steps:
                follow(commands, shown, **shell)
        finally:
            cluster.send_signal(signal.SIGINT)
            cluster.communicate()
    assert cluster.returncode == 0
    for commands, shown in offline:
        follow(commands, shown, **shell)
