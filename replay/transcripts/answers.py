"""Decisions in the short form that transcripts have. tests/core/test_transcripts.py describes the format.

It takes nodes to be called as in a transcript: r0n0, r0n1 and so on.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from keelrack.events.codec import encode
from keelrack.events.schema import Decision

START_MS = 1_767_225_600_000  # 2026-01-01, when every transcript starts

# A request for a tick shows in what follows, and the others only repeat an event or a command.
_UNSHOWN = ("recheck", "job_accepted", "job_swapped", "job_moved", "job_requeued")
_TIMES = {"until_ms": "until", "start_by_ms": "start by", "not_before_ms": "not before"}


def describe(decisions: Iterable[Decision], *left_out: str) -> list[str]:
    """Decisions as they are on the wire, a line each."""
    shown = (each for each in map(wire, decisions) if each["type"] not in (*_UNSHOWN, *left_out))
    return [" ".join(filter(None, _words(each))) for each in shown]


def wire(value: object) -> dict[str, Any]:
    return dict(json.loads(encode(value)))


def clock(at_ms: int) -> str:
    return f"{(at_ms - START_MS) // 1000}s"


def short(nodes: Iterable[str]) -> str:
    """r0n0, r0n1, r0n2, r0n7 as r0[0-2,7], in the order given."""
    parts = []
    for rack, group in groupby((node.rpartition("n") for node in nodes), lambda split: split[0]):
        numbers = enumerate(int(number) for _, _, number in group)
        runs = ([n for _, n in run] for _, run in groupby(numbers, lambda pair: pair[1] - pair[0]))
        parts.append(f"{rack}[{','.join(f'{run[0]}-{run[-1]}' if run[1:] else str(run[0]) for run in runs)}]")
    return " ".join(parts)


def layout(slices: Iterable[dict[str, Any]]) -> str:
    def one(part: dict[str, Any]) -> str:
        nodes = short(part["nodes"])
        home = "" if nodes.startswith(f"{part['rack']}[") else f"{part['rack']}:"
        return home + nodes + (f" gpus {','.join(map(str, part['gpus']))}" if "gpus" in part else "")

    return " + ".join(map(one, slices))


def _words(decision: dict[str, Any]) -> Iterator[Any]:
    get = decision.get
    yield get("kind") or get("type")
    yield get("job") or get("node")
    yield get("generation") and f"#{get('generation')}"
    yield get("outcome")
    yield get("type") in ("stop", "reject", "unplaceable") and f"({get('reason')})"
    yield get("failed") and f"({get('failed')} -> {get('replacement')})"
    yield layout(get("slices", ()))
    yield get("leaving") and f"leaving {short(decision['leaving'])}"
    yield from (f"moving {move['job']} to {layout([move['to']])}" for move in get("moves", ()))
    yield get("for_job") and f"for {get('for_job')}"
    yield get("backoff_s") and f"back-off {get('backoff_s')}s"
    for field, label in _TIMES.items():
        yield get(field) and f"{label} {clock(decision[field])}"
