"""These names have moved to `common.options`."""

from keelrack.cli.common.options import (
    inbox_option,
    replicas_option,
    simulated_option,
    snapshot_option,
    trust_clock_option,
)

__all__ = ["inbox_option", "replicas_option", "simulated_option", "snapshot_option", "trust_clock_option"]
