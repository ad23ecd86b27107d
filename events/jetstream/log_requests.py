"""These names have moved to `keelrack.events.jetstream.queries`."""

from keelrack.events.jetstream.queries import asker_of, goes_to_an_inbox

__all__ = ["asker_of", "goes_to_an_inbox"]
