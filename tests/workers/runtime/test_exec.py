"""`keelrack exec` as a real process, against a holder that runs commands as an agent does."""

import os
import select
import subprocess
import termios
import time
from functools import partial

import psutil
import pytest
from anyio.to_thread import run_sync

from keelrack.events.client import AsyncClient
from keelrack.events.schema import CommandSucceeded, RackRegistered
from keelrack.workers.runtime.exec import protocol
from keelrack.workers.runtime.exec.holder import serve_exec
from keelrack.workers.runtime.exec.local import run_locally
from tests.support.processes import KEELRACK, PATIENCE_S
from tests.support.services import background, eventually


@pytest.fixture
async def start(scheduled, tmp_path):
    """Starts `keelrack exec` for ann's job, whose rank runs until the file `ended` appears."""

    async def runner(session):
        session.require_owner("ann")
        env = {"PATH": os.environ["PATH"], "RANK": str(session.request.rank)}
        runs = lambda: not (tmp_path / "ended").exists()  # noqa: E731
        return await run_locally(session, session.request.command, env, str(tmp_path), {}, runs)

    def start(script, *options, owner="ann", **streams):
        argv = [*KEELRACK, "exec", "j", *options, "--", "sh", "-c", script]
        env = os.environ | {"KEELRACK_URL": scheduled.endpoint.url, "KEELRACK_OWNER": owner}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(argv, env=env, **pipes | streams))
        return started[-1]

    started = []
    async with AsyncClient.over(scheduled) as client, background(serve_exec, scheduled, "n1", runner):
        await client.send(RackRegistered(rack="r1", nodes=("n1",)))
        await client.submit("j", user="ann")
        await client.send(CommandSucceeded(job="j", generation=(await client.job("j")).generation))
        yield start
    for process in started:
        process.kill()
        process.communicate()


async def finish(process, data=b""):
    return (*await run_sync(partial(process.communicate, data, PATIENCE_S)), process.returncode)


async def pid_in(file):
    return int(await eventually(lambda: file.exists() and file.read_text().strip()))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_input_output_and_the_exit_code_pass_through_whole(start, tmp_path):
    data = os.urandom(3_000_000)
    done = await finish(start("cat; echo $RANK $PWD >&2; exit 7"), data)
    assert done == (data, f"0 {tmp_path}\n".encode(), 7)
    assert await finish(start("kill -TERM $$"), data) == (b"", b"", 143)


async def test_only_the_owner_gets_in_and_only_to_a_rank_that_there_is(start, tmp_path):
    _, said, code = await finish(start("touch in", owner="bo"))
    assert (b"does not belong to 'bo'" in said, code, (tmp_path / "in").exists()) == (True, 1, False)
    assert b"its last is 0" in (await finish(start("true", "--rank", "1")))[1]


async def test_nothing_outlives_the_command_its_rank_or_its_caller(start, tmp_path, monkeypatch):
    await finish(
        start("setsid sh -c 'echo $$ > daemon; exec sleep 600' & until [ -s daemon ]; do sleep 0.1; done")
    )
    await eventually(partial(is_gone, await pid_in(tmp_path / "daemon")))

    caller = start("echo $$ > abandoned; exec sleep 600")
    pid = await pid_in(tmp_path / "abandoned")
    caller.kill()
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "SILENCE_S", 0)
        await eventually(partial(is_gone, pid))

    caller = start("echo $$ > late; exec sleep 600")
    pid = await pid_in(tmp_path / "late")
    (tmp_path / "ended").touch()
    assert (b"has ended" in (await finish(caller))[1], is_gone(pid)) == (True, True)


async def test_a_terminal_has_its_size_and_takes_ctrl_c(start):
    keyboard, terminal = os.openpty()
    termios.tcsetwinsize(keyboard, (33, 99))
    before = termios.tcgetattr(terminal)

    def read_until(text):
        seen, until = b"", time.monotonic() + PATIENCE_S
        while text not in seen:
            assert select.select([keyboard], [], [], max(until - time.monotonic(), 0))[0], seen
            seen += os.read(keyboard, 4096)

    script = "trap 'echo interrupted; exit 3' INT; stty size; while sleep 0.1; do :; done"
    caller = start(script, stdin=terminal, stdout=terminal)
    await run_sync(read_until, b"33 99")
    os.write(keyboard, b"\x03")
    await run_sync(read_until, b"interrupted")
    assert (await run_sync(caller.wait, PATIENCE_S), termios.tcgetattr(terminal)) == (3, before)
    os.close(keyboard)
    os.close(terminal)
