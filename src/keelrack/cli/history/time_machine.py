"""Answers the questions of `keelrack replay`, and prints the answers."""

import gc
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from urllib.parse import urlencode

import click
from msgspec.structs import asdict

from keelrack.cli.common.output import console, print_json
from keelrack.cli.render import print_explanation, print_status
from keelrack.cli.render.history import (
    MOST_ROWS,
    print_changes,
    print_comparison,
    print_entry,
    print_found,
    print_verification,
    tally,
)
from keelrack.cli.render.status import MOST_JOBS
from keelrack.cli.render.terminal import printable, say
from keelrack.core import State
from keelrack.core.queries import views
from keelrack.core.queries.explain import explain
from keelrack.events.errors import KeelrackError
from keelrack.events.schema import format_time, limits, type_of
from keelrack.events.words import count
from keelrack.replay.journal.excerpt import open_excerpt, write_excerpt
from keelrack.replay.journal.files import read_journal
from keelrack.replay.journal.rebuild import Rebuilt, Until, check_stretch, is_since, rebuild, states
from keelrack.replay.journal.redact import redact_record
from keelrack.replay.journal.verify import verify
from keelrack.replay.stories.changes import changes
from keelrack.replay.stories.conditions import find, parse_condition
from keelrack.replay.stories.story import Entry, Subject, tell
from keelrack.replay.transcripts.cutting import cut_transcript
from keelrack.replay.whatif.alteration import Change
from keelrack.replay.whatif.comparison import compare
from keelrack.replay.whatif.past import read_past

_PROGRESS_S = 3


