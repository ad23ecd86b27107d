"""Plays a scene's inputs as tests/core/test_transcripts.py would, and writes them with their answers.

Cutting takes inputs away at will, so any that are left may have lost their sense. The player leaves such an
input out instead of sending it. What it writes is therefore a case that the test can run, and in which
every input has an effect.
"""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from keelrack.core import State, apply
from keelrack.core.bits import members
from keelrack.core.books.admission import objection
from keelrack.events.schema import (
    Alarm,
    BaseCommand,
    CommandSucceeded,
    Decision,
    Event,
    JobCompleted,
    JobSubmitted,
    Place,
    PolicyChanged,
    RackRegistered,
    Record,
    Settings,
    Slice,
    format_time,
    type_of,
)
from keelrack.replay.journal.decide import Decider, Driver
from keelrack.replay.transcripts.answers import START_MS, clock, describe, layout, wire
from keelrack.replay.transcripts.scene import Confirm, Input, Placed, Reply, Wait

_MOST_ROUNDS = 2_000  # of ticks in one wait, or of confirmations in one settling


class Played(NamedTuple):
    """An input that had an effect, as it was sent, and each decision that it brought with its time."""

    given: Input
    sent: Input
    decisions: list[tuple[int, Decision]]


class Stuck(Exception):
    """The inputs make a transcript that never comes to rest, or breaks the policy."""


def play(inputs: Iterable[Input]) -> list[Played]:
    """An input is left out if it makes no sense any more, such as the failure of a node that was cut."""
    player, played = _Player(), []
    for given in inputs:
        player.decisions = []
        if (sent := player.play(given)) is not None:
            played.append(Played(given, sent, player.decisions))
    return played


def placement(state: State, spec: JobSubmitted, placed: Sequence[Slice], now_ms: int) -> tuple[Record, Place]:
    """The record of a job that is put on the slices `placed` without asking the policy."""
    generation = state.generation + 1
    default = state.settings.default_recovery
    recovery = spec.recovery or ("restart" if default == "none" else default)
    command = Place(
        job=spec.job,
        generation=generation,
        reason="",
        slices=tuple(placed),
        restart_generation=generation,
        recovery=recovery,
        slice_generations=(generation,) * len(placed) if recovery == "slice" else (),
        attempt=1,
    )
    return Record(0, format_time(now_ms), spec, (command,)), command


class _Player(Driver):
    def __init__(self) -> None:
        super().__init__(Decider())
        self.decisions: list[tuple[int, Decision]] = []
        self.now_ms = START_MS
        self._open: list[BaseCommand] = []

    @property
    def _state(self) -> State:
        return self.scheduler.state

    def play(self, given: Input) -> Input | None:
        match given:
            case Wait(seconds):
                self._advance(seconds)
            case Confirm(job):
                if not any(job in (None, each.job) for each in self._open):
                    return None
                self._confirm(job)
            case Placed(spec, slices):
                if objection(self._state, spec, self.now_ms) or not self._is_free(given):
                    return None
                record, command = placement(self._state, spec, slices, self.now_ms)
                self.scheduler.state = apply(self._state, record)
                self._send(CommandSucceeded(job=command.job, generation=command.generation))
            case Reply():
                return self._answer(given)
            case _:
                event = replace(given, generation=None) if isinstance(given, JobCompleted) else given
                if objection(self._state, event, self.now_ms):
                    return None
                self._send(event)
                return event
        return given

    def _is_free(self, placed: Placed) -> bool:
        for part in placed.slices:
            rack = self._state.rack_named(part.rack) if part.rack in self._state.rack_numbers else None
            if rack is None or not rack.bits.keys() >= set(part.nodes):
                return False
            nodes = rack.mask(part.nodes)
            theirs = [set(members(stay.gpus)) for stay in rack.stays if stay.nodes & nodes]
            shares = all(gpus and part.gpus and gpus.isdisjoint(part.gpus) for gpus in theirs)
            if nodes & rack.down or not shares:
                return False
        return True

    def _answer(self, answer: Reply) -> Input | None:
        job = self._state.jobs.get(answer.report.job)
        if job is None or answer.behind >= len(job.orders.issued):
            return None
        report = replace(answer.report, generation=job.orders.issued[-1 - answer.behind])
        if objection(self._state, report, self.now_ms):
            return None
        oldest = next((each.generation for each in self._open if each.job == report.job), None)
        if isinstance(report, CommandSucceeded):
            self._open = [each for each in self._open if each.generation != report.generation]
        self._send(report)
        is_plain = oldest is not None and report == CommandSucceeded(job=report.job, generation=oldest)
        return Confirm(report.job) if is_plain else report

    def _confirm(self, job: str | None) -> None:
        for _ in range(_MOST_ROUNDS):
            command = next(each for each in self._open if job in (None, each.job))
            self._open.remove(command)
            self._send(CommandSucceeded(job=command.job, generation=command.generation))
            if job or not self._open:
                return
        raise Stuck

    def _send(self, event: Event) -> None:
        self.send(event, self.now_ms)
        self._advance(0)

    def _advance(self, seconds: int) -> None:
        until_ms = self.now_ms + 1000 * seconds
        if next(islice(self.run_until(until_ms), _MOST_ROUNDS, None), None):
            raise Stuck
        self.now_ms = until_ms

    def _took(self, record: Record) -> None:
        if any(isinstance(each, Alarm) for each in record.decisions):
            raise Stuck
        self.decisions += [(self.now_ms, each) for each in record.decisions]
        self._open += [each for each in record.decisions if isinstance(each, BaseCommand)]


