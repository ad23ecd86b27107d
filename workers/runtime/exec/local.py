"""Runs a session's command as a process of this machine, with pipes or a terminal."""

import os
import termios
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal

import anyio
import psutil

from keelrack.events.errors import KeelrackError
from keelrack.workers.runtime.exec.holder import Session
from keelrack.workers.runtime.exec.protocol import PIECE_BYTES

_MARK = "KEELRACK_EXEC"
_LOOK_S = 0.5
# The shell enters the directory as the user, and a file server that hangs then stops only it. The leader
# of a session that opens a terminal makes it its own, so that Ctrl-C and job control work.
_ENTER = '[ -z "$1" ] || exec <>"$1" >&0 2>&0; cd -- "$2" && shift 2 && exec "$@"'


async def run_locally(
    session: Session,
    argv: Sequence[str],
    env: Mapping[str, str],
    workdir: str,
    identity: Mapping[str, Any],
    rank_runs: Callable[[], bool],
) -> int:
    """`identity` has Popen's `user`, `group` and `extra_groups`, or nothing.

    Whatever the command has started ends with it, and it ends once `rank_runs` says no.
    """
    request = session.request
    env = {**env, _MARK: request.session, **({"TERM": request.term} if request.size else {})}
    outputs: dict[Literal["stdout", "stderr"], int]
    with ExitStack() as files:
        with ExitStack() as handed_over:

            def ends(ours: int, theirs: int) -> tuple[int, int]:
                handed_over.callback(os.close, theirs)
                files.callback(os.close, ours)
                os.set_blocking(ours, False)
                if identity:  # or it could not open its terminal, or /dev/stdout
                    os.fchown(theirs, identity["user"], -1)
                return ours, theirs

            if request.size:
                ours, theirs = ends(*os.openpty())
                termios.tcsetwinsize(ours, (request.size.rows, request.size.columns))
                inlet, outputs, standard = ours, {"stdout": ours}, (theirs,) * 3
            else:
                pipes = ends(*reversed(os.pipe())), ends(*os.pipe()), ends(*os.pipe())
                (inlet, out, err), standard = zip(*pipes, strict=True)
                outputs = {"stdout": out, "stderr": err}
            terminal = os.ttyname(standard[0]) if request.size else ""
            process = await anyio.open_process(
                ["/bin/sh", "-c", _ENTER, "keelrack", terminal, workdir, *argv],
                stdin=standard[0],
                stdout=standard[1],
                stderr=standard[2],
                env=env,
                start_new_session=True,
                **identity,
            )
        async with anyio.create_task_group() as feeding:
            feeding.start_soon(_feed, session, inlet)
            async with anyio.create_task_group() as reading:
                for stream, descriptor in outputs.items():
                    reading.start_soon(_pass_on, session, stream, descriptor)
                try:
                    while process.returncode is None and rank_runs():
                        with anyio.move_on_after(_LOOK_S):
                            await process.wait()
                    code = process.returncode
                finally:
                    with anyio.CancelScope(shield=True):
                        await anyio.to_thread.run_sync(_end_all, process.pid, request.session)
                        await process.wait()
            feeding.cancel_scope.cancel()
    if code is None:
        raise KeelrackError(f"rank {request.rank} of job {request.job!r} has ended, and the command with it")
    return code if code >= 0 else 128 - code


async def _feed(session: Session, inlet: int) -> None:
    async for each in session.input:
        with suppress(OSError, termios.error):  # the command may have closed its input
            if each.size:
                termios.tcsetwinsize(inlet, (each.size.rows, each.size.columns))
            rest = each.data
            while rest:
                await anyio.wait_writable(inlet)
                with suppress(BlockingIOError):
                    rest = rest[os.write(inlet, rest) :]
        if each.last and not session.request.size:
            with open(os.devnull, "wb") as nothing:  # noqa: ASYNC230 (it never blocks)
                os.dup2(nothing.fileno(), inlet, inheritable=False)  # the pipe closes, and its number stays
            return


async def _pass_on(session: Session, stream: Literal["stdout", "stderr"], descriptor: int) -> None:
    with suppress(OSError):  # a terminal ends with an error
        while True:
            await anyio.wait_readable(descriptor)
            with suppress(BlockingIOError):
                if not (data := os.read(descriptor, PIECE_BYTES)):
                    return
                await session.send(stream, data)


def _end_all(leader: int, mark: str) -> None:
    """A daemon leaves the session, but keeps the variable."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader or process.environ().get(_MARK) == mark:
                process.kill()
