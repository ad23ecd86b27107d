"""The policy, case by case. Each file in transcripts/ holds inputs and the decisions that they must bring.

`== title` opens a case, `#` a comment and `>` an input; indented lines are the expected answer.
KEELRACK_REWRITE=1 writes today's answers into the files: read the diff before committing it.

An input is an event type or one of `Player`'s verbs, then a name, then `field=value` pairs. `a{0..2}` repeats
the input for a0, a1 and a2. In an answer, `#7` is a generation and `r0[0-3]` the nodes r0n0 to r0n3.
The value `@60` is the time 60 seconds after the case began.

`keelrack replay --transcript` cuts a case from a journal.
"""

import json
import os
import re
import shlex
from itertools import groupby
from pathlib import Path

import pytest

from keelrack.core import apply, next_deadline_ms
from keelrack.core.queries import explain, views
from keelrack.events import decode_event
from keelrack.events.schema import BaseCommand, Slice, format_time
from keelrack.replay.transcripts.answers import START_MS, clock, describe, short
from keelrack.replay.transcripts.playing import placement
from tests.support.reducer import Bench

FILES = sorted(Path(__file__).with_name("transcripts").glob("*.txt"))
REWRITE = bool(os.environ.get("KEELRACK_REWRITE"))


class Player:
    """Carries out inputs. Each verb returns the lines of its answer."""

    def cluster(self, *sizes, **settings):
        """Racks of those sizes. Unless a case says otherwise, defrag and preemption have no delays."""
        self.bench = Bench(*map(int, sizes), **{"defrag_after_s": 0, "min_run_s": 0, **settings})
        return []

    def rack(self, name, size, **fields):
        return describe(self.bench.register(name, int(size), **fields))

    def start(self, job, on=None, **fields):
        """Submit and settle. With `on`, every other rack is closed meanwhile."""
        closed = [rack for rack in views.rack_names(self.bench.state) if on not in (None, rack)]
        for rack in closed:
            self.bench.send("node.cordoned", rack=rack)
        decisions = self.bench.run(job, **fields)
        for rack in closed:
            decisions += self.bench.send("node.uncordoned", rack=rack)
        return describe(decisions, "job_started")

    def given(self, job, **fields):
        """Start a job that only sets the scene."""
        self.start(job, **fields)
        assert self.bench.job(job).state == "running"
        return []

    def placed(self, job, layout, **fields):
        """A job that runs on exactly these nodes, as in the journal that the case was cut from."""
        bench, event = self.bench, {"type": "job.submitted", "job": job, **fields}
        slices = [slice_of(text) for text in layout.split(" + ")]
        record, command = placement(bench.state, decode_event(json.dumps(event)), slices, bench.now_ms)
        bench.state, bench.rebuilt = apply(bench.state, record), apply(bench.rebuilt, record)
        bench.records.append(record)
        bench._watch(event, [command])
        return describe(
            bench.send("command.succeeded", job=job, generation=command.generation), "job_started"
        )

    def settle(self):
        """Confirm commands, oldest first, until none is open."""
        return describe(self.bench.settle(), "job_started")

    def confirm(self, job):
        """Confirm the job's oldest open command."""
        return describe(self.bench.confirm(next(each for each in self.bench.open if each.job == job)))

    def wait(self, seconds):
        known = len(self.bench.records)
        self.bench.advance(int(seconds))
        records = self.bench.records[known:]
        return [f"at {clock(each.time_ms)}: {line}" for each in records for line in describe(each.decisions)]

    def work(self, seconds):
        """Like `wait`, but workers confirm each command at once."""
        bench, lines = self.bench, self.settle()
        until_ms = bench.now_ms + 1000 * int(seconds)
        while (due_ms := next_deadline_ms(bench.state)) is not None and due_ms <= until_ms:
            bench.now_ms = max(bench.now_ms, due_ms)
            decisions = bench.advance(0) + bench.settle()
            lines += [f"at {clock(bench.now_ms)}: {line}" for line in describe(decisions, "job_started")]
        bench.now_ms = until_ms
        return lines

    def terms(self, job):
        """What the job's newest command tells an executor about restarting."""
        decisions = (each for record in self.bench.records for each in record.decisions)
        *_, last = (each for each in decisions if isinstance(each, BaseCommand) and each.job == job)
        names = (
            "recovery",
            "attempt",
            "planned",
            "restart_generation",
            "slice_generations",
            "rank_generations",
        )
        return [", ".join(f"{name} {value}" for name in names if (value := getattr(last, name)))]

    def explain(self, job):
        answer = explain.explain(self.bench.state, job, self.bench.now_ms)
        start = "unknown" if answer.expected_start_ms is None else clock(answer.expected_start_ms)
        return [f"{answer.job.reason}; {answer.ahead} ahead; start {start}", f"remedy: {answer.remedy}"]

    def racks(self):
        return [" ".join(views.rack_names(self.bench.state))]

    def deadline(self):
        at_ms = next_deadline_ms(self.bench.state)
        return ["none" if at_ms is None else clock(at_ms)]

    def job(self, name):
        status = self.bench.job(name)
        return [f"{name} is {status.state}: {status.reason}"]

    def nodes(self, rack):
        nodes = sorted(views.rack_status(self.bench.state, rack).nodes, key=lambda node: node.state)
        groups = groupby(nodes, lambda node: node.state)
        return [", ".join(f"{state} {short(each.node for each in group)}" for state, group in groups)]

    def event(self, kind, name=None, **fields):
        if kind == "policy.changed":
            fields = {"settings": fields}
        elif name is not None:
            subject = kind.partition(".")[0]
            fields[{"command": "job", "maintenance": "name"}.get(subject, subject)] = name
        if kind == "command.succeeded":
            answered = name, fields["generation"]
            self.bench.open = [each for each in self.bench.open if (each.job, each.generation) != answered]
        return describe(self.bench.send(kind, **fields))

    def play(self, line):
        if repeat := re.search(r"\{(\d+)\.\.(\d+)\}", line):
            numbers = range(int(repeat[1]), int(repeat[2]) + 1)
            return [answer for n in numbers for answer in self.play(line.replace(repeat[0], str(n)))]
        verb, *words = shlex.split(line)
        names, fields = [word for word in words if "=" not in word], {}
        for key, _, text in (word.partition("=") for word in words if "=" in word):
            outer, _, inner = key.partition(".")
            fields[outer] = fields.get(outer, {}) | {inner: value_of(text)} if inner else value_of(text)
        return self.event(verb, *names, **fields) if "." in verb else getattr(self, verb)(*names, **fields)


