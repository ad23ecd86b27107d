"""Decides an event file as its writer meant it, and says what did not fit.

Another system's log tells when its jobs ended there. Here they may have started later, or not at all, and
our commands have other numbers. Taken literally, such an end is rejected and the job runs for ever.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import islice, pairwise

from msgspec.structs import replace

from keelrack.core.books.admission import objection
from keelrack.core.books.repeats import identity
from keelrack.core.queries import views
from keelrack.events.eventfile import Warn
from keelrack.events.schema import (
    Event,
    JobCancelled,
    JobCompleted,
    JobStarted,
    JobSubmitted,
    Place,
    Record,
    Reject,
)
from keelrack.events.words import count, duration
from keelrack.replay.journal.decide import CommandReport, Playback, decide_events, times_of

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
class _Line:
    number: int
    time_ms: int
    event: Event
    last_word: bool = False  # the file says no more of this run of the job


class _Misfits:
    """Warns of the first of each kind at once, since the reader may stop early, and counts the rest."""

    def __init__(self, file: str, warn: Warn) -> None:
        self._file, self._warn = file, warn
        self._counts: Counter[str] = Counter()

    def note(self, kind: str, line: _Line, text: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] == 1:
            self._warn(f"{self._file}, line {line.number}: {text}")

    def sum_up(self) -> None:
        if totals := [f"{number:,} {_TOTALS[kind]}" for kind, number in self._counts.items() if number > 1]:
            self._warn(f"{self._file}: in all, {'; '.join(totals)}")


def decide_log(file: str, numbered: Sequence[tuple[int, Event]], warn: Warn) -> Iterator[Record]:
    """The journal of an event file. `numbered` has each event with the number of its line."""
    events = [event for _, event in numbered]
    lines = [_Line(n, time_ms, event) for (n, event), time_ms in zip(numbered, times_of(events), strict=True)]
    lines.sort(key=lambda line: line.time_ms)
    misfits = _Misfits(file, warn)
    if _answers_our_commands(events):
        yield from _literally(lines, misfits)
    else:
        yield from _Translation(_with_ends_in_place(lines, misfits), misfits).records()
    misfits.sum_up()


def _answers_our_commands(events: Sequence[Event]) -> bool:
    """Whether it reports on at least half of its jobs, and at least half of its first reports fit."""
    jobs = {event.job for event in events if isinstance(event, JobSubmitted)}
    reported = jobs & {event.job for event in events if isinstance(event, CommandReport)}
    if not reported or 2 * len(reported) < len(jobs):
        return False
    tried = min(_REPORTS_TRIED, sum(isinstance(event, CommandReport) for event in events))
    reports = (record for record in decide_events(events) if isinstance(record.event, CommandReport))
    return 2 * sum(_rejection(record) is None for record in islice(reports, tried)) >= tried


def _literally(lines: Sequence[_Line], misfits: _Misfits) -> Iterator[Record]:
    """The file speaks for Keelrack's own workers, so a late or missing report is part of its story."""
    playback = Playback(confirm=False)
    reported = {line.event.job for line in lines if isinstance(line.event, CommandReport)}
    for line in lines:
        yield from playback.approach(line.event, line.time_ms)
        (record,) = playback.settle(line.event, line.time_ms)
        _note_rejection(misfits, line, record)
        for job in (each.job for each in record.decisions if isinstance(each, Place)):
            if job not in reported:
                reported.add(job)
                text = f"nothing confirms the start of job {job!r}, in a file that answers other commands"
                misfits.note("unconfirmed", line, f"{text}; with no command.* events, all are confirmed")
        yield record
    yield from playback.run_until(playback.now_ms)


def _with_ends_in_place(lines: list[_Line], misfits: _Misfits) -> list[_Line]:
    """Mark the last word on each run, and put an end that is stamped too early after its submission."""
    stories: defaultdict[str, list[_Line]] = defaultdict(list)
    for line in lines:
        if not isinstance(line.event, CommandReport) and (job := getattr(line.event, "job", None)):
            stories[job].append(line)
    moved: dict[int, _Line] = {}  # by the line of the submission
    for job, story in stories.items():
        for submission, end in _early_ends(story):
            early = duration((submission.time_ms - end.time_ms) / 1000)
            text = f"job {job!r} ends {early} before its submission on line {submission.number}"
            misfits.note("skew", end, f"{text}, as when clocks differ; it is taken to end at once")
            moved[submission.number], end.time_ms, end.last_word = end, submission.time_ms, True
        for line, following in zip(story, [*story[1:], None], strict=True):
            line.last_word |= following is None or isinstance(following.event, JobSubmitted)
    early_ends = {line.number for line in moved.values()}
    kept = (line for line in lines if line.number not in early_ends)
    return [each for line in kept for each in (line, moved.get(line.number)) if each]


def _early_ends(story: Sequence[_Line]) -> Iterator[tuple[_Line, _Line]]:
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


