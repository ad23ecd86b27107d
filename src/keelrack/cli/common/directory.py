"""These names have moved to `common.options`."""

from keelrack.cli.common.options import directory_option

__all__ = ["directory_option"]