def value_of(text):
    if text.startswith("@"):
        return format_time(START_MS + 1000 * int(text[1:]))
    if text.startswith("["):
        return [item for item in text[1:-1].split(",") if item]
    return json.loads(text) if re.fullmatch(r"-?\d+|true|false", text) else text


def slice_of(text):
    """r0[0-2,7] or r0[3] gpus 0,1, as an answer has it."""
    rack, runs, gpus = re.fullmatch(r"(\w+)\[(.+)\](?: gpus (.+))?", text).groups()
    ends = ([int(number) for number in run.split("-")] for run in runs.split(","))
    nodes = tuple(f"{rack}n{number}" for run in ends for number in range(run[0], run[-1] + 1))
    return Slice(rack, nodes, gpus and tuple(map(int, gpus.split(","))))


def cases(path):
    return re.split(r"(?m)^(?=== )", path.read_text(encoding="utf-8"))[1:]


def answered(case):
    """The case with the reducer's answers in place of the expected ones."""
    player, lines = Player(), []
    for line in case.splitlines():
        if not line.startswith(" "):
            lines.append(line)
        if line.startswith(">"):
            lines += [f"    {answer}" for answer in player.play(line[1:])]
            player.bench.check_books()
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("path", "case"),
    [pytest.param(p, case, id=f"{p.stem}: {case.splitlines()[0][3:]}") for p in FILES for case in cases(p)],
)
def test_transcript(path, case):
    actual = answered(case)
    if REWRITE and actual != case:
        path.write_text(path.read_text(encoding="utf-8").replace(case, actual), encoding="utf-8")
        pytest.skip("rewritten")
    assert actual.splitlines() == case.splitlines()
