"""What counts as a job's progress, when the lack of it is a hang, and how often it is worth an event."""

from contextlib import suppress

from keelrack.events.errors import InvalidEvent
from keelrack.events.patterns import compile_pattern
from keelrack.events.schema import Run

REPORT_EVERY_S = 60.0  # each `job.progressed` goes into the journal
HUNG = "hung: "  # how the reason of a hung job begins

_START_FACTOR = 5
_LEAST_START_S = 60.0
_LONGEST_LINE = 4096


class OutputProgress:
    """Finds the signs of progress in one rank's output, which may come in pieces of any size."""

    def __init__(self, run: Run) -> None:
        self._counts = run.progress == "output"
        self._search = None
        if run.progress_pattern is not None:
            # A stored job may have a pattern that is refused today. All its output then counts.
            with suppress(InvalidEvent):
                self._search = compile_pattern(run.progress_pattern)
        self._open_line = b""

    def shown_by(self, output: bytes) -> bool:
        if not self._counts or not output:
            return False
        if self._search is None:
            return True
        text = self._open_line + output.replace(b"\r", b"\n")  # a progress bar ends its lines so
        self._open_line = text.rpartition(b"\n")[2][-_LONGEST_LINE:]
        end = self._search(text)
        if end is not None and b"\n" not in text[end:]:
            self._open_line = b""  # or dots that are added to a line would match it again and again
        return end is not None


def start_allowance_s(run: Run) -> float:
    """How long the first sign of progress may take, after a start or a repair."""
    if run.hang_start_s is not None:
        return run.hang_start_s
    return max(_START_FACTOR * (run.hang_after_s or 0), _LEAST_START_S)


def hang_reason(run: Run | None, *, started_ago_s: float, progress_ago_s: float | None) -> str | None:
    """Why the job counts as hung, or None if it does not.

    `started_ago_s` counts from the job's latest start or repair, and `progress_ago_s` from the latest sign
    of progress by any rank: in many jobs only one rank prints.
    """
    if run is None or run.hang_after_s is None:
        return None
    if progress_ago_s is None or progress_ago_s > started_ago_s:
        allowed_s = start_allowance_s(run)
        return f"{HUNG}no progress within {allowed_s:g} s of starting" if started_ago_s > allowed_s else None
    return f"{HUNG}no progress for {run.hang_after_s:g} s" if progress_ago_s > run.hang_after_s else None
