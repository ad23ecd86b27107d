"""A real Chromium, found on PATH and kept off the network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import PATIENCE_S
from tests.support.tools import give_up

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    """Playwright occupies the thread's event loop, so leave this before any async test runs."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        give_up("chromium is not on PATH; on Debian, apt-get install chromium")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()
