"""These names have moved to `common.values`."""

from keelrack.cli.common.values import Number, Seconds, share

__all__ = ["Number", "Seconds", "share"]
