"""A live cluster through the gateway: the page's age, and refreshes under the reader's hands."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.processes import free_port
from tests.workers.dashboard.page.driving import GO_TO, enter, expect_selected, figure, link, rows

RACK = {"type": "rack.registered", "rack": "r", "nodes": ["n1", "n2"]}
# Keeps every text that the figures ever have.
WATCH_FIGURES = """() => {
    const figures = document.getElementById("figures");
    window.seen = new Set([figures.textContent]);
    const options = { subtree: true, childList: true, characterData: true };
    new MutationObserver(() => seen.add(figures.textContent)).observe(figures, options);
}"""


def publish(processes, *events):
    processes.run("publish", "-", input="".join(f"{json.dumps(event)}\n" for event in events))


def start_gateway(processes, port):
    gateway = processes.start("gateway", "--port", port)
    gateway.wait_for("gateway listening")
    return gateway


def start_scheduler(processes):
    scheduler = processes.start("scheduler", "--simulated")
    scheduler.wait_for("leading")
    return scheduler


def expect_freshness(page, word):
    expect(page.locator("#freshness")).to_have_text(word)


@pytest.fixture
def cluster(processes, nats_server):
    processes.env["KEELRACK_URL"] = nats_server.url
    yield processes
    processes.stop_all()


def test_it_is_live_only_while_a_scheduler_and_the_gateway_answer(page, cluster):
    scheduler, port = start_scheduler(cluster), free_port()
    publish(cluster, RACK, *({"type": "job.submitted", "job": f"j{n}", "held": True} for n in range(300)))
    gateway = start_gateway(cluster, port)
    page.clock.install()
    page.goto(f"http://127.0.0.1:{port}/")
    expect(figure(page, "Waiting jobs")).to_have_text("300")
    expect_freshness(page, "Live")
    expect(page.locator("#age")).to_have_text(re.compile(r"\d+ s old · last record \d+ s ago"))
    page.evaluate(WATCH_FIGURES)

    gateway.send_signal(signal.SIGSTOP)  # no request fails, and none is answered
    scheduler.stop()
    page.clock.fast_forward(10_000)
    expect_freshness(page, "Stale")
    expect(page.locator("#age")).to_contain_text(re.compile(r"^\d\d+ s old"))
    gateway.stop()

    start_gateway(cluster, port)
    expect(page.get_by_role("status")).to_contain_text("No scheduler answers")
    expect_freshness(page, "Stale")
    start_scheduler(cluster)
    expect_freshness(page, "Live")
    expect(page.get_by_role("status")).to_be_hidden()
    assert page.evaluate("seen.size") == 1, "the restart showed another cluster for a moment"


def test_using_a_page_that_keeps_changing(page, cluster):
    def submit(job, priority):
        publish(cluster, {"type": "job.submitted", "job": job, "nodes": 3, "priority": priority})

    start_scheduler(cluster)
    start_gateway(cluster, port := free_port())
    publish(cluster, RACK, *({"type": "job.submitted", "job": job, "nodes": 3} for job in ("one", "two")))
    page.goto(f"http://127.0.0.1:{port}/#tab=jobs")
    expect_freshness(page, "Live")

    # The focus stays on a job as rows arrive above it, and as its own row moves.
    (two := link(page, "#jobs", "two")).focus()
    submit("urgent", 1)
    expect(rows(page, "jobs")).to_contain_text(["urgent", "one", "two"])
    expect(two).to_be_focused()
    publish(cluster, {"type": "job.updated", "job": "two", "priority": 2})
    expect(rows(page, "jobs")).to_contain_text(["two", "urgent", "one"])
    expect(two).to_be_focused()

    # A click lands on the job that was pressed, though the queue changes before the release.
    link(page, "#queue", "urgent").hover()
    page.mouse.down()
    last = page.locator("#record").inner_text()
    submit("first", 3)
    expect(page.locator("#record")).not_to_have_text(last)
    page.mouse.up()
    expect_selected(page, "job", "urgent")
    expect(page.locator("#queue li").first).to_contain_text("first")
    page.keyboard.press("Escape")

    # When the job with the focus leaves the queue, the focus stays in the queue.
    link(page, "#queue", "two").focus()
    publish(cluster, {"type": "job.cancelled", "job": "two"})
    expect(link(page, "#queue", "urgent")).to_be_focused()

    for typed, complaint in (
        ("yesterdya", "neither a record"),
        ("99999", "no record"),
        ("2999-01-01", "runs from"),
    ):
        enter(page, GO_TO, typed)
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(page.get_by_label(GO_TO)).to_have_value(typed)
    publish(
        cluster,
        {"type": "node.failed", "node": "n1"},
        {"type": "policy.changed", "settings": {"paused": True}},
    )
    expect(figure(page, "Nodes down")).to_have_text("1of 2")
    expect(page.get_by_role("status")).to_contain_text("paused")
    expect_freshness(page, "Live")

    page.locator("#feed li", has_text="was registered").get_by_role("link", name="record").click()
    expect(figure(page, "Nodes down")).to_have_text("0of 2")
    expect_freshness(page, "Past")
    page.get_by_role("button", name="Now").click()
    expect_freshness(page, "Live")