def lines_of(played: Sequence[Played]) -> Iterator[str]:
    """The first input has to be the scene's settings."""
    (_, first, _), *rest = played
    assert isinstance(first, PolicyChanged)
    usual = Settings()  # `cluster` would take these two delays away
    delays = {"defrag_after_s": usual.defrag_after_s, "min_run_s": usual.min_run_s}
    yield f"> cluster{_pairs(delays | wire(first.settings))}"
    racks: set[str] = set()
    for _, sent, timed in rest:
        decisions = [decision for _, decision in timed]
        match sent:
            case Wait(seconds):
                line = f"wait {seconds}"
                answers = [f"at {clock(at_ms)}: {text}" for at_ms, each in timed for text in describe([each])]
            case Confirm(None):
                line, answers = "settle", describe(decisions, "job_started")
            case Confirm(job):
                line, answers = f"confirm {job}", describe(decisions)
            case Placed(spec, slices):
                on = shlex.quote(layout(map(wire, slices)))
                line = f"placed {spec.job} {on}{_pairs(wire(spec), 'job')}"
                answers = describe(decisions, "job_started")
            case Reply():
                raise AssertionError("it is sent as its report")
            case _:
                line, answers = _event_line(sent, racks), describe(decisions)
        yield f"> {line}"
        yield from (f"    {answer}" for answer in answers)


def _event_line(event: Event, racks: set[str]) -> str:
    fields, kind = wire(event), type_of(event)
    if isinstance(event, PolicyChanged):
        return kind + _pairs(fields["settings"])
    if isinstance(event, RackRegistered) and event.rack not in racks:
        racks.add(event.rack)
        if event.nodes == tuple(f"{event.rack}n{number}" for number in range(len(event.nodes))):
            return f"rack {event.rack} {len(event.nodes)}{_pairs(fields, 'rack', 'nodes')}"
    noun = kind.partition(".")[0]
    subject = {"command": "job", "maintenance": "name"}.get(noun, noun)
    return kind + (f" {fields[subject]}" if subject in fields else "") + _pairs(fields, subject)


def _pairs(fields: dict[str, Any], *left_out: str) -> str:
    words = []
    for name, value in fields.items():
        if name not in ("type", *left_out):
            inner = {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
            words += [f" {shlex.quote(key)}={_spelled(each)}" for key, each in inner.items()]
    return "".join(words)


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(shlex.quote, value))}]"
    return shlex.quote(value) if isinstance(value, str) else json.dumps(value)
