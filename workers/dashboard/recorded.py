"""The dashboard of a journal file, served to this machine alone."""

from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp

from keelrack.events.errors import BadInput
from keelrack.replay.journal.files import Journal
from keelrack.replay.journal.rebuild import Until, records_until
from keelrack.replay.stories.timeline import Recorder, Recording
from keelrack.workers.dashboard.answers import Showing
from keelrack.workers.dashboard.app import dashboard_app

HOST = "127.0.0.1"


def record_journal(journal: Journal, until: Until | None = None) -> Recording:
    recorder = Recorder(journal.start_state(), journal.after_seq)
    for record in records_until(journal, until):
        try:
            recorder.add(record)
        except BadInput as error:
            raise BadInput(f"{journal.where}: {error}") from None
    return recorder.timeline()


def recorded_dashboard(timeline: Recording, title: str) -> ASGIApp:
    """There is no password, so a web page that points its own host name at loopback must be refused."""
    showing = Showing(timeline, title)
    return TrustedHostMiddleware(dashboard_app(lambda: showing), [HOST, "localhost"], www_redirect=False)
