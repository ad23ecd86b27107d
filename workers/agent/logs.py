"""Where the reader of output used to be."""

from keelrack.workers.runtime.logs import Line, Selection, read_lines

__all__ = ["Line", "Selection", "read_lines"]
