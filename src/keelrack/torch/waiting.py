"""Calls that may block for ever on a frozen peer run on a thread that the worker can walk away from."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

POLL_S = 0.02


def in_background(work: Callable[[], T]) -> Future[T]:
    """An executor would not do, since a process waits for its threads before it exits."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="keelrack", daemon=True).start()
    return future


def result_of(future: Future[T], check: Callable[[], None]) -> T:
    """`check` ends the wait by raising an error."""
    while not wait([future], POLL_S).done:
        check()
    return future.result()
