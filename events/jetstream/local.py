"""These names have moved to `keelrack.events.jetstream.endpoint`."""

from keelrack.events.jetstream.endpoint import DEFAULT_PORT, DEFAULT_URL, find_local_server, state_folder

__all__ = ["DEFAULT_PORT", "DEFAULT_URL", "find_local_server", "state_folder"]
