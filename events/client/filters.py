"""These names have moved to `keelrack.events.client.arguments`."""

from keelrack.events.client.arguments import jobs_query

__all__ = ["jobs_query"]
