"""What a running job can ask Keelrack, and tell it. It needs no credentials and only the standard library.

    from keelrack import rank

    for step in range(steps):
        train()
        rank.heartbeat()
        if rank.stop_requested():
            save()
            rank.checkpointed()
            break

Outside a Keelrack job the calls do nothing and return None, so the same script runs anywhere.
"""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

__all__ = ["checkpointed", "heartbeat", "members", "stop_requested"]

_signals_caught: list[int] = []


def checkpointed() -> None:
    """Say that a checkpoint has been written in full. One rank's word is enough."""
    _touch("KEELRACK_CHECKPOINT_FILE")


def heartbeat() -> None:
    """Say that the job has made progress. It is cheap enough to call at every step."""
    _touch("KEELRACK_HEARTBEAT_FILE")


def stop_requested() -> dict[str, Any] | None:
    """The stop file, once this rank is being stopped: `reason` says why, and `deadline` by when.

    The stop signal would end the process before it could ask again. So a call from the main thread
    catches that signal from then on, unless the program has a handler of its own. A signal that comes
    with no stop file gives the reason "signal", and no deadline.
    """
    if name := os.environ.get("KEELRACK_STOP_SIGNAL"):
        number = signal.Signals[f"SIG{name}"]
        handler = signal.getsignal(number)
        if handler in (signal.SIG_DFL, signal.default_int_handler) or hasattr(handler, "is_default"):
            with suppress(ValueError):  # another thread
                signal.signal(number, lambda caught, _: _signals_caught.append(caught))
    return _read("KEELRACK_STOP_FILE") or (
        {"reason": "signal", "deadline": None} if _signals_caught else None
    )


def members() -> dict[str, Any] | None:
    """The members file as it is now. Its `generation` rises when a node has been replaced."""
    return _read("KEELRACK_MEMBERS_FILE")


def _touch(variable: str) -> None:
    if path := os.environ.get(variable):
        with suppress(OSError):  # a full disk must not end the training
            Path(path).touch()


def _read(variable: str) -> dict[str, Any] | None:
    if not (path := os.environ.get(variable)):
        return None
    try:
        content = Path(path).read_bytes()
    except FileNotFoundError:
        return None
    return json.loads(content) if content.strip() else None  # a pod's file is there from the start, empty
