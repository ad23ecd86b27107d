"""Answers the questions of `keelrack replay`, and prints the answers."""

import gc
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from urllib.parse import urlencode

import click
from msgspec.structs import asdict

from keelrack.cli.common.output import console, note, print_json, show, tell, wants_json
from keelrack.cli.render import history as render
from keelrack.cli.render import print_explanation, print_status
from keelrack.cli.render.status import MOST_JOBS
from keelrack.core import State
from keelrack.core.queries import views
from keelrack.core.queries.explain import explain
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import format_time, limits, type_of
from keelrack.events.words import count
from keelrack.replay.journal.excerpt import open_excerpt, write_excerpt
from keelrack.replay.journal.files import Journal, read_journal
from keelrack.replay.journal.rebuild import Rebuilt, Until, check_stretch, is_since, rebuild, states
from keelrack.replay.journal.redact import redact_record
from keelrack.replay.journal.verify import verify
from keelrack.replay.stories import story
from keelrack.replay.stories.changes import changes
from keelrack.replay.stories.conditions import find, parse_condition
from keelrack.replay.stories.story import StoryEntry, Subject
from keelrack.replay.tables import what_if_table
from keelrack.replay.transcripts.cutting import cut_transcript
from keelrack.replay.whatif.alteration import Change
from keelrack.replay.whatif.comparison import compare
from keelrack.replay.whatif.past import read_past
from keelrack.replay.whatif.weighing import weigh

_PROGRESS_S = 3


