"""Marks each test by what it needs, so that `make quick` can leave out all that start something.

A test is marked by the fixtures that it uses. One that starts a server or a browser by other means says so
itself, or stands in one of the folders below.
"""

import pytest

MARKS = {
    "nats": "starts a nats-server",
    "processes": "runs other programs",
    "kubernetes": "starts a Kubernetes API server",
    "browser": "drives Chromium",
    "torch": "trains with PyTorch",
    "slow": "needs nothing, but takes seconds",
}
BY_FIXTURE = {
    "nats_program": "nats",
    "production_nats": "nats",
    "processes": "processes",
    "control_plane": "kubernetes",
    "browser": "browser",
}
BY_PATH = {
    "tests/chaos/": "nats",
    "tests/cli/test_bench.py": "nats",
    "tests/cli/test_demo.py": "nats",
    "tests/core/test_settling.py": "slow",
    "tests/deploy/": "processes",
    "tests/replay/incident/test_walkthrough.py": "processes",
    "tests/test_tutorial.py": "nats",
    "tests/training/": "torch",
    "tests/workers/agent/": "processes",
    "tests/workers/history/test_agreement.py": "slow",
    "tests/workers/history/test_printed_report.py": "browser",
    "tests/workers/history/test_projection.py": "slow",
    "tests/workers/intake/test_steps.py": "processes",
    "tests/workers/services/": "nats",
}


def pytest_configure(config):
    for mark, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{mark}: {meaning}")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that need nothing")


def pytest_ignore_collect(collection_path, config):
    """Only to import some of these takes seconds."""
    if config.getoption("--quick") and collection_path in {config.rootpath / path for path in BY_PATH}:
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        needs = {BY_FIXTURE[name] for name in item.fixturenames if name in BY_FIXTURE}
        needs |= {mark for path, mark in BY_PATH.items() if item.nodeid.startswith(path)}
        for mark in sorted(needs):
            item.add_marker(mark)
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=list(filter(_needs_something, items)))
        items[:] = [item for item in items if not _needs_something(item)]


def _needs_something(item):
    return any(mark.name in MARKS for mark in item.iter_markers())
