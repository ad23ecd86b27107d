"""The parent of one rank: a small process that outlives agents, so that the rank's exit code is never lost.

It reads a `Launch` from standard input, which keeps secrets off the disk and out of argv. SIGTERM
asks it to stop the rank, by the signal and the deadline in the stop file. It exits only once every process
that the rank started has gone.
"""

import ctypes
import math
import os
import pwd
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec import Struct, structs

from keelrack.events.schema import Run
from keelrack.workers.agent.relay import Relay
from keelrack.workers.agent.signs import Signs
from keelrack.workers.hosting.disk import write_atomically
from keelrack.workers.runtime.launch import submit_directory, working_directory
from keelrack.workers.runtime.progress import OutputProgress
from keelrack.workers.runtime.stopping import StopRequest

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05


class Launch(Struct, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    env: dict[str, str]
    workdir: str | None
    user: str | None
    stop_grace_s: float
    log_bytes: int
    run: Run = Run()


class Fate(Struct, frozen=True, kw_only=True):
    """What became of the rank, as far as its keeper knows. A negative `exit_code` is a signal."""

    keeper: int
    pid: int | None = None
    created: float | None = None  # tells the rank from a later process with its id
    error: str | None = None  # why it could not start
    exit_code: int | None = None
    stopped: bool = False


class _Keeper:
    def __init__(self, launch: Launch, path: Path) -> None:
        self._launch, self._path = launch, path
        self._fate = Fate(keeper=os.getpid())
        self._stop_by = math.inf
        self._relay = Relay(sys.stdout.fileno(), launch.log_bytes, self._watch_output)
        self._signs, self._progress = Signs(path.parent), OutputProgress(launch.run)

    def run(self) -> None:
        try:
            rank = self._spawn()
        except (OSError, ValueError, KeyError) as error:
            reason = f"cannot start {self._launch.argv[0]!r}: {error}"
            self._note(error=reason)
            print(f"keelrack: {reason}", flush=True)
            return
        # Blocked only now, as the rank would inherit the mask. No agent signals before it reads the pid.
        awaited = {signal.SIGTERM, signal.SIGCHLD}
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        self._relay.start()  # its thread inherits the mask, and so takes none of these signals
        try:
            self._note(pid=rank.pid, created=psutil.Process(rank.pid).create_time())
            while self._reap() and self._fate.exit_code is None and not self._fate.stopped:
                if signal.sigwait(awaited) == signal.SIGTERM:
                    self._note(stopped=True)
        finally:
            self._end_all(rank.pid)
            self._relay.finish()
            self._note()
        if (code := self._fate.exit_code) and not self._fate.stopped:
            ending = f"exited with {code}" if code > 0 else f"was ended by signal {-code}"
            print(f"keelrack: the rank {ending}", flush=True)

    def _spawn(self) -> subprocess.Popen[bytes]:
        if sys.platform == "linux":
            # Orphans become ours. torchrun gives each worker a session of its own, outside the group.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # A shell starts an agent in the background with these ignored, and the rank would inherit that.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        identity: dict[str, Any] = {}
        if self._launch.user is not None:
            account = pwd.getpwnam(self._launch.user)
            groups = os.getgrouplist(account.pw_name, account.pw_gid)
            identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
            os.fchown(self._relay.inlet, account.pw_uid, account.pw_gid)  # or it could not open /dev/stdout
        return subprocess.Popen(
            self._launch.argv,
            env=self._launch.env,
            cwd=self._workdir(),
            stdin=subprocess.DEVNULL,
            stdout=self._relay.inlet,
            stderr=self._relay.inlet,
            start_new_session=True,
            **identity,
        )

    def _workdir(self) -> str | None:
        """Looked up here and not in the agent, which a file server that hangs must not stop."""
        run = self._launch.run
        workdir = working_directory(run, os.path.isdir) or self._launch.workdir
        if workdir is None and (missing := submit_directory(run)):
            print(f"keelrack: this node has no {missing}, so the rank runs in the agent's directory")
            sys.stdout.flush()
        return workdir

    def _watch_output(self, output: bytes) -> None:
        if self._progress.shown_by(output):
            with suppress(OSError):
                os.utime(self._signs.heartbeat)

    def _requested_deadline(self) -> float:
        """The stop file's deadline on the monotonic clock, or infinity while there is no such file.

        It is worked out once, so that a step of the wall clock does not cut the grace period short.
        """
        if self._stop_by == math.inf:
            with suppress(OSError, msgspec.DecodeError):
                request = msgspec.json.decode(self._signs.stop.read_bytes(), type=StopRequest)
                self._stop_by = time.monotonic() + request.deadline - time.time()
        return self._stop_by

    def _reap(self) -> bool:
        """Collect the dead, and say whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._fate.pid and self._fate.exit_code is None:
                self._fate = structs.replace(self._fate, exit_code=os.waitstatus_to_exitcode(status))

    def _end_all(self, group: int) -> None:
        """The grace period is the whole tree's: a shell dies at once, while its child may be saving."""
        deadline = time.monotonic() + self._launch.stop_grace_s
        warning = signal.Signals[f"SIG{self._launch.run.stop_signal}" if self._fate.stopped else "SIGTERM"]
        _signal_group(group, warning)
        warned: set[int] = set()
        while self._reap() and time.monotonic() < min(deadline, self._requested_deadline()):
            for orphan in psutil.Process().children():  # a process with a living parent hears it from there
                with suppress(ProcessLookupError):
                    if orphan.pid not in warned and os.getpgid(orphan.pid) != group:
                        warned.add(orphan.pid)
                        os.kill(orphan.pid, warning)
            time.sleep(_POLL_S)
        _signal_group(group, signal.SIGKILL)
        while self._reap():
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(_POLL_S)

    def _note(self, **changes: Any) -> None:
        self._fate = structs.replace(self._fate, **changes)
        write_atomically(self._path, msgspec.json.encode(self._fate))


def _signal_group(group: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


if __name__ == "__main__":
    # Empty if the agent died before writing. Nothing has started then, and its successor tries again.
    if request := sys.stdin.buffer.read():
        _Keeper(msgspec.json.decode(request, type=Launch), Path(sys.argv[1])).run()