@dataclass
class TimeMachine:
    """One question about the records of one file from `since` to `until`. With `everything`, none is cut."""

    file: str
    since: Until | None
    until: Until | None
    subject: Subject | None
    everything: bool

    @cached_property
    def _journal(self) -> Journal:
        check_stretch(self.since, self.until)
        gc.set_threshold(100_000)  # records pile up and hold no cycles, so looking for cycles is wasted
        return read_journal(self.file)

    def status(self) -> None:
        (state, seq, time_ms, records), decisions = self._rebuild()
        status = views.status(state, time_ms, limits.CLUSTER_JOBS if self.everything else views.MOST_WAITING)
        counts = dict(decisions.most_common())
        if wants_json():
            print_json({"seq": seq, "records": records, "decisions": counts, **asdict(status)})
            return
        done = "Decided the events into" if self._journal.decided else "Rebuilt"
        tell(f"{done} {count(records, 'record')}, up to record {seq}. Decisions: {render.tally(counts)}.")
        tell("")
        print_status(console(), status, None if self.everything else MOST_JOBS)

    def explain(self, job: str) -> None:
        (state, seq, time_ms, _), _ = self._rebuild()
        if (explanation := explain(state, job, time_ms)) is None:
            raise KeelrackError(
                f"no job {job!r} is known as of record {seq}; --job tells when it was there, if it ever was"
            )
        tell(f"As of record {seq}, {format_time(time_ms)}")
        show(explanation, lambda out, result: print_explanation(out, result, time_ms))

    def changes(self, since: Until) -> None:
        with _patience():
            result = changes(self._journal, since, self.until)
        self._note_early_end(result.end.seq)
        show(result, partial(render.print_changes, everything=self.everything))

    def story(self) -> None:
        if wants_json():
            print_json(list(self._entries()))
            return
        entry = None
        for entry in self._entries():
            render.print_entry(entry)
        if entry is None:
            tell("Nothing to tell in that stretch of the journal.")

    def _entries(self) -> Iterator[StoryEntry]:
        subject, state = self.subject, self._journal.start_state()
        known = subject is None or _is_there(state, subject)
        for before, record, after in states(self._journal, self.until):
            state = after
            wanted = is_since(record, self.since)
            if (wanted or not known) and (entry := story.tell(before, record, subject)):
                known = True
                if wanted:
                    yield entry
        if subject and not known:
            others = (subject._replace(kind=kind) for kind in ("job", "node", "rack"))
            hints = (f"; it is a {each.kind}: use --{each.kind}" for each in others if _is_there(state, each))
            hint = next(hints, "")
            stretch = " up to there" if self.until else ""
            raise KeelrackError(f"{self._journal.name} has no {subject.kind} {subject.name!r}{stretch}{hint}")

    def verify(self) -> None:
        if self._journal.decided:
            note("note: an event file records no decisions, so the policy can only agree with itself")
        with _patience():
            result = verify(self._journal, self.until)
        show(result, render.print_verification)
        if result.difference or not result.passed:
            sys.exit(1)

    def find(self, texts: Sequence[str]) -> None:
        conditions = [parse_condition(text, self.subject) for text in texts]
        with _patience():
            found = find(self._journal, conditions, self.subject, since=self.since, until=self.until)
        show(found, partial(render.print_finding, conditions=" and ".join(texts), subject=self.subject))
        if found is None:
            sys.exit(1)

    def what_if(self, change: Change, out: str | None, redact: bool) -> None:
        with _patience("Simulating"):
            past = read_past(self._journal, self.since, self.until)
            if out is None:
                result = weigh(past, change)
            else:
                with open_excerpt(out, past.start, past.after_seq, redact=redact) as writer:
                    result = weigh(past, change, lambda _, r: writer.write(redact_record(r) if redact else r))
        if out != "-":
            show(result, lambda console, _: console.print(what_if_table(result)))
        if out not in (None, "-"):
            tell(f"Wrote the run's {count(int(result.changed.records), 'record')} to {out}.")

    def compare(self, change: Change, job: str | None) -> None:
        with _patience("Simulating"):
            result = compare(read_past(self._journal, self.since, self.until), change, job)
        show(result, partial(render.print_comparison, everything=self.everything))

    def transcript(self, job: str | None) -> None:
        said_at = time.monotonic()

        def progress(inputs: int) -> None:
            nonlocal said_at
            if time.monotonic() - said_at > _PROGRESS_S:
                note(f"note: trying a case of {count(inputs, 'input')}")
                said_at = time.monotonic()

        with _patience("Cutting down"):
            text = cut_transcript(
                self._journal,
                job,
                since=self.since,
                until=self.until,
                whole=self.everything,
                progress=progress,
            )
        show({"transcript": text}, lambda *_: click.echo(text, nl=False))

    def write(self, out: str, redact: bool) -> None:
        written = write_excerpt(self._journal, out, since=self.since, until=self.until, redact=redact)
        said = f"Wrote {count(written, 'redacted record' if redact else 'record')} to {out}."
        if out != "-":
            show({"journal": out, "records": written, "redacted": redact}, said)

    def serve(self, port: int) -> None:
        from keelrack.workers.dashboard.recorded import HOST, record_journal, recorded_dashboard
        from keelrack.workers.hosting.http import listen, serve_http
        from keelrack.workers.hosting.service import ServiceOptions, run_service

        with listen(HOST, port) as listener:
            with _patience():
                timeline = record_journal(self._journal, self.until)
            app = recorded_dashboard(timeline, os.path.basename(self._journal.name.rstrip("/")))
            opening = {"at": _spelled(self.since)} if self.since else {}
            opening |= {self.subject.kind: self.subject.name} if self.subject else {}
            url = f"http://{HOST}:{listener.getsockname()[1]}/{'#' if opening else ''}{urlencode(opening)}"

            async def main() -> None:
                # Only now is a signal a clean stop, so only now is the address given out.
                show({"url": url}, lambda *_: click.echo(f"The dashboard is at {url}\nPress Ctrl-C to stop."))
                await serve_http(app, listener)

            run_service(main, ServiceOptions(log_level="warning", log_format="text"))

    def _rebuild(self) -> tuple[Rebuilt, Counter[str]]:
        """The state at `until`, and the decisions that led there by type."""
        decisions: Counter[str] = Counter()
        with _patience():
            rebuilt = rebuild(
                self._journal, self.until, lambda record: decisions.update(map(type_of, record.decisions))
            )
        self._note_early_end(rebuilt.seq)
        return rebuilt, decisions

    def _note_early_end(self, seq: int) -> None:
        if self.until and self.until.seq is not None and seq < self.until.seq:
            note(f"note: {self._journal.name} ends at record {seq}, before record {self.until.seq}")


def _is_there(state: State, subject: Subject) -> bool:
    look = {"job": views.job_status, "node": views.rack_of, "rack": views.rack_status}[subject.kind]
    return look(state, subject.name) is not None


def _spelled(point: Until) -> str:
    return str(point.seq) if point.time_ms is None else format_time(point.time_ms)


def _patience(doing: str = "Reading") -> AbstractContextManager[object]:
    """A spinner, where a person is watching."""
    errors = console(stderr=True)
    return errors.status(f"{doing} the journal") if errors.is_terminal else nullcontext()
