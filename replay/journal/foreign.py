"""Decides an event file as its writer meant it, and says what did not fit.

Another system's log tells when its jobs ended there. Here they may have started later, or not at all, and
our commands have other numbers. Taken literally, such an end is rejected and the job runs for ever.

So a file is played in one of two ways. `_Playback` sends each event as it stands, and suits a file that
answers Keelrack's own commands. `_Translation` plays the workers itself, and sees to it that a job which is
over in the file comes to an end here too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import islice, pairwise

from msgspec.structs import replace

from keelrack.core.books.admission import objection
from keelrack.core.books.repeats import identity
from keelrack.events.eventfile import Warn
from keelrack.events.schema import (
    BaseCommand,
    ClockTicked,
    Event,
    JobCancelled,
    JobCompleted,
    JobStarted,
    JobSubmitted,
    Place,
    Record,
    Reject,
    SchedulerResumed,
    to_ms,
)
from keelrack.events.words import count, duration
from keelrack.replay.journal.decide import FIRST, CommandReport, Decider, Driver

MOST_SKEW_MS = 300_000  # between the clocks that stamp a job's submission and its end
_REPORTS_TRIED = 20

# How each kind of misfit is counted, once the file has been read.
_TOTALS = {
    "skew": "ends were stamped before their submissions",
    "waiting": "jobs ended in the file while they waited here",
    "outlived": "jobs failed in the file and would have lived on here",
    "generation": "ends had a generation that does not fit",
    "stray": "reports on commands were left out",
    "unconfirmed": "jobs had nobody to confirm their commands",
    "rejected": "events were rejected",
}


@dataclass(slots=True)
class _EventLine:
    number: int
    time_ms: int
    event: Event
    last_word: bool = False  # the file says no more of this run of the job


def decide_log(file: str, numbered: Sequence[tuple[int, Event]], warn: Warn) -> Iterator[Record]:
    """The journal of an event file. `numbered` has each event with the number of its line.

    An event with no `time` has that of the event before it, or at the top the file's earliest.
    """
    lines, time_ms = [], min((to_ms(event.time) for _, event in numbered if event.time), default=0)
    for number, event in numbered:
        time_ms = to_ms(event.time) if event.time else time_ms
        lines.append(_EventLine(number, time_ms, event))
    lines.sort(key=lambda line: line.time_ms)
    player = (_Playback if _answers_our_commands(lines) else _Translation)(file, lines, warn)
    yield from player.records()
    if totals := [f"{number:,} {_TOTALS[kind]}" for kind, number in player.misfits.items() if number > 1]:
        warn(f"{file}: in all, {'; '.join(totals)}")


def _answers_our_commands(lines: list[_EventLine]) -> bool:
    """Whether it reports on at least half of its jobs, and at least half of its first reports fit."""
    jobs = {line.event.job for line in lines if isinstance(line.event, JobSubmitted)}
    reports = [line.event.job for line in lines if isinstance(line.event, CommandReport)]
    if not jobs or 2 * len(jobs.intersection(reports)) < len(jobs):
        return False
    tried, records = min(_REPORTS_TRIED, len(reports)), _Playback("", lines, lambda _: None).records()
    answers = (record for record in records if isinstance(record.event, CommandReport))
    return 2 * sum(_rejection(record) is None for record in islice(answers, tried)) >= tried


class _Playback(Driver):
    """The file speaks for Keelrack's own workers, so a late or missing report is part of its story."""

    def __init__(self, file: str, lines: list[_EventLine], warn: Warn) -> None:
        super().__init__(Decider())
        self._file, self._lines, self._warn = file, lines, warn
        self.misfits: Counter[str] = Counter()

    def records(self) -> Iterator[Record]:
        """With a tick at each deadline between the events. The clock stops at the last event."""
        reported = {line.event.job for line in self._lines if isinstance(line.event, CommandReport)}
        for line in self._lines:
            yield from self._approach(line)
            (record,) = self._send(line, line.event)
            for job in (each.job for each in record.decisions if isinstance(each, Place)):
                if job not in reported:
                    reported.add(job)
                    text = f"nothing confirms the start of job {job!r}, in a file that answers other commands"
                    self._note("unconfirmed", line, f"{text}; with no command.* events, all are confirmed")
            yield record
        yield from self.run_until(self.now_ms)

    def _approach(self, line: _EventLine) -> Iterator[Record]:
        """The ticks that come before this line. No timeout runs while the scheduler is away."""
        if isinstance(line.event, ClockTicked):  # it stands for the tick of its own moment
            yield from self.run_until(line.time_ms - 1)
        elif not isinstance(line.event, SchedulerResumed):
            yield from self.run_until(line.time_ms)

    def _settle(self, event: Event, time_ms: int) -> list[Record]:
        """The event's own record, and then those of any confirmations."""
        return [self.send(event, time_ms), *self.run(lambda _, order: order == FIRST)]

    def _send(self, line: _EventLine, event: Event) -> list[Record]:
        records = self._settle(event, line.time_ms)
        if (reason := _rejection(records[0])) is not None:
            self._note("rejected", line, f"the event was rejected and changed nothing: {reason}")
        return records

    def _note(self, kind: str, line: _EventLine, text: str) -> None:
        """Warn of the first misfit of each kind at once, since the reader may stop early."""
        self.misfits[kind] += 1
        if self.misfits[kind] == 1:
            self._warn(f"{self._file}, line {line.number}: {text}")


