"""Follows the incident of docs/history/replay.md as a newcomer would, and checks what the page promises."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from urllib.parse import parse_qsl, urldefrag

import httpx
import pytest

from tests.core.test_transcripts import answered

PAGE = Path(__file__).resolve().parents[3] / "docs" / "history" / "replay.md"

pytestmark = pytest.mark.timeout(900)


class Shell:
    """Variables carry over from one block of commands to the next."""

    def __init__(self, directory):
        self.directory = directory
        self.env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(self, block):
        script = f"set -aeu -o pipefail\n{block}\nenv -0 > .variables"
        done = subprocess.run(
            ["bash", "-c", script], cwd=self.directory, env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, block + done.stderr
        variables = (self.directory / ".variables").read_text().rstrip("\0").split("\0")
        self.env = dict(each.split("=", 1) for each in variables)
        return done.stdout

    def start(self, block):
        argv = ["bash", "-c", f"exec {block}"]
        return subprocess.Popen(argv, cwd=self.directory, env=self.env, stdout=subprocess.PIPE, text=True)


@pytest.fixture(params=["synthetic", "real"])
def workload(request, tmp_path):
    if request.param == "real":
        data = request.getfixturevalue("shared") / "data"
        with tarfile.open(data / "microsoft-itp" / "raw-traces.tar.gz") as archive:
            first_weeks = archive.extractfile("cluster04.csv").readlines()[:3_000]
        (tmp_path / "cluster04.csv").write_bytes(b"".join(first_weeks))
        shutil.copy(data / "infinitehbd" / "fault_trace.json", tmp_path)
    return request.param


def test_the_walkthrough(workload, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text().partition("## Moments")[0], re.DOTALL)
    synthetic, real, find, keep, job_story, node_story, status, changes, *blocks = blocks
    search, serve, compare, what_if, cut, share = blocks
    shell = Shell(tmp_path)
    shell.run(real if workload == "real" else synthetic)

    top = shell.run(find).splitlines()[2].split()
    shell.run(keep)
    seq, node, job = (shell.env[name] for name in ("SEQ", "NODE", "JOB"))
    assert (
        top[0].replace(",", "") == seq and node in top and job in top and float(top[-1].replace(",", "")) > 0
    )

    failure = rf" {seq} ! Node {re.escape(node)} failed .*under .*{re.escape(job)}"
    remedy = rf"-> Job {re.escape(job)} (takes .* in place of|moves from|cannot be repaired and is requeued)"
    assert re.search(rf"{failure}(?s:.*){remedy}", shell.run(job_story))
    assert re.search(failure, shell.run(node_story).splitlines()[0])
    assert f"up to record {seq}." in (text := shell.run(status)) and "X down" in text
    assert re.search(rf"^{re.escape(node)} .*{re.escape(job)}.* down", shell.run(changes), re.MULTILINE)

    assert re.search(r"first holds at record \d+\.\n.* Node \S+ failed", shell.run(search))

    with shell.start(serve) as server:
        try:
            url, fragment = urldefrag(server.stdout.readline().split()[-1])
            assert dict(parse_qsl(fragment)) == {"at": seq, "node": node}
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                assert "<title>Keelrack</title>" in client.get("").text
                facts = client.get("data/facts", params={"at": seq, "kind": "node", "name": node}).json()
                assert facts["nodes"][0]["state"] == "down"
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0

    assert "differ for 1 of 1 job" in shell.run(compare)
    table = shell.run(what_if)
    assert "reproduces every recorded command" in table and "remedy" in table
    for row in ("Swaps", "Requeues", "Time lost per fault", "Wait, mean"):
        assert re.search(rf"^{row}( +\S+){{2}} *$", table, re.MULTILINE), table
    case = shell.run(cut)
    assert answered(case) == case and len(case.splitlines()) < 60 and "> node.failed" in case
    assert re.search(r"Verified [\d,]+ records", shell.run(share))
