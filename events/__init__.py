"""Events on the wire. Importing this package loads only the codec."""

from keelrack.events.codec import decode_event, encode
from keelrack.events.errors import InvalidEvent

__all__ = ["InvalidEvent", "decode_event", "encode"]
