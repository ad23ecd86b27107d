"""Looking for what went wrong: a failed run, a node that is down, and the link to send to a colleague."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.incident import Script, clock
from tests.workers.dashboard.page.driving import FIND, fact, figure, link, rows, serve

FIRST_RUN = 6


@pytest.fixture(scope="module")
def day(servers):
    """`train` fails and is submitted again. Later maintenance stops `long`, and ends."""
    script = Script()
    script.racks("r1", "r2", size=18)
    script.at(0, "policy.changed", settings={"failure_grace_s": 0})
    script.at(1, "node.failed", node="r2-n07")
    script.at(1, "job.submitted", job="parked", held=True)
    assert script.at(2, "job.submitted", job="train", team="nlp", user="dana").seq == FIRST_RUN
    script.at(60, "job.completed", job="train", outcome="failed", exit_code=3)
    script.at(61, "clock.ticked")
    script.at(90, "job.submitted", job="train", team="nlp", user="dana", nodes=2, time_limit_s=60)
    script.at(91, "job.submitted", job="sweep-1", team="nlp", user="alice", time_limit_s=60)
    script.at(92, "job.submitted", job="eval", team="big models", user="alice", time_limit_s=60)
    script.at(200, "job.submitted", job="long", nodes=18)
    script.at(210, "maintenance.planned", name="pumps", rack="r1", starts=clock(9_000), ends=clock(10_000))
    for node in range(1, 19):
        script.at(220, "maintenance.planned", name=f"bios-{node}", node=f"r2-n{node:02}", starts=clock(10**6))
    for second in (1_800, 8_000, 9_000, 9_100, 10_000):
        script.at(second, "clock.ticked")
    return serve(servers, script.write(servers.directory / "day.jsonl"))[1]


def expect_the_first_run(page):
    expect(fact(page, "State")).to_contain_text("failed, exit code 3")
    expect(page.locator("#feed")).to_contain_text("exited with an error")
    expect(page.locator("#feed")).not_to_contain_text("2 nodes")
    expect(page).to_have_url(re.compile(rf"id={FIRST_RUN}\b"))


def test_a_failed_run_is_found_and_has_its_own_story(page, day):
    page.goto(f"{day}#tab=jobs")
    page.get_by_role("button", name="Failed").click()
    expect(rows(page, "jobs")).to_have_text([re.compile("trainfailed")])
    link(page, "#jobs", "train").click()
    expect_the_first_run(page)


def test_a_name_in_an_old_event_leads_to_the_run_of_that_time(page, day):
    page.goto(f"{day}#filter=incidents")
    page.locator("#feed li", has_text="exited with an error").get_by_role("link", name="train").first.click()
    expect_the_first_run(page)


def test_a_job_that_is_opened_by_its_name_gets_its_id_into_the_address(page, day):
    page.goto(f"{day}#at={FIRST_RUN}&job=train")
    expect(page).to_have_url(re.compile(rf"id={FIRST_RUN}\b"))
    page.get_by_role("button", name="End", exact=True).click()
    expect_the_first_run(page)


def test_nodes_down_lists_those_and_no_maintenance(page, day):
    page.goto(day)
    figure(page, "Nodes down").get_by_role("link").click()
    expect(page.locator("#rows tbody tr")).to_have_text([re.compile("r2-n07.*down")])


def test_exact_terms_go_with_each_other_and_with_words(page, day):
    page.goto(day)
    for text, found in {
        "team:nlp user:dana": ["train", "train"],
        "user:alice sweep": ["sweep-1"],
        'team:"big models"': ["eval"],
    }.items():
        page.get_by_label(FIND).fill(text)
        expect(rows(page, "jobs").locator("td:first-child")).to_have_text(found)


def test_a_search_says_that_older_jobs_are_missing_and_leads_to_them(page, servers):
    script = Script()
    for number in range(10_001):
        script.at(number, "job.submitted", job=f"j{number}-", held=True)
        script.at(number, "job.cancelled", job=f"j{number}-")
    page.goto(serve(servers, script.write(servers.directory / "many.jsonl"))[1] + "#tab=jobs&q=j0-")
    expect(page.locator("#rows")).to_contain_text("No jobs match")
    link(page, "#older", "Go back to that time").click()
    expect(rows(page, "jobs")).to_have_text([re.compile("j0-cancelled")])


def test_events_tell_of_maintenance_and_of_the_stop_that_it_caused(page, day):
    page.goto(f"{day}#rack=r1")
    for words in ("maintenance pumps has begun", "out of maintenance pumps", "is requeued for maintenance"):
        expect(page.locator("#feed")).to_contain_text(words)
    expect(page.locator("#feed")).not_to_contain_text("cannot be repaired")


def test_no_rack_is_blamed_for_a_held_job(page, day):
    page.goto(f"{day}#job=parked")
    expect(fact(page, "Remedy")).to_contain_text("release")
    expect(fact(page, "Ruled out")).to_have_count(0)


@pytest.mark.parametrize("moment", ["99999", "2031-01-01T00:00:00Z", "2020-01-01T00:00:00Z"])
def test_a_link_to_a_moment_outside_the_history_says_so(page, day, moment):
    page.goto(f"{day}#at={moment}")
    expect(page.locator("#banner")).to_contain_text("the history here")


def test_a_shared_link_shows_its_selection_on_a_phone(phone, day):
    phone.goto(f"{day}#tab=jobs&job=train&id={FIRST_RUN}")
    expect(rows(phone, "jobs").first).to_be_attached()
    expect(fact(phone, "State")).to_contain_text("failed")
    expect(fact(phone, "State")).to_be_in_viewport()
