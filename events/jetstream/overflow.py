"""These names have moved to `keelrack.events.jetstream.objects`."""

from keelrack.events.jetstream.objects import stubs

__all__ = ["stubs"]
