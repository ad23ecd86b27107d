"""These names have moved to `keelrack.events.jetstream.nats_client`."""

from keelrack.events.jetstream.nats_client import Outgoing

__all__ = ["Outgoing"]
