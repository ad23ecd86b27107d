"""A job's output, read by one protocol from agents and from pods."""

from keelrack.workers.runtime.logs.reader import Selection, read_lines

__all__ = ["Selection", "read_lines"]
