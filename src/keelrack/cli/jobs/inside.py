"""`keelrack exec`: a command inside a running job."""

import asyncio
import os
import signal
import sys
import termios
import threading
import tty
import uuid
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress

import click

from keelrack.cli.common.cluster import call, cluster_command
from keelrack.cli.common.completion import complete_jobs
from keelrack.cli.jobs.naming import look_up
from keelrack.events.client import AsyncClient
from keelrack.events.errors import BadInput, KeelrackError
from keelrack.events.schema.reports import JobStatus
from keelrack.events.words import node_list
from keelrack.workers.runtime.exec.caller import run_inside
from keelrack.workers.runtime.exec.protocol import PIECE_BYTES, ExecReply, Open, TerminalSize, Write
from keelrack.workers.runtime.launch import nodes_of


@cluster_command(json=False)
@click.argument("job", shell_complete=complete_jobs)
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--rank", type=click.IntRange(min=0), default=0, show_default=True, help="Beside which rank.")
def exec(job: str, command: tuple[str, ...], rank: int) -> None:
    """Run a command inside a running job, as its user and with its variables, directory and image.

    It gets this command's input, and a terminal if this has one. Its exit code is passed on.

    \b
      keelrack exec train --rank 1 -- nvidia-smi
      keelrack exec notebook -- bash
    """
    interactive = os.isatty(0) and os.isatty(1)

    async def work(client: AsyncClient) -> int:
        run = await _placed_run(client, job)
        if rank >= len(nodes := nodes_of(run.slices)):
            raise BadInput(f"job {run.job!r} has no rank {rank}; its last is {len(nodes) - 1}")
        request = Open(
            session=uuid.uuid4().hex,
            job=run.job,
            job_id=run.job_id,
            rank=rank,
            command=command,
            size=_size() if interactive else None,
            term=os.environ.get("TERM", "dumb"),
        )
        with _raw_terminal() if interactive else ExitStack():
            return await run_inside(client.connection, nodes[rank], request, _input(request), _show)

    raise SystemExit(call(work))


async def _placed_run(client: AsyncClient, word: str) -> JobStatus:
    runs, group = await look_up(client, word)
    if not runs:
        raise KeelrackError(f"no job is called {word!r}")
    if not group and runs[0].state == "starting":  # as it is just after `submit`
        runs = [await client.wait(runs[0].job_id, "running")]
    placed = [run for run in runs if run.state != "ended" and run.slices]
    if len(placed) > 1:
        raise BadInput(f"{word!r} is a group; name one of {node_list(run.job for run in placed)}")
    if not placed:
        why = "none of its jobs runs" if group else f"it is {runs[0].state}"
        raise KeelrackError(f"nothing can be run inside {word!r}, since {why}")
    return placed[0]


async def _input(request: Open) -> AsyncIterator[Write]:
    """A thread reads it, since an event loop cannot wait for a file."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[Write](2)

    def read() -> None:
        with suppress(RuntimeError, CancelledError):  # the command has ended, and the loop with it
            data = b"to come"
            while data:
                try:
                    data = os.read(0, PIECE_BYTES)
                except OSError:
                    data = b""
                piece = Write(session=request.session, number=0, data=data, last=not data)
                asyncio.run_coroutine_threadsafe(queue.put(piece), loop).result()

    def resize() -> None:
        with suppress(asyncio.QueueFull):
            queue.put_nowait(Write(session=request.session, number=0, size=_size()))

    threading.Thread(target=read, daemon=True).start()
    if request.size:
        loop.add_signal_handler(signal.SIGWINCH, resize)
    while True:
        yield await queue.get()


async def _show(answer: ExecReply) -> None:
    """In a thread, so that the command is kept alive while a pager holds up its output."""

    def write() -> None:
        for stream, data in (sys.stdout.buffer, answer.stdout), (sys.stderr.buffer, answer.stderr):
            stream.write(data)
            stream.flush()

    await asyncio.to_thread(write)


def _size() -> TerminalSize:
    return TerminalSize(*termios.tcgetwinsize(1))


@contextmanager
def _raw_terminal() -> Iterator[None]:
    """Every key goes to the command's own terminal, Ctrl-C too."""
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
