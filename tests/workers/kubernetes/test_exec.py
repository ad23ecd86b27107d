"""`keelrack exec` as a real process, through an executor and a real API server."""

import os
import subprocess
import termios
from functools import partial

import pytest
from anyio.to_thread import run_sync

from keelrack.events.schema import Run
from keelrack.workers.kubernetes import exec_server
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

    data, word = bytes(range(256)) * 4096, "a b&c=$(HOME) `id` 'é\nЁ\" \\"
    process = start('echo >>runs; cat; echo "$KEELRACK_RANK $0" >&2; exit 7', word)
    assert await finish(process, data) == (data, f"1 {word}\n".encode(), 7)
    assert (pod.root / "runs").read_text() == "\n"
    assert await finish(start("true"), data) == (b"", b"", 0)

    # The command finds no trace of the shell that outlives it, and a signal to both does not end that.
    script = 'echo "$KEELRACK_SCRIPT"; grep -c "$0" /proc/$PPID/cmdline; kill $PPID; exit 3'
    assert await finish(start(script, "train.py")) == (b"\n0\n", b"", 3)

    kubelets.silent.add(node_of(pod.manifest))
    _, errors, code = await finish(start("true"))
    assert code and b"the node is down" in errors


async def test_a_command_that_leaves_input_unread_loses_no_output_and_gains_none(start, monkeypatch):
    monkeypatch.setattr(exec_server, "_PING_S", 0.01)
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:  # noqa: ASYNC220
        process = start("head -c 3000000; printf 'end\\036' >&2; kill -s KILL $$", stdin=endless.stdout)
        assert await finish(process) == (b"y\n" * 1_500_000, b"end\x1e", 137)

    ours, theirs = os.openpty()
    try:
        process = start("read -r line; exit 5", stdin=theirs, stdout=theirs)
        await eventually(lambda: termios.tcgetattr(ours)[3] & termios.ICANON == 0)
        os.write(ours, b"typed\n" * 100)
        assert (await finish(process))[1:] == (b"", 5)
    finally:
        os.close(ours)
        os.close(theirs)


def test_the_sign_of_a_commands_end_is_found_wherever_a_message_ends():
    sign, output = b"\x1esession", b"a\x1eses\x1e"
    whole = output + sign + b"007"
    for cut in range(len(whole) + 1):
        first, held = exec_server.split_at_sign(whole[:cut], sign)
        second, held = exec_server.split_at_sign(held + whole[cut:], sign)
        assert (first + second, held) == (output, sign + b"007")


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
