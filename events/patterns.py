"""These names have moved to `keelrack.events.validation`."""

from keelrack.events.validation import compile_pattern

__all__ = ["compile_pattern"]
