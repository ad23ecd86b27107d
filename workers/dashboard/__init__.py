"""The dashboard: a page that shows any moment of a journal, for a file or for a live cluster."""

from keelrack.workers.dashboard.live import LiveDashboard

__all__ = ["LiveDashboard"]
