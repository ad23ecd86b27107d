"""The files through which a rank and its agent signal to each other, mostly by their times."""

import os
import pwd
import subprocess
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec

from keelrack.events import clock
from keelrack.workers.hosting.disk import write_atomically
from keelrack.workers.runtime import launch
from keelrack.workers.runtime.stopping import StopRequest, stop_file

_LONGEST_REQUEST = 400
_STEPS_FOR_A_PACE = 5
_LATE_FACTOR = 3
_LEAST_LATE_S = 1.5


class RankFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.members = folder / "members.json"
        self.stop = folder / "stop.json"
        self.stop_for_keeper = folder / "deadline.json"  # the rank could put off the deadline in its own copy
        self.entered = folder / "entered"  # a rank in an image writes its process id here
        self.checkpoint = folder / "checkpoint"
        self.heartbeat = folder / "heartbeat"  # the keeper touches it too, for output that shows progress
        self.restart = folder / "restart"
        self.assignment = folder / "assignment.json"
        self.stall = folder / "own" / "stall"

    @property
    def paths(self) -> launch.RankFiles:
        names = launch.RankFiles.__struct_fields__
        return launch.RankFiles(**{name: str(getattr(self, name)) for name in names})

    def reset(self, user: str | None) -> None:
        """Make ready for a new process.

        The files become its user's alone, who can create others only beside `stall`. The agent opens
        nothing there, so a link cannot lead it to a file that only root may read.
        """
        written = (self.checkpoint, self.heartbeat, self.restart, self.entered)
        for path in (self.stop, self.stop_for_keeper, self.assignment, *written):
            path.unlink(missing_ok=True)
        self.discard(self.stall.parent)
        self.stall.parent.mkdir(0o700)
        for path in written:
            path.touch(0o600)
        uid = -1 if user is None else pwd.getpwnam(user).pw_uid
        for path in (*written, self.stall.parent):
            os.utime(path, (0, 0))
            os.chown(path, uid, -1)
        with suppress(FileNotFoundError):  # a warm spare has none yet
            os.chown(self.members, uid, -1)

    def discard(self, folder: Path) -> None:
        """Remove a folder that an owner may have filled without end, and do not wait for that."""
        with suppress(FileNotFoundError):
            (trash := self.folder.parents[1] / "trash").mkdir(0o700, exist_ok=True)
            moved = folder.rename(trash / uuid.uuid4().hex)
            removal = ["/bin/rm", "-rf", "--", moved]  # it follows no link, and takes any depth
            threading.Thread(target=subprocess.run, args=[removal], daemon=True).start()

    def write_members(self, members: launch.Members, *, has_process: bool) -> None:
        """With no process yet, the file stays the agent's until `reset`."""
        write = self._hand_over if has_process else write_atomically
        write(self.members, launch.members_file(members))

    def assign(self, env: dict[str, str]) -> None:
        """Give a warm spare its rank. What it printed while it stood by was no progress."""
        os.utime(self.heartbeat, (0, 0))
        self._hand_over(self.assignment, msgspec.json.encode(env))

    def entered_pid(self) -> int | None:
        with suppress(OSError, ValueError), self.entered.open("rb") as file:
            return int(file.read(20))
        return None

    def tells_of_stalls(self) -> bool:
        """Whether the process has ever made its stall file, and so would do it again."""
        return touched_at(self.stall.parent) is not None

    def is_stalled(self) -> bool:
        return os.path.lexists(self.stall)

    def restart_request(self) -> str:
        with suppress(OSError), self.restart.open("rb") as file:
            return file.read(_LONGEST_REQUEST).decode(errors="replace")
        return ""

    def ask_to_stop(self, request: StopRequest) -> None:
        """The first request stands, since the rank may have planned by its deadline."""
        if not self.stop.exists():
            with suppress(OSError):  # the rank must end even if it has filled the disk
                write_atomically(self.stop_for_keeper, stop_file(request))
                self._hand_over(self.stop, stop_file(request))

    def _hand_over(self, path: Path, content: bytes) -> None:
        """Write a file for the user of the present process, whatever the agent's options are by now."""
        draft = path.with_suffix(".draft")
        write_atomically(draft, content)
        os.chown(draft, self.heartbeat.stat().st_uid, -1)
        draft.replace(path)


class Pace:
    """Learns how often a rank shows a step, so as to notice when its steps stop."""

    def __init__(self) -> None:
        self._sign: float | None = None
        self._seen_at, self._steps, self._longest_s = 0.0, 0, 0.0

    def is_late(self, sign: float | None) -> bool:
        """`sign` is the time of the heartbeat file. The longest pause so far counts, such as a save."""
        now = time.monotonic()
        if sign != self._sign:
            self._longest_s = max(self._longest_s, now - self._seen_at if self._steps else 0)
            self._sign, self._seen_at, self._steps = sign, now, self._steps + 1
        allowed_s = max(_LEAST_LATE_S, _LATE_FACTOR * self._longest_s)
        return self._steps >= _STEPS_FOR_A_PACE and now - self._seen_at > allowed_s


def touched_at(path: Path) -> float | None:
    try:
        return path.stat().st_mtime or None
    except OSError:
        return None


def touched_ago_s(path: Path) -> float | None:
    at = touched_at(path)
    return None if at is None else clock.wall.age_s(at)