class _Translation:
    """Workers confirm at once, and a job that is over in the file is over here."""

    def __init__(self, lines: Sequence[_Line], misfits: _Misfits) -> None:
        self._lines, self._misfits = lines, misfits
        self._playback = Playback(confirm=True)
        submissions = (line.event for line in lines if isinstance(line.event, JobSubmitted))
        self._awaited = {name for each in submissions for name in (*each.after, *each.after_any)}
        self._over: dict[str, _Line] = {}  # the ends of jobs that may still be here
        self._checks: list[tuple[int, str, int]] = []  # when the failure on a line should have ended its job
        self._started: list[str] = []  # of the jobs that are over

    def records(self) -> Iterator[Record]:
        for line in self._lines:
            while self._checks and self._checks[0][0] <= line.time_ms:
                time_ms, job, number = heappop(self._checks)
                yield from self._watched(self._playback.run_until(time_ms))
                if job in self._over and self._over[job].number == number:
                    yield from self._watched(self._withdraw(job, time_ms))
            yield from self._watched(self._playback.approach(line.event, line.time_ms))
            yield from self._watched(self._take(line))
        yield from self._watched(self._playback.run_until(self._playback.now_ms))

    def _watched(self, records: Iterable[Record]) -> Iterator[Record]:
        """A job that was kept only for the sake of those that run after it ends as soon as it starts."""
        for record in records:
            yield record
            self._started += [
                each.job
                for each in record.decisions
                if isinstance(each, JobStarted) and each.job in self._over
            ]
            while self._started and record.seq == self._playback.decider.seq:
                end = self._over.get(job := self._started.pop())
                if end and isinstance(end.event, JobCompleted) and end.event.outcome == "succeeded":
                    del self._over[job]
                    sent = self._playback.settle(replace(end.event, generation=None), record.time_ms)
                    yield from self._watched(sent)

    def _take(self, line: _Line) -> Iterator[Record]:
        event = line.event
        if (key := identity(event)) is not None and key in self._playback.decider.state.seen:
            yield from self._playback.settle(event, line.time_ms)
        elif isinstance(event, CommandReport):
            text = "the file's reports do not answer Keelrack's commands, so they are left out"
            self._misfits.note("stray", line, f"{text} and each command is confirmed at once")
        elif isinstance(event, JobCompleted):
            yield from self._complete(line, event)
        else:
            if isinstance(event, JobSubmitted) and event.job in self._over:
                yield from self._withdraw(event.job, line.time_ms)
            yield from self._send(line, event)

    def _complete(self, line: _Line, event: JobCompleted) -> Iterator[Record]:
        state, name = self._playback.decider.state, event.job
        job = views.job_status(state, name)
        if job is None or job.state == "ended":
            yield from self._send(line, event)
            return
        failed = event.outcome == "failed"
        # A failure may be one of several tries, or the echo of a node's.
        final = not failed or (line.last_word and not state.jobs[name].spec.retries)
        if final and not job.slices:
            self._over[name] = line
            kept = not failed and name in self._awaited
            fate = (
                "others run after it, so it ends when it starts"
                if kept
                else "it leaves the queue as cancelled"
            )
            self._misfits.note("waiting", line, f"job {name!r} ends while it still waits here; {fate}")
            if not kept:
                yield from self._cancel(name, line.time_ms)
            return
        plain = replace(event, generation=None)
        if objection(state, event, line.time_ms) and not objection(state, plain, line.time_ms):
            text = (
                f"generation {event.generation} is not that of job {name!r} here, which is {job.generation}"
            )
            self._misfits.note("generation", line, f"{text}; the job ends all the same")
            event = plain
        if failed and final:
            self._over[name] = line
            heappush(self._checks, (line.time_ms + 1000 * state.settings.failure_grace_s, name, line.number))
        yield from self._send(line, event)

    def _withdraw(self, name: str, time_ms: int) -> Iterator[Record]:
        """End a job that is over in the file, unless it has ended by itself."""
        job, line = views.job_status(self._playback.decider.state, name), self._over[name]
        if job is None or job.state == "ended":
            del self._over[name]
            return
        if isinstance(line.event, JobCompleted) and line.event.outcome == "failed":
            late = count((time_ms - line.time_ms) // 1000, "second")
            text = f"job {name!r} fails for good in the file, and is still here {late} later"
            self._misfits.note("outlived", line, f"{text}; it is cancelled")
        yield from self._cancel(name, time_ms)

    def _cancel(self, name: str, time_ms: int) -> list[Record]:
        end = self._over.pop(name).event
        assert isinstance(end, JobCompleted)
        metadata = {**(end.metadata or {}), "outcome_elsewhere": end.outcome}
        return self._playback.settle(JobCancelled(job=name, metadata=metadata), time_ms)

    def _send(self, line: _Line, event: Event) -> list[Record]:
        records = self._playback.settle(event, line.time_ms)
        _note_rejection(self._misfits, line, records[0])
        return records


def _rejection(record: Record) -> str | None:
    return next((each.reason for each in record.decisions if isinstance(each, Reject)), None)


def _note_rejection(misfits: _Misfits, line: _Line, record: Record) -> None:
    if (reason := _rejection(record)) is not None:
        misfits.note("rejected", line, f"the event was rejected and changed nothing: {reason}")
