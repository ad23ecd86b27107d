"""A rank's process, or a hook's, as the agent sees it.

The agent is not its parent, and keeps nothing of it in memory that a later agent would need. The keeper
holds a lock for as long as it lives, and writes down what becomes of the process. Those two tell all.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import psutil
from msgspec import Struct

from keelrack.events.errors import BadInput
from keelrack.workers.agent import keeper, logfiles
from keelrack.workers.agent.keeper import Fate, Launch
from keelrack.workers.hosting.disk import try_lock

T = TypeVar("T")

# All that a keeper may need to find its code. The agent's credentials are not among them.
_FOR_PYTHON = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


class ProcessState(Struct, frozen=True):
    """`lost` is a process that ended through no act of its own: the machine went down under it."""

    phase: Literal["absent", "starting", "running", "exited", "refused", "lost"]
    pid: int | None = None
    exit_code: int | None = None
    error: str | None = None
    running: Fate | None = None  # all that the keeper has noted, while the phase is `running`

    @property
    def alive(self) -> bool:
        return self.phase in ("starting", "running")


class KeptProcess:
    def __init__(self, folder: Path) -> None:
        self._fate_path = folder / "fate.json"
        self._lock_path = folder / "keeper.lock"
        self._child: subprocess.Popen[bytes] | None = None
        self._kill_at: float | None = None

    def start(self, launch: Launch, log: Path) -> None:
        """The keeper inherits its lock, so a starting rank never looks absent, even if the agent dies."""
        lock = try_lock(self._lock_path)
        if lock is None:
            return
        try:
            self.forget()
            with logfiles.open_for_append(log) as output:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", keeper.__name__, str(self._fate_path)],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env={name: os.environ[name] for name in _FOR_PYTHON if name in os.environ},
                    pass_fds=[lock],
                    start_new_session=True,
                )
        finally:
            os.close(lock)
        assert self._child.stdin is not None
        with suppress(BrokenPipeError), self._child.stdin as pipe:
            pipe.write(msgspec.json.encode(launch))

    def observe(self) -> ProcessState:
        kept = self._is_kept()  # first: a keeper that has let go of the lock has written all it will
        fate = self._fate()
        if fate is None:
            if kept:
                return ProcessState("starting")
            if self._child is not None:
                return ProcessState("refused", error="the rank's keeper died; its log may say why")
            return ProcessState("absent")
        if kept or _outlived_its_keeper(fate):
            if not fate.pid or (kept and fate.entering):
                return ProcessState("starting", fate.pid)
            return ProcessState("running", fate.pid, running=fate)
        if fate.error is not None:
            return ProcessState("refused", error=fate.error)
        if fate.exit_code is None or fate.stopped:
            return ProcessState("lost")
        return ProcessState("exited", exit_code=fate.exit_code)

    def stop(self, grace_s: float, warning: signal.Signals = signal.SIGTERM) -> None:
        """Ask the rank to end. Call it until the rank is no longer alive."""
        kept, fate = self._is_kept(), self._fate()
        if fate is None or fate.pid is None:
            return
        with suppress(ProcessLookupError):
            if kept:
                os.kill(fate.keeper, signal.SIGTERM)
            elif _outlived_its_keeper(fate):
                if self._kill_at is None:
                    self._kill_at = time.monotonic() + grace_s
                    os.killpg(fate.pid, warning)
                elif time.monotonic() >= self._kill_at:
                    os.killpg(fate.pid, signal.SIGKILL)

    def warn(self) -> None:
        """Have a running rank warned of its time limit."""
        if self._is_kept() and (fate := self._fate()) is not None:
            with suppress(ProcessLookupError):
                os.kill(fate.keeper, signal.SIGUSR1)

    def kill(self) -> None:
        """End the rank with no grace. Call it until the rank is no longer alive.

        The keeper first notes a stop, or the death would be taken for the job's own crash. It then sends the
        stop signal, on which the rank might begin to save. So the rank is frozen before, and killed after.
        """
        fate, kept = self._fate(), self._is_kept()
        if fate and kept:
            with suppress(psutil.Error):
                processes = psutil.Process(fate.keeper).children(recursive=True)
                keeper.signal_each(processes, signal.SIGKILL if fate.stopped else signal.SIGSTOP)
        self.stop(0, signal.SIGKILL)

    def forget(self) -> None:
        """Make a rank that has ended absent."""
        self._fate_path.unlink(missing_ok=True)
        self._child = self._kill_at = None

    def _is_kept(self) -> bool:
        lock = try_lock(self._lock_path)
        if lock is None:
            return True
        os.close(lock)
        if self._child is not None:
            self._child.wait()  # it has closed its files, so it is as good as gone
        return False

    def _fate(self) -> Fate | None:
        return read_stored(self._fate_path, Fate, "end the processes that it tells of, and remove it")


def read_stored(path: Path, kind: type[T], advice: str) -> T | None:
    """One of the agent's own files, or None if there is none. `advice` is for one that is damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise BadInput(f"{path} is damaged ({error}); {advice}") from None


def _outlived_its_keeper(fate: Fate) -> bool:
    """Whether the rank still runs though someone killed its keeper."""
    if fate.pid is None or fate.created is None or fate.exit_code is not None:
        return False
    try:
        process = psutil.Process(fate.pid)
        return abs(process.create_time() - fate.created) < 2 and keeper.is_alive(process)
    except psutil.NoSuchProcess:
        return False
