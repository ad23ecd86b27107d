"""The parent of one rank: a small process that outlives agents, so that the rank's exit code is never lost.

It reads a `Launch` from standard input, which keeps secrets off the disk and out of argv. SIGTERM
asks it to stop the rank, by the signal and the deadline in the stop file, and SIGUSR1 to warn the rank of its
time limit. It exits only once every process that the rank started has gone.
"""

import ctypes
import math
import os
import pwd
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec import Struct, structs

from keelrack.events.schema import Run
from keelrack.workers.agent import accounts, containers
from keelrack.workers.agent.rank_folder import RankFolder
from keelrack.workers.agent.relay import Relay
from keelrack.workers.hosting.disk import write_atomically
from keelrack.workers.runtime.launch import submit_directory, working_directory
from keelrack.workers.runtime.progress import OutputProgress
from keelrack.workers.runtime.stopping import StopRequest
from keelrack.workers.runtime.supervisor import exit_words

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
_LAST_WORDS_BYTES = 400


class Launch(Struct, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    env: dict[str, str]
    user: str | None
    starts_at_home: bool = False  # and not in the agent's directory, if the job has none here
    container: containers.Container | None = None
    stop_grace_s: float
    log_bytes: int
    run: Run = Run()


class Directories(Struct, frozen=True):
    """The directory in which the rank was started. One in an image also has mounts, and a directory there."""

    outside: str
    inside: str | None = None
    mounts: tuple[str, ...] = ()


def command_line(
    launch: Launch, directories: Directories, pid_file: str
) -> tuple[Sequence[str], dict[str, str]]:
    """What to run in `directories.outside`, and with which variables."""
    if launch.container is None:
        return launch.argv, launch.env
    container = structs.replace(launch.container, mounts=directories.mounts)
    return containers.inside(container, launch.argv, launch.env, directories.inside, pid_file)


class Fate(Struct, frozen=True, kw_only=True):
    """What became of the rank, as far as its keeper knows. A negative `exit_code` is a signal."""

    keeper: int
    pid: int | None = None
    created: float | None = None  # tells the rank from a later process with its id
    error: str | None = None  # why it could not start
    exit_code: int | None = None
    stopped: bool = False
    directories: Directories | None = msgspec.field(default=None, name="place")  # as running keepers store it
    entering: bool = False  # the runtime is still fetching or starting the image
    entered_at: float = 0
    warned: bool = False


class _Keeper:
    def __init__(self, launch: Launch, path: Path) -> None:
        self._launch, self._path = launch, path
        self._fate = Fate(keeper=os.getpid())
        self._stop_by = math.inf
        self._relay = Relay(sys.stdout.fileno(), launch.log_bytes, self._watch_output)
        self._files, self._progress = RankFolder(path.parent), OutputProgress(launch.run)
        self._last_words = b""

    def run(self) -> None:
        try:
            rank = self._spawn()
        except (OSError, ValueError, KeyError, accounts.CannotRun) as error:
            reason = f"cannot start {self._launch.argv[0]!r}: {error}"
            self._note(error=reason)
            _say(reason)
            return
        # Blocked only now, as the rank would inherit the mask. No agent signals before it reads the pid.
        awaited = {signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD}
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        self._relay.start()  # its thread inherits the mask, and so takes none of these signals
        try:
            self._note(pid=rank.pid, created=psutil.Process(rank.pid).create_time())
            while self._reap() and self._fate.exit_code is None and not self._fate.stopped:
                if self._is_entering():
                    time.sleep(_POLL_S)
                    if signal.SIGTERM not in signal.sigpending():
                        continue
                if (asked := signal.sigwait(awaited)) == signal.SIGTERM:
                    self._note(stopped=True)
                elif asked == signal.SIGUSR1 and not self._fate.warned:
                    self._warn(rank.pid)
        finally:
            self._end_all(rank.pid)
            self._relay.finish()
            if self._is_entering() and not self._fate.stopped:
                said = " ".join(self._last_words.decode(errors="replace").split())
                said = said or f"the container command ended with {self._fate.exit_code}"
                self._note(error=f"cannot start in the image {self._launch.run.image!r}: {said}")
            self._note()
        if (code := self._fate.exit_code) and not self._fate.stopped:
            _say(f"the rank {exit_words(code)}")

    def _spawn(self) -> subprocess.Popen[bytes]:
        if sys.platform == "linux":
            # Orphans become ours. torchrun gives each worker a session of its own, outside the group.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # A shell starts an agent in the background with these ignored, and the rank would inherit that.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        identity = accounts.identity_of(self._launch.user)
        if identity:  # or it could not open /dev/stdout
            os.fchown(self._relay.inlet, identity["user"], identity["group"])
        agents_directory = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        try:
            with accounts.rights_of(identity):
                directories = self._enter_directory()
            self._fate = structs.replace(
                self._fate, directories=directories, entering=self._launch.container is not None
            )
            argv, env = command_line(self._launch, directories, str(self._files.entered))
            return subprocess.Popen(
                argv,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._relay.inlet,
                stderr=self._relay.inlet,
                start_new_session=True,
                **identity,
            )
        finally:
            os.fchdir(agents_directory)
            os.close(agents_directory)

    def _enter_directory(self) -> Directories:
        """Done here and not in the agent, which a file server that hangs must not stop."""
        launch, run = self._launch, self._launch.run
        if launch.user is not None and not os.path.exists(self._files.heartbeat):
            _say(
                f"{launch.user} cannot reach the rank's files in {self._files.folder}; give the agent a "
                "--dir that every user can pass through, such as /var/lib/keelrack-agent"
            )
        if launch.starts_at_home and launch.user is not None:
            os.chdir("/")
            with suppress(OSError):
                os.chdir(pwd.getpwnam(launch.user).pw_dir)
        workdir, submitted_in = working_directory(run, os.path.isdir), submit_directory(run)
        if workdir is None and submitted_in:
            instead = "its owner's home" if launch.starts_at_home else "the agent's directory"
            _say(f"this node has no {submitted_in}, so the rank runs in {instead}")
        if launch.container is None:
            os.chdir(workdir or ".")
            return Directories(_present_directory())
        wanted = [path for path in (submitted_in, workdir) if path and os.path.isdir(path)]
        folders = [os.path.abspath(path) for path in (*wanted, str(self._files.folder))]
        os.chdir(wanted[0] if wanted else ".")  # an image's path may be relative
        return Directories(
            _present_directory(), workdir, containers.with_folders(launch.container.mounts, folders)
        )

    def _is_entering(self) -> bool:
        if self._fate.entering and self._files.entered_pid() is not None:
            self._note(entering=False, entered_at=time.time())
        return self._fate.entering

    def _watch_output(self, output: bytes) -> None:
        if self._fate.entering and self._files.entered_pid() is None:  # the runtime speaks, not the rank
            self._last_words = (self._last_words + output)[-_LAST_WORDS_BYTES:]
        elif self._progress.shown_by(output):
            with suppress(OSError):
                os.utime(self._files.heartbeat)

    def _warn(self, child: int) -> None:
        """Only the rank's own process gets this signal, since its helpers would die of it."""
        _, own = self._under_runtime()
        with suppress(ProcessLookupError):
            os.kill(own[0].pid if own else child, signal.Signals[f"SIG{self._launch.run.warn_signal}"])
        with suppress(OSError):  # a full disk must not end the rank
            self._note(warned=True)

    def _under_runtime(self) -> tuple[list[psutil.Process], list[psutil.Process]]:
        """The container runtime's processes above the rank, and the rank's own. With no runtime, none."""
        entered = self._files.entered_pid() if self._launch.container else None
        with suppress(psutil.Error):
            ours = psutil.Process().children(recursive=True)
            for rank in (each for each in ours if each.pid == entered):  # the file is the rank's to write
                if runtime := [each for each in rank.parents() if each in ours]:
                    return runtime, [rank, *rank.children(recursive=True)]
        return [], []

    def _signal_rank(self, group: int, number: signal.Signals) -> None:
        """Signal its process group, but not a container runtime in it.

        That would die of the signal or pass it on, and many programs give up their save at a second one.
        """
        _, own = self._under_runtime()
        if not own:
            _signal_group(group, number)
            return
        with suppress(ProcessLookupError):
            group = os.getpgid(own[0].pid)
        for process in own:
            with suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) == group:
                    process.send_signal(number)

    def _requested_deadline(self) -> float:
        """The stop file's deadline on the monotonic clock, or infinity while there is no such file.

        It is worked out once, so that a step of the wall clock does not cut the grace period short.
        """
        if self._stop_by == math.inf:
            with suppress(OSError, msgspec.DecodeError):
                request = msgspec.json.decode(self._files.stop_for_keeper.read_bytes(), type=StopRequest)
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
        # A runtime unmounts the image when its own child ends, so it is frozen while the others save.
        runtime, saving = self._under_runtime()
        signal_each(runtime, signal.SIGSTOP)
        self._signal_rank(group, warning)
        warned: set[int] = set()
        while self._reap() and time.monotonic() < min(deadline, self._requested_deadline()):
            if not any(map(is_alive, saving)):
                signal_each(runtime, signal.SIGCONT)
            for orphan in psutil.Process().children():  # a process with a living parent hears it from there
                with suppress(ProcessLookupError):
                    if orphan.pid not in warned and os.getpgid(orphan.pid) != group:
                        warned.add(orphan.pid)
                        os.kill(orphan.pid, warning)
            time.sleep(_POLL_S)
        _signal_group(group, signal.SIGKILL)
        while self._reap():
            signal_each(psutil.Process().children(recursive=True), signal.SIGKILL)
            time.sleep(_POLL_S)

    def _note(self, **changes: Any) -> None:
        self._fate = structs.replace(self._fate, **changes)
        write_atomically(self._path, msgspec.json.encode(self._fate))


def _present_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # the agent's own may have been removed
        return "/"


def _say(remark: str) -> None:
    print(f"keelrack: {remark}", flush=True)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def signal_each(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _signal_group(group: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


if __name__ == "__main__":
    # Empty if the agent died before writing. Nothing has started then, and its successor tries again.
    if request := sys.stdin.buffer.read():
        _Keeper(msgspec.json.decode(request, type=Launch), Path(sys.argv[1])).run()
