"""Reads a fault trace in the form of InfiniteHBD's, and deals its servers to a fleet's nodes."""

import json
import re
from collections.abc import Iterator
from random import Random
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from keelrack.events.errors import BadInput
from keelrack.events.textfile import FilePath, check_values, file_name, read_text
from keelrack.replay.workloads.scenario import DAY_MS, Outage

# The published trace watched 400 servers but lists only those that failed. It is known by its counts
# of servers and faults. Leaving the others out would make the fault rate 73% too high.
_PUBLISHED_COUNTS = (231, 584)
_PUBLISHED_SERVERS = 400
_MOST_DAYS = 3660
_EXPECTED = "a JSON array of objects with node_id, event_time (in days) and event_type"
_BETWEEN = re.compile(r"\s*,?\s*")


class _Report(msgspec.Struct):
    node_id: str | int
    event_time: Annotated[float, msgspec.Meta(ge=0, le=_MOST_DAYS)]
    event_type: Literal["fault_start", "fault_end"]
    fault_type: dict[str, Any] | str | None = None


class FaultTrace(NamedTuple):
    """Each failed server's outages. `servers` is how many were watched, where that is known."""

    name: str
    outages: list[list[Outage]]
    servers: int | None
    length_ms: int

    def describe(self) -> str:
        servers = f"{len(self.outages):,}" + (f" of {self.servers:,}" if self.servers else "")
        faults, days = sum(map(len, self.outages)), self.length_ms / DAY_MS
        return f"{self.name}: {faults:,} faults on {servers} servers over {days:,.0f} days"

    def deal(self, nodes: list[str], seed: int) -> list[Outage]:
        """Give each node one server's history.

        A fleet larger than the trace gets it several times over, each shifted in time and wrapped
        around, so that the copies do not fail together.
        """
        chance = Random(f"{seed} faults")
        servers = self.servers or max(len(self.outages), len(nodes))
        deck = self.outages + [[]] * (servers - len(self.outages))
        nodes = chance.sample(nodes, len(nodes))
        dealt = []
        for first in range(0, len(nodes), servers):
            hand = nodes[first : first + servers]
            shift_ms = chance.randrange(self.length_ms + 1) if first else 0
            for node, outages in zip(hand, chance.sample(deck, len(hand)), strict=True):
                dealt += _shifted(outages, node, -shift_ms)
                if shift_ms:
                    wrapped = _shifted(outages, node, self.length_ms - shift_ms)
                    dealt += [each for each in wrapped if each.start_ms < self.length_ms]
        return dealt


def _shifted(outages: list[Outage], node: str, by_ms: int) -> list[Outage]:
    shifted = []
    for each in outages:
        end_ms = None if each.end_ms is None else each.end_ms + by_ms
        if end_ms is None or end_ms >= 0:
            shifted.append(replace(each, node=node, start_ms=each.start_ms + by_ms, end_ms=end_ms))
    return shifted


def read_faults(path: FilePath, servers: int | None = None) -> FaultTrace:
    """`servers` is how many the trace watched, counting those that never failed."""
    name = file_name(path)
    text = read_text(path, most_bytes=64 << 20)
    # The sort is stable, so a fault of no length keeps its start before its end.
    reports = sorted(_reports(name, text), key=lambda each: each[1].event_time)
    by_server: dict[str, list[Outage]] = {}
    for line, report in reports:
        outages = by_server.setdefault(str(report.node_id), [])
        at_ms = round(report.event_time * DAY_MS)
        fault, reason = _describe(report.fault_type)
        still_open = [index for index, each in enumerate(outages) if each.end_ms is None]
        if report.event_type == "fault_start":
            kind = None
            if any(outages[index].fault == fault for index in still_open):
                fault, kind = f"{fault} {len(outages) + 1}", fault  # or the first repair would close both
            outages.append(Outage(str(report.node_id), at_ms, None, fault, reason, kind))
        elif still_open:
            index = next((index for index in still_open if outages[index].reason == reason), still_open[0])
            outages[index] = replace(outages[index], end_ms=at_ms)
        else:
            raise BadInput(
                f"{name}, line {line}: a fault_end for {report.node_id!r}, which has no open fault"
            )
    if servers is None and (len(by_server), sum(map(len, by_server.values()))) == _PUBLISHED_COUNTS:
        servers = _PUBLISHED_SERVERS
    if servers is not None and servers < len(by_server):
        raise BadInput(f"{name}: it names {len(by_server)} servers, so it watched more than {servers}")
    length_ms = round(reports[-1][1].event_time * DAY_MS) if reports else 0
    return FaultTrace(name, [by_server[server] for server in sorted(by_server)], servers, length_ms)


def _describe(fault_type: dict[str, Any] | str | None) -> tuple[str, str]:
    """A fault's name, which has to be short and printable, and its reason."""
    parts = fault_type if isinstance(fault_type, dict) else {"class": fault_type or ""}
    fields = {
        name.lower(): " ".join(filter(str.isprintable, str(text or "").split()))
        for name, text in parts.items()
    }
    reason = ": ".join(filter(None, (fields.get(name) for name in ("level", "class", "desc"))))
    return fields.get("class", "")[:30].strip("* ") or "default", reason[:500]


def _reports(name: str, text: str) -> Iterator[tuple[int, _Report]]:
    """Objects are taken one at a time, so that an error can name its line. JSON Lines reads as well."""
    check_values(text, name)
    body = text.strip()
    if not body.startswith(("[", "{")):
        raise BadInput(f"{name}, line 1: {'not JSON' if body else 'the file is empty'}; expected {_EXPECTED}")
    decoder = json.JSONDecoder()
    is_array = body.startswith("[")
    position, line, counted = text.index(body[0]) + is_array, 1, 0
    while True:
        position = gap.end() if (gap := _BETWEEN.match(text, position)) else position
        line, counted = line + text.count("\n", counted, position), position
        if text[position : position + 1] == ("]" if is_array else ""):
            if text[position + 1 :].strip():
                raise BadInput(f"{name}, line {line}: text follows the end of the array")
            return
        try:
            fields, position = decoder.raw_decode(text, position)
            yield line, msgspec.convert(_folded(fields), _Report, strict=False)
        except json.JSONDecodeError as error:
            raise BadInput(f"{name}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (msgspec.ValidationError, RecursionError, ValueError) as error:
            raise BadInput(f"{name}, line {line}: {error}; expected {_EXPECTED}") from None


def _folded(fields: object) -> object:
    if not isinstance(fields, dict):
        return fields
    folded = {name.strip().lower(): value for name, value in fields.items()}
    if isinstance(kind := folded.get("event_type"), str):
        folded["event_type"] = kind.strip().lower()
    return folded