class TimeMachine:
    """One question about the records of one file from `since` to `until`."""

    def __init__(self, file: str, since: Until | None, until: Until | None, as_json: bool) -> None:
        check_stretch(since, until)
        self._since, self._until, self._as_json = since, until, as_json
        self._console = console()
        gc.set_threshold(100_000)  # records pile up and hold no cycles, so looking for cycles is wasted
        self._journal = read_journal(file)

    def status(self, everything: bool) -> None:
        (state, seq, time_ms, records), decisions = self._rebuild()
        status = (
            views.status(state, time_ms, limits.CLUSTER_JOBS) if everything else views.status(state, time_ms)
        )
        counts = dict(decisions.most_common())
        if self._as_json:
            print_json({"seq": seq, "records": records, "decisions": counts, **asdict(status)})
            return
        done = "Decided the events into" if self._journal.decided else "Rebuilt"
        say(
            self._console,
            f"{done} {count(records, 'record')}, up to record {seq}. Decisions: {tally(counts)}.",
        )
        say(self._console)
        print_status(self._console, status, None if everything else MOST_JOBS)

    def explain(self, job: str) -> None:
        (state, seq, time_ms, _), _ = self._rebuild()
        if (explanation := explain(state, job, time_ms)) is None:
            raise KeelrackError(
                f"no job {job!r} is known as of record {seq}; --job tells when it was there, if it ever was"
            )
        if self._as_json:
            print_json(explanation)
        else:
            say(self._console, f"As of record {seq}, {format_time(time_ms)}", "dim")
            print_explanation(self._console, explanation, time_ms)

    def changes(self, since: Until, everything: bool) -> None:
        with self._patience():
            result = changes(self._journal, since, self._until)
        self._note_early_end(result.end.seq)
        if self._as_json:
            print_json(result)
        else:
            print_changes(self._console, result, None if everything else MOST_ROWS)

    def story(self, subject: Subject | None) -> None:
        if self._as_json:
            print_json(list(self._entries(subject)))
            return
        entry = None
        for entry in self._entries(subject):
            print_entry(entry)
        if entry is None:
            say(self._console, "Nothing to tell in that stretch of the journal.")

    def _entries(self, subject: Subject | None) -> Iterator[Entry]:
        state = self._journal.start_state()
        known = subject is None or _is_there(state, subject)
        for before, record, after in states(self._journal, self._until):
            state = after
            wanted = is_since(record, self._since)
            if (wanted or not known) and (entry := tell(before, record, subject)):
                known = True
                if wanted:
                    yield entry
        if subject and not known:
            others = (subject._replace(kind=kind) for kind in ("job", "node", "rack"))
            hint = next(
                (f"; it is a {each.kind}: use --{each.kind}" for each in others if _is_there(state, each)), ""
            )
            stretch = " up to there" if self._until else ""
            raise KeelrackError(f"{self._journal.name} has no {subject.kind} {subject.name!r}{stretch}{hint}")

    def verify(self) -> None:
        if self._journal.decided:
            _note("this is an event file and records no decisions, so the policy can only agree with itself")
        with self._patience():
            result = verify(self._journal, self._until)
        if self._as_json:
            print_json(result)
        else:
            print_verification(self._console, result)
        if result.difference or not result.passed:
            sys.exit(1)

    def find(self, texts: Sequence[str], subject: Subject | None) -> None:
        conditions = [parse_condition(text, subject) for text in texts]
        with self._patience():
            found = find(self._journal, conditions, subject, since=self._since, until=self._until)
        if self._as_json:
            print_json(found)
        else:
            print_found(self._console, " and ".join(texts), subject, found)
        if found is None:
            sys.exit(1)

    def what_if(self, change: Change, out: str | None, redact: bool) -> None:
        from keelrack.replay.tables import what_if_table
        from keelrack.replay.whatif.weighing import weigh

        with self._patience("Simulating"):
            past = read_past(self._journal, self._since, self._until)
            if out is None:
                result = weigh(past, change)
            else:
                with open_excerpt(out, past.start, past.after_seq, redact=redact) as writer:
                    result = weigh(past, change, lambda _, r: writer.write(redact_record(r) if redact else r))
        if out == "-":
            return
        if self._as_json:
            print_json(result)
            return
        self._console.print(what_if_table(result))
        if out is not None:
            say(self._console, f"Wrote the run's {count(int(result.changed.records), 'record')} to {out}.")

    def compare(self, change: Change, job: str | None, everything: bool) -> None:
        with self._patience("Simulating"):
            result = compare(read_past(self._journal, self._since, self._until), change, job)
        if self._as_json:
            print_json(result)
        else:
            print_comparison(self._console, result, everything)

    def transcript(self, job: str | None, everything: bool) -> None:
        said_at = time.monotonic()

        def progress(inputs: int) -> None:
            nonlocal said_at
            if time.monotonic() - said_at > _PROGRESS_S:
                _note(f"trying a case of {count(inputs, 'input')}")
                said_at = time.monotonic()

        with self._patience("Cutting down"):
            text = cut_transcript(
                self._journal, job, since=self._since, until=self._until, whole=everything, progress=progress
            )
        if self._as_json:
            print_json({"transcript": text})
        else:
            click.echo(text, nl=False)

    def write(self, out: str, redact: bool) -> None:
        written = write_excerpt(self._journal, out, since=self._since, until=self._until, redact=redact)
        if out != "-" and self._as_json:
            print_json({"journal": out, "records": written, "redacted": redact})
        elif out != "-":
            say(self._console, f"Wrote {count(written, 'redacted record' if redact else 'record')} to {out}.")

    def serve(self, port: int, subject: Subject | None) -> None:
        from keelrack.workers.dashboard.recorded import HOST, record_journal, recorded_dashboard
        from keelrack.workers.hosting.http import listen, serve_http
        from keelrack.workers.hosting.service import ServiceOptions, run_service

        with listen(HOST, port) as listener:
            with self._patience():
                timeline = record_journal(self._journal, self._until)
            app = recorded_dashboard(timeline, os.path.basename(self._journal.name.rstrip("/")))
            opening = {"at": _spelled(self._since)} if self._since else {}
            opening |= {subject.kind: subject.name} if subject else {}
            url = f"http://{HOST}:{listener.getsockname()[1]}/{'#' if opening else ''}{urlencode(opening)}"

            async def main() -> None:
                # Only now is a signal a clean stop, so only now is the address given out.
                if self._as_json:
                    print_json({"url": url})
                else:
                    click.echo(f"The dashboard is at {url}\nPress Ctrl-C to stop.")
                await serve_http(app, listener)

            run_service(main, ServiceOptions(log_level="warning", log_format="text"))

    def _rebuild(self) -> tuple[Rebuilt, Counter[str]]:
        """The state at `until`, and the decisions that led there by type."""
        decisions: Counter[str] = Counter()
        with self._patience():
            rebuilt = rebuild(
                self._journal, self._until, lambda record: decisions.update(map(type_of, record.decisions))
            )
        self._note_early_end(rebuilt.seq)
        return rebuilt, decisions

    def _patience(self, doing: str = "Reading") -> AbstractContextManager[object]:
        """A spinner, where a person is watching."""
        errors = console(stderr=True)
        return errors.status(f"{doing} the journal") if errors.is_terminal else nullcontext()

    def _note_early_end(self, seq: int) -> None:
        if self._until and self._until.seq is not None and seq < self._until.seq:
            _note(f"{self._journal.name} ends at record {seq}, before record {self._until.seq}")


def _is_there(state: State, subject: Subject) -> bool:
    look = {"job": views.job_status, "node": views.rack_of, "rack": views.rack_status}[subject.kind]
    return look(state, subject.name) is not None


def _spelled(point: Until) -> str:
    return str(point.seq) if point.time_ms is None else format_time(point.time_ms)


def _note(text: str) -> None:
    click.echo(f"keelrack: note: {printable(text)}", err=True)