class _Translation(_Playback):
    """Workers confirm at once, and a job that is over in the file is over here."""

    def __init__(self, file: str, lines: list[_EventLine], warn: Warn) -> None:
        super().__init__(file, lines, warn)
        submissions = (line.event for line in lines if isinstance(line.event, JobSubmitted))
        self._awaited = {name for each in submissions for name in (*each.after, *each.after_any)}
        self._over: dict[str, tuple[_EventLine, JobCompleted]] = {}  # the ends of jobs that may still be here
        self._checks: list[tuple[int, str, int]] = []  # when the failure on a line should have ended its job
        self._started: list[str] = []  # of the jobs that are over

    def records(self) -> Iterator[Record]:
        for line in self._with_ends_in_place():
            while self._checks and self._checks[0][0] <= line.time_ms:
                time_ms, job, number = heappop(self._checks)
                yield from self._watched(self.run_until(time_ms))
                if job in self._over and self._over[job][0].number == number:
                    yield from self._watched(self._withdraw(job, time_ms))
            yield from self._watched(self._approach(line))
            yield from self._watched(self._take(line))
        yield from self._watched(self.run_until(self.now_ms))

    def _took(self, record: Record) -> None:
        for each in record.decisions:
            if isinstance(each, BaseCommand):  # before any tick, even one that is overdue
                self.confirm(each, 0)
            elif isinstance(each, JobStarted) and each.job in self._over:
                self._started.append(each.job)

    def _with_ends_in_place(self) -> list[_EventLine]:
        """Mark the last word on each run, and put an end that is stamped too early after its submission."""
        stories: defaultdict[str, list[_EventLine]] = defaultdict(list)
        for line in self._lines:
            if not isinstance(line.event, CommandReport) and (job := getattr(line.event, "job", None)):
                stories[job].append(line)
        moved: dict[int, _EventLine] = {}  # by the line of the submission
        for job, story in stories.items():
            for submission, end in _early_ends(story):
                early = duration((submission.time_ms - end.time_ms) / 1000)
                text = f"job {job!r} ends {early} before its submission on line {submission.number}"
                self._note("skew", end, f"{text}, as when clocks differ; it is taken to end at once")
                moved[submission.number], end.time_ms, end.last_word = end, submission.time_ms, True
            for line, following in zip(story, [*story[1:], None], strict=True):
                line.last_word |= following is None or isinstance(following.event, JobSubmitted)
        early_ends = {line.number for line in moved.values()}
        kept = (line for line in self._lines if line.number not in early_ends)
        return [each for line in kept for each in (line, moved.get(line.number)) if each]

    def _watched(self, records: Iterable[Record]) -> Iterator[Record]:
        """A job that was kept only for the sake of those that run after it ends as soon as it starts."""
        for record in records:
            yield record
            while self._started and record.seq == self.scheduler.seq:
                _, end = self._over.get(job := self._started.pop(), (None, None))
                if end and end.outcome == "succeeded":
                    del self._over[job]
                    yield from self._watched(self._settle(replace(end, generation=None), record.time_ms))

    def _take(self, line: _EventLine) -> Iterator[Record]:
        event = line.event
        if (key := identity(event)) is not None and key in self.scheduler.state.seen:
            yield from self._settle(event, line.time_ms)
        elif isinstance(event, CommandReport):
            text = "the file's reports do not answer Keelrack's commands, so they are left out"
            self._note("stray", line, f"{text} and each command is confirmed at once")
        elif isinstance(event, JobCompleted):
            yield from self._complete(line, event)
        else:
            if isinstance(event, JobSubmitted) and event.job in self._over:
                yield from self._withdraw(event.job, line.time_ms)
            yield from self._send(line, event)

    def _complete(self, line: _EventLine, event: JobCompleted) -> Iterator[Record]:
        state, name = self.scheduler.state, event.job
        if (job := state.jobs.get(name)) is None:
            yield from self._send(line, event)
            return
        failed = event.outcome == "failed"
        # A failure may be one of several tries, or the echo of a node's.
        final = not failed or (line.last_word and not job.spec.retries)
        if final and not job.layout:
            self._over[name] = line, event
            text = f"job {name!r} ends while it still waits here"
            if not failed and name in self._awaited:
                self._note("waiting", line, f"{text}; others run after it, so it ends when it starts")
            else:
                self._note("waiting", line, f"{text}; it leaves the queue as cancelled")
                yield from self._cancel(name, line.time_ms)
            return
        plain = replace(event, generation=None)
        if objection(state, event, line.time_ms) and not objection(state, plain, line.time_ms):
            text = f"generation {event.generation} is not that of job {name!r} here, which is"
            self._note("generation", line, f"{text} {job.generation}; the job ends all the same")
            event = plain
        if failed and final:
            self._over[name] = line, event
            heappush(self._checks, (line.time_ms + 1000 * state.settings.failure_grace_s, name, line.number))
        yield from self._send(line, event)

    def _withdraw(self, name: str, time_ms: int) -> Iterator[Record]:
        """End a job that is over in the file, unless it has ended by itself."""
        line, end = self._over[name]
        if name not in self.scheduler.state.jobs:
            del self._over[name]
            return
        if end.outcome == "failed":
            late = count((time_ms - line.time_ms) // 1000, "second")
            text = f"job {name!r} fails for good in the file, and is still here {late} later"
            self._note("outlived", line, f"{text}; it is cancelled")
        yield from self._cancel(name, time_ms)

    def _cancel(self, name: str, time_ms: int) -> list[Record]:
        _, end = self._over.pop(name)
        metadata = {**(end.metadata or {}), "outcome_elsewhere": end.outcome}
        return self._settle(JobCancelled(job=name, metadata=metadata), time_ms)


def _early_ends(story: Sequence[_EventLine]) -> Iterator[tuple[_EventLine, _EventLine]]:
    """Each submission that would have no end, with an end just before it that no earlier run needs."""
    marks = [line for line in story if isinstance(line.event, JobSubmitted | JobCompleted | JobCancelled)]
    is_end = [not isinstance(line.event, JobSubmitted) for line in marks] + [False]
    paired = 2 * sum(is_end) == len(marks)  # then every end is needed by some run
    over_ms: int | None = -MOST_SKEW_MS  # when the run before ended; None while it goes on
    taken = False
    for at, (line, following) in enumerate(pairwise(marks)):
        if not is_end[at]:
            over_ms, taken = line.time_ms if taken else None, False
            continue
        if over_ms is not None and not is_end[at + 1] and following.time_ms - line.time_ms <= MOST_SKEW_MS:
            nearer = following.time_ms - line.time_ms <= line.time_ms - over_ms
            if taken := paired or (nearer and not is_end[at + 2]):
                yield following, line
        over_ms = line.time_ms


def _rejection(record: Record) -> str | None:
    return next((each.reason for each in record.decisions if isinstance(each, Reject)), None)
