"""These names have moved to `keelrack.events.errors`."""

from keelrack.events.errors import (
    Denied,
    FeedGap,
    Fenced,
    JournalGap,
    NoCluster,
    NoLeader,
    Refused,
    Unavailable,
)

__all__ = ["Denied", "FeedGap", "Fenced", "JournalGap", "NoCluster", "NoLeader", "Refused", "Unavailable"]
