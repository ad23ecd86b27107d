"""Takes out of a journal what its owner may not want to share, in such a way that it still verifies.

The policy never reads `run` or `metadata`: it only copies `run` into commands. So dropping them from
events, commands and snapshots alike leaves every decision as it was.
"""

from msgspec.structs import replace

from keelrack.events.schema import Decision, Event, JobSubmitted, LayoutCommand, Record, Reject

UNREADABLE = "the input did not decode (redacted)"


def redact_record(record: Record) -> Record:
    """The record without `run`, `metadata`, or any quotation of input that did not decode."""
    if record.event is None:
        # The reason may quote the input, just as the excerpt does.
        return replace(record, excerpt=None, decisions=(Reject(reason=UNREADABLE),))
    decisions = tuple(_redact_decision(decision) for decision in record.decisions)
    return replace(record, event=_redact_event(record.event), decisions=decisions)


def _redact_event(event: Event) -> Event:
    if isinstance(event, JobSubmitted):
        event = replace(event, run=None)
    return replace(event, metadata=None)


def _redact_decision(decision: Decision) -> Decision:
    return replace(decision, run=None) if isinstance(decision, LayoutCommand) else decision
