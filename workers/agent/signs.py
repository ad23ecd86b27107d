"""The files through which a rank and its agent signal to each other, mostly by their times."""

import os
import pwd
import shutil
import time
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


class Signs:
    def __init__(self, folder: Path) -> None:
        self.members = folder / "members.json"
        self.stop = folder / "stop.json"
        self.checkpoint = folder / "checkpoint"
        self.heartbeat = folder / "heartbeat"  # the keeper touches it too, for output that shows progress
        self.restart = folder / "restart"
        self.assignment = folder / "assignment.json"
        self.stall = folder / "own" / "stall"

    @property
    def paths(self) -> launch.RankFiles:
        return launch.RankFiles(
            members=str(self.members),
            stop=str(self.stop),
            checkpoint=str(self.checkpoint),
            heartbeat=str(self.heartbeat),
            stall=str(self.stall),
            restart=str(self.restart),
        )

    def reset(self, user: str | None) -> None:
        """Make ready for a new process.

        One of another user may write these files, and create files only beside `stall`. The agent opens
        nothing there, so a link cannot lead it to a file that only root may read.
        """
        self.stop.unlink(missing_ok=True)
        self.assignment.unlink(missing_ok=True)
        shutil.rmtree(self.stall.parent, ignore_errors=True)
        self.stall.parent.mkdir(0o700, exist_ok=True)
        for path in (self.checkpoint, self.heartbeat, self.restart):
            path.unlink(missing_ok=True)
            path.touch(0o600)
        for path in (self.checkpoint, self.heartbeat, self.restart, self.stall.parent):
            os.utime(path, (0, 0))
            if user is not None:
                os.chown(path, pwd.getpwnam(user).pw_uid, -1)

    def write_members(self, members: launch.Members) -> None:
        write_atomically(self.members, launch.members_file(members), mode=0o644)

    def assign(self, env: dict[str, str], user: str | None) -> None:
        """Give a warm spare its rank. What it printed while it stood by was no progress."""
        os.utime(self.heartbeat, (0, 0))
        draft = self.assignment.with_suffix(".draft")
        draft.touch(0o600)
        draft.write_bytes(msgspec.json.encode(env))
        if user is not None:
            os.chown(draft, pwd.getpwnam(user).pw_uid, -1)
        draft.replace(self.assignment)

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
                write_atomically(self.stop, stop_file(request), mode=0o644)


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
