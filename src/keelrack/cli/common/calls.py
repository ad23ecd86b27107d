"""`common.cluster`, for commands that still pass their endpoint on."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import click

from keelrack.cli.common import cluster
from keelrack.cli.common.cluster import check_receipts, note_rejections, status_if_any, tally
from keelrack.cli.common.output import note
from keelrack.events.client import AsyncClient
from keelrack.events.jetstream.endpoint import Endpoint
from keelrack.events.schema import Event

__all__ = ["call", "check_receipts", "note", "note_rejections", "send_and_report", "status_if_any", "tally"]

T = TypeVar("T")


def call(endpoint: Endpoint, work: Callable[[AsyncClient], Awaitable[T]], *, signed: bool = True) -> T:
    click.get_current_context().obj = endpoint
    return cluster.call(work, signed=signed)


def send_and_report(endpoint: Endpoint, events: Sequence[Event], done: str, as_json: bool) -> None:
    click.get_current_context().obj = endpoint
    cluster.send_and_report(events, done)
