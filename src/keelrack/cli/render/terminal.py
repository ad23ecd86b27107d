"""These names have moved to `common.output`."""

from keelrack.cli.common.output import print_columns, printable, say

__all__ = ["print_columns", "printable", "say"]
