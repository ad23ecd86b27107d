"""The Python client: `Client` blocks, `AsyncClient` is for asyncio. docs/reference/api.md is their manual."""

from keelrack.events.client.asynchronous import AsyncClient
from keelrack.events.client.blocking import Client
from keelrack.events.client.results import Receipt, Rejected, Unanswered, UnknownJob, WaitTimeout
from keelrack.events.errors import FeedGap, InvalidEvent, KeelrackError

__all__ = [
    "AsyncClient",
    "Client",
    "FeedGap",
    "InvalidEvent",
    "KeelrackError",
    "Receipt",
    "Rejected",
    "Unanswered",
    "UnknownJob",
    "WaitTimeout",
]
