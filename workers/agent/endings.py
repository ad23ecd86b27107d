"""A node's notes on how its jobs ended. After a restore, they keep a finished job from running again."""

from contextlib import suppress
from pathlib import Path

import msgspec

from keelrack.workers.agent.protocol import Ending, Timeline
from keelrack.workers.hosting.disk import write_atomically

_MOST_RECALLED = 10_000  # so many fit in one message


def note(folder: Path, ending: Ending) -> None:
    """`folder` is the job's, and goes by its name. Each job of that name has a file of its own."""
    path = folder / f"{ending.submitted_ms}.ended"
    if folder.is_dir() and not path.exists():
        write_atomically(path, msgspec.json.encode(ending))


def recall(jobs: Path, timeline: Timeline) -> list[Ending]:
    """The endings that came after the backup. The earliest go first, being those of the backup's jobs."""
    endings = []
    for path in jobs.glob("*/*.ended"):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            endings.append(msgspec.json.decode(path.read_bytes(), type=Ending))
    lost = [
        each
        for each in endings
        if (each.epoch, each.restored_ms) != (timeline.epoch, timeline.restored_ms)
        and each.generation >= timeline.restored_generation
    ]
    return sorted(lost, key=lambda each: each.submitted_ms)[:_MOST_RECALLED]
