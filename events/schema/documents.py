"""JSON Schema for programs in other languages. The files in `json/` are these documents, kept by a test."""

from typing import Any

import msgspec

from keelrack.events.schema import FORMAT_VERSION, Command, Event, Notice, Record

_SUBJECTS: dict[str, object] = {"event": Event, "command": Command, "notice": Notice, "record": Record}


def json_schemas() -> dict[str, dict[str, Any]]:
    """Each document by its file's name."""
    return {
        f"{name}.json": {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "title": f"Keelrack {name}, format {FORMAT_VERSION}",
            **msgspec.json.schema(kind),
        }
        for name, kind in _SUBJECTS.items()
    }
