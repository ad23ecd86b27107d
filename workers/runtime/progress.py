"""Which of a rank's output counts as progress."""

from contextlib import suppress

from keelrack.events.errors import InvalidEvent
from keelrack.events.schema import Run
from keelrack.events.validation import compile_pattern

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
