"""`keelrack exec` as a real process, through an executor and a real API server."""

import os
import subprocess
import termios
from functools import partial

import pytest
from anyio.to_thread import run_sync

from keelrack.events.schema import Run
from keelrack.workers.runtime.exec import protocol
from tests.support.kubernetes import node_of
from tests.support.processes import KEELRACK, PATIENCE_S
from tests.support.services import eventually


@pytest.fixture
async def start(site, kubelets):
    def start(script, *words, owner="ann", **streams):
        argv = [*KEELRACK, "exec", "train", "--rank", "1", "--", "sh", "-c", script, *words]
        env = os.environ | {"KEELRACK_URL": site.endpoint.url, "KEELRACK_OWNER": owner, "TERM": "vt100"}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(argv, env=env, **pipes | streams))
        return started[-1]

    started = []
    kubelets.add_rack("a", 2)
    async with site.executor(), site.executor():
        await site.submit("train", 2, run=Run(image="x", command=("sleep", "600")), user="ann")
        await site.job_becomes("train", "running")
        yield start
    for process in started:
        process.kill()
        process.communicate()


async def finish(process, data=None):
    return (*await run_sync(partial(process.communicate, data, PATIENCE_S)), process.returncode)


async def test_the_owners_command_runs_once_in_the_ranks_pod_with_its_streams_and_exit_code(
    start, kube, kubelets
):
    pod = kubelets.of(kube.ranks("train")[1])
    _, errors, code = await finish(start("true", owner="bo"))
    assert code and b"does not belong to 'bo'" in errors and not pod.commands

    data, word = bytes(range(256)) * 4096, "a b&c=$(HOME) é"
    process = start('echo >>runs; cat; echo "$KEELRACK_RANK $0" >&2; exit 7', word)
    assert await finish(process, data) == (data, f"1 {word}\n".encode(), 7)
    assert (pod.root / "runs").read_text() == "\n"

    kubelets.silent.add(node_of(pod.manifest))
    _, errors, code = await finish(start("true"))
    assert code and b"the node is down" in errors


async def test_a_command_gets_a_terminal_and_ends_when_its_caller_does(start, kube, kubelets, monkeypatch):
    pod = kubelets.of(kube.ranks("train")[1])
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    script = 'read -r line; echo "$line $TERM $(stty size)" >seen; exec sleep 600'
    process = start(script, stdin=theirs, stdout=theirs)
    try:
        await eventually(lambda: pod.commands and termios.tcgetattr(ours)[3] & termios.ICANON == 0)
        os.write(ours, b"typed\n")
        seen = pod.root / "seen"
        assert await eventually(lambda: seen.exists() and seen.read_text()) == "typed vt100 31 97\n"
        process.kill()
        monkeypatch.setattr(protocol, "SILENCE_S", 0)
        await eventually(lambda: pod.commands[0].poll() is not None)
        assert pod.process.poll() is None
    finally:
        os.close(ours)
        os.close(theirs)
