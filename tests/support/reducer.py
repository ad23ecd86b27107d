"""Drives the reducer by hand. Every step is checked against a rebuild and an outside view of the nodes."""

import json
from collections import Counter

from keelrack.core import apply, initial_state, next_deadline_ms, snapshot, step
from keelrack.core.books.lifecycle import TRANSITIONS, phase_of
from keelrack.core.queries import views
from keelrack.core.rebuilding import apply_all
from keelrack.core.reducer import step_with_error
from keelrack.events import decode_event
from keelrack.events.schema import BaseCommand, Record, format_time

START_MS = 1_767_225_600_000  # 2026-01-01


class Bench:
    """Racks r0, r1, ... of the given sizes, with nodes r0n0, r0n1, ..."""

    def __init__(self, *sizes, **settings):
        self.state = self.rebuilt = initial_state()
        self.now_ms, self.records, self.open = START_MS, [], []
        self.bookings = {}  # job -> (node, GPU) -> the generation that frees it, or None while in its layout
        if settings:
            self.send("policy.changed", settings=settings)
        for number in range(len(sizes)):
            self.register(f"r{number}", sizes[number])

    def register(self, rack, size=18, **more):
        names = [f"{rack}n{n}" for n in range(size)]
        return self.send("rack.registered", rack=rack, nodes=names, **more)

    def send(self, kind, **fields):
        """One event and the ticks that are then due; returns the decisions."""
        return self.step({"type": kind, **fields}) + self.advance(0)

    def step(self, fields):
        event = decode_event(json.dumps(fields))
        before = self.state
        self.state, decisions, error = step_with_error(before, event, self.now_ms, 0)
        if error is not None:
            raise error
        self._follow_phases(before, decisions)
        self.records.append(Record(len(self.records) + 1, format_time(self.now_ms), event, decisions))
        self.rebuilt = apply(self.rebuilt, self.records[-1])
        self._watch(fields, decisions)
        self.open += [each for each in decisions if isinstance(each, BaseCommand)]
        return list(decisions)

    def confirm(self, command):
        answer = {"job": command.job, "generation": command.generation}
        self.open.remove(command)
        return self.send("command.succeeded", **answer)

    def settle(self):
        decisions = []
        while self.open:
            decisions += self.confirm(self.open[0])
            assert len(decisions) < 50_000, "commands beget commands without end"
        return decisions

    def run(self, job, nodes=1, **request):
        decisions = self.send("job.submitted", job=job, nodes=nodes, **request)
        return decisions + self.settle()

    def advance(self, seconds):
        """Let time pass, with a tick at each deadline on the way."""
        until_ms = self.now_ms + 1000 * seconds
        decisions, ticks_at = [], Counter()
        while (due_ms := next_deadline_ms(self.state)) is not None and due_ms <= until_ms:
            self.now_ms = max(due_ms, self.now_ms)
            ticks_at[self.now_ms] += 1
            assert ticks_at[self.now_ms] <= 1000, "no tick clears the deadline"
            decisions += self.step({"type": "clock.ticked"})
        self.now_ms = until_ms
        return decisions

    def work(self, seconds):
        """Like `advance`, but workers confirm each command at once."""
        until_ms, decisions = self.now_ms + 1000 * seconds, self.settle()
        while (due_ms := next_deadline_ms(self.state)) is not None and due_ms <= until_ms:
            self.now_ms = max(self.now_ms, due_ms)
            decisions += self.advance(0) + self.settle()
        self.now_ms = until_ms
        return decisions

    def job(self, name):
        return views.job_status(self.state, name)

    def racks(self, name):
        return [part.rack for part in self.job(name).slices]

    def check_books(self):
        """A rebuild gives the live state, and so does a snapshot, whose indexes are worked out afresh."""
        assert self.rebuilt == self.state
        assert apply_all(initial_state(), self.records) == self.state
        reloaded = snapshot.load(snapshot.dump(self.state))
        wrong = [f for f in reloaded.__struct_fields__ if getattr(reloaded, f) != getattr(self.state, f)]
        assert not wrong, wrong

    def check_settled(self):
        """A step looks only at what changed. Looking at everything again must bring no command at all."""
        nudge = decode_event('{"type": "policy.changed", "settings": {}}')
        missed = commands(step(self.state, nudge, self.state.now_ms)[1])
        assert not missed, f"left undone: {missed}"

    def _follow_phases(self, before, decisions):
        """Each job moves only along the table of transitions, by the event and by its decisions."""
        for name in {*before.jobs, *self.state.jobs} if len(before.jobs) < 100 else ():
            old, new = before.jobs.get(name), self.state.jobs.get(name)
            if old is not new:
                reached = {old and phase_of(old)}
                for _ in range(1 + sum(getattr(each, "job", None) == name for each in decisions)):
                    reached |= {after for phase in reached for after in TRANSITIONS.get(phase, ())}
                assert (phase_of(new) if new else "ended") in reached, (old, new)

    def _watch(self, event, decisions):
        """No GPU is booked twice, counting from a command until the confirmation that frees it."""
        kinds = [type(each).__name__ for each in decisions]
        if event["type"] == "command.succeeded" and "Reject" not in kinds:
            held = self.bookings[event["job"]]
            for key in [key for key, until in held.items() if until and until <= event["generation"]]:
                del held[key]
        for decision, kind in zip(decisions, kinds, strict=True):
            if kind == "JobEnded":
                self.bookings.pop(decision.job, None)
            elif isinstance(decision, BaseCommand):
                self._book(decision)

    def _book(self, command):
        held = self.bookings.setdefault(command.job, {})
        wanted = {
            (node, gpu) for part in command.slices for node in part.nodes for gpu in part.gpus or range(8)
        }
        for other, theirs in self.bookings.items():
            assert other == command.job or wanted.isdisjoint(theirs), f"{command} takes from {other}"
        held.update({key: until or command.generation for key, until in held.items()})
        held.update(dict.fromkeys(wanted))
        assert set(command.leaving) == {node for (node, _), until in held.items() if until}


def commands(decisions):
    """Each command's type and job, as in "place a"."""
    return [f"{type(d).__name__.lower()} {d.job}" for d in decisions if isinstance(d, BaseCommand)]
