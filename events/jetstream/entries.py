"""These names have moved to `keelrack.events.jetstream.journal`."""

from keelrack.events.jetstream.journal import HEAD_HEADER, JournalEntry

Entry = JournalEntry
__all__ = ["HEAD_HEADER", "Entry"]
