"""The dashboard of a live cluster. It follows the journal only while somebody is looking."""

import time

import anyio
import structlog

from keelrack.core import initial_state
from keelrack.events import clock
from keelrack.events.errors import KeelrackError, NoLeader, first_error
from keelrack.events.jetstream.cluster import Cluster
from keelrack.events.jetstream.journal import JournalEntry, follow_journal, last_head
from keelrack.events.jetstream.queries import ask_settings
from keelrack.events.jetstream.streams import describe
from keelrack.events.tasks import beside, keep_trying
from keelrack.replay.stories.timeline import Recorder, Recording
from keelrack.workers.dashboard.answers import Showing
from keelrack.workers.dashboard.app import dashboard_app
from keelrack.workers.following.checkpoints import checkpoint_from, newest_checkpoint

MOST_RECORDS = 500_000
IDLE_S = 600.0
_LONGEST_READ = 2 * MOST_RECORDS  # beyond that, a shorter history is better than a longer wait
_BREATH_S = 0.2  # lets records gather, so that a busy cluster is read in a few large pieces
_RETRY_S = 2.0
_ASK_S = 1.0
_READING = "Reading the journal."
_NO_SCHEDULER = (
    "No scheduler answers, so nothing is being decided and new events are not shown. "
    "Start `keelrack scheduler` or `keelrack up`."
)

log = structlog.get_logger()


class LiveDashboard:
    """Mount `app`, and keep `run` going beside it."""

    def __init__(self, cluster: Cluster) -> None:
        self.app = dashboard_app(self._look)
        self._cluster = cluster
        self._looked_at = float("-inf")
        self._note: str | None = None
        self._current_ms: int | None = None
        self._unanswered: str | None = None  # why the scheduler gave no answer
        self._forget()

    async def run(self) -> None:
        """Runs until cancelled. Trouble is shown on the page, and never ends the gateway."""
        while True:
            await keep_trying(self._serve_visit, Exception, every_s=_RETRY_S, tell=self._show_trouble)

    async def _serve_visit(self) -> None:
        while not self._watched():  # noqa: ASYNC110 (being watched is a matter of time, not an event)
            await anyio.sleep(_BREATH_S)
        async with beside(self._check_age):
            await self._follow()
        self._forget()

    def _show_trouble(self, raised: Exception) -> None:
        error = first_error(raised)
        unexpected = None if isinstance(error, KeelrackError) else raised
        log.warning("the dashboard cannot read the journal", error=str(error), exc_info=unexpected)
        self._note = f"The journal cannot be read: {error}"

    def _look(self) -> Showing:
        self._looked_at = time.monotonic()
        note = self._note or self._unanswered
        if not self._cluster.nc.is_connected:
            note = "The connection to NATS is lost, so what is shown may be out of date."
        title = f"cluster {self._cluster.name}"
        return Showing(self._timeline, title, clock.now_ms(), note, self._ready, self._current_ms)

    def _watched(self) -> bool:
        return time.monotonic() - self._looked_at < IDLE_S

    def _forget(self) -> None:
        self._timeline = Recorder(initial_state()).timeline()
        self._ready, self._note = False, _READING
        self._current_ms = self._unanswered = None

    async def _check_age(self) -> None:
        """An idle cluster writes nothing, so only a scheduler's answer shows that the journal is current."""
        while True:
            asked_ms = clock.now_ms()
            try:
                await ask_settings(self._cluster)
                self._unanswered = None
                head = await last_head(self._cluster)
            except KeelrackError as error:
                leaderless = isinstance(error, NoLeader)
                self._unanswered = _NO_SCHEDULER if leaderless else f"The scheduler cannot be asked: {error}"
            else:
                while head and self._timeline.end.seq < head.last:  # noqa: ASYNC110 (it is seldom long)
                    await anyio.sleep(_BREATH_S)
                self._current_ms = asked_ms
            await anyio.sleep(_ASK_S)

    async def _follow(self) -> None:
        """Returns when nobody is looking any more, or when the journal has been replaced by another."""
        cluster = self._cluster
        identity = (await describe(cluster)).id
        last = head.last if (head := await last_head(cluster)) else 0
        start = await newest_checkpoint(cluster, at_most=last - MOST_RECORDS)
        if last - start.seq > _LONGEST_READ:
            start = await checkpoint_from(cluster, last - _LONGEST_READ)
        recorder = Recorder(start.state, start.seq, MOST_RECORDS)
        timeline = recorder.timeline()
        async with follow_journal(cluster, start.seq, position=start.position) as journal:
            while self._watched():
                if journal.seq < last:  # half a journal would pass for a cluster that has lost its racks
                    self._note = f"Reading the journal: record {journal.seq:,} of {last:,}."
                else:
                    self._timeline, self._ready, self._note = timeline, True, None
                if not journal.behind:
                    await anyio.sleep(_BREATH_S)
                if entries := await journal.read(_RETRY_S):
                    timeline = await anyio.to_thread.run_sync(_record, recorder, entries)
                elif (await describe(cluster)).id != identity:
                    return


def _record(recorder: Recorder, entries: list[JournalEntry]) -> Recording:
    for entry in entries:
        for record in entry.records():
            recorder.add(record)
    return recorder.timeline()
