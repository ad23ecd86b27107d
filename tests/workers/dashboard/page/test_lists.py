"""Finding jobs, nodes and teams in a crowded cluster, and following the links between them."""

import re

import pytest
from playwright.sync_api import expect

from tests.workers.dashboard.page.driving import FIND, expect_selected, fact, figure, link, rows, tab

WHITE_PIXELS = """() => {
    const canvas = document.getElementById("racks");
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((value, at) => at % 4 === 0 && value + data[at + 1] + data[at + 2] === 3 * 255).length;
}"""


def test_the_owner_of_the_200th_job_learns_why_it_waits_and_when_it_starts(page, crowd):
    page.goto(crowd)
    page.get_by_label(FIND).press_sequentially("BOB")
    # Three sweeps start each hour from 13:00, so the 200th starts 66 hours after that.
    start = r"in 2\.8 d \(2026-03-04 07:00\)"
    expect(rows(page, "jobs")).to_have_text([re.compile(rf"sweep-200.*no\. 200.*no node is free.*{start}")])
    link(page, "#jobs", "sweep-200").click()
    expect(fact(page, "Expected start")).to_have_text(re.compile(start))
    expect(fact(page, "Ahead of it")).to_have_text("199 jobs")


def test_jobs_are_found_by_part_of_a_name_a_user_or_a_team(page, crowd):
    page.goto(crowd)
    for text, found in {
        "p-21 vis": [f"sweep-{number}" for number in range(210, 220)],
        "spee": ["forever", "mistake"],
        "dav": ["it is held until it is releasedunknown"],
        "user:carol": ["running", "cancelled"],
    }.items():
        page.get_by_label(FIND).fill(text)
        expect(rows(page, "jobs")).to_have_count(len(found))
        expect(rows(page, "jobs")).to_contain_text(found)
    page.get_by_label(FIND).fill("user:car")
    expect(page.locator("#rows")).to_have_text("No jobs match “user:car”.")
    page.get_by_label(FIND).press("Escape")
    expect(page.locator("#racks")).to_be_visible()


def test_the_queue_can_be_read_to_its_end(page, crowd):
    page.goto(crowd)
    link(page, "#waiting", "List 221 waiting jobs").click()
    for first in (1, 51, 101, 151):
        expect(page.locator("#pager")).to_contain_text(f"{first}\N{EN DASH}{first + 49} of 221")
        expect(rows(page, "jobs").first).to_contain_text(f"sweep-{first:03}")
        link(page, "#pager", "Next page").click()
    expect(rows(page, "jobs").last).to_contain_text("report")
    expect(link(page, "#pager", "Next page")).to_be_hidden()


def test_names_are_links_and_back_returns(page, crowd):
    page.goto(f"{crowd}#tab=jobs&only=placed")
    trail = [
        ("#jobs", "rack", "r2"),
        ("#facts", "node", "r2-n01"),
        ("#feed", "job", "forever"),
        ("#feed", "rack", "r3"),
        ("#feed", "team", "speech"),
        ("#queue", "team", "vision"),
    ]
    for within, kind, name in trail:
        link(page, within, name).click()
        expect_selected(page, kind, name)
    page.go_back()
    expect_selected(page, "team", "speech")
    page.goto(crowd + link(page, "#jobs", "pretrain").get_attribute("href"))  # as a new tab would
    expect_selected(page, "job", "pretrain")


def test_a_team_shows_its_quota_use_share_and_jobs(page, crowd):
    page.goto(crowd)
    tab(page, "Teams").click()
    expect(rows(page, "teams")).to_contain_text(["interns", "speech", "vision"])
    cells = [
        "vision",
        "16 (50% of quota)",
        "32 GPUs",
        "48 GPUs",
        re.compile("3[34]%"),
        "25%",
        "1 placed220 waiting",
    ]
    expect(rows(page, "teams").last.locator("td")).to_have_text(cells)
    link(page, "#teams", "vision").click()
    expect(fact(page, "Members")).to_have_text("Alice, bob")
    link(page, "#facts", "list all 220").click()
    expect(page.locator("#pager")).to_contain_text("of 220")


def test_nodes_out_of_service_are_listed_with_reasons(page, crowd):
    page.goto(crowd)
    expect(tab(page, "Nodes")).to_have_text("Nodes 6")
    tab(page, "Nodes").click()
    wanted = [
        "r4-n04.*down fault xid79: GPU fell off the bus.*cordoned the whole rack: coolant leak.*39 s ago",
        "r3-n02.*draining loose cable.*forever",
        "r2-n01.*cordoned firmware.*forever",
        *(f"r4-n0{number}.*cordoned the whole rack: coolant leak" for number in (1, 2, 3)),
    ]
    expect(rows(page, "nodes")).to_have_text([re.compile(each) for each in wanted])
    page.get_by_role("button", name="Draining").click()
    expect(rows(page, "nodes")).to_have_text([re.compile(wanted[1])])


def test_a_search_that_finds_no_job_shows_the_nodes_that_it_finds(page, crowd):
    page.goto(crowd)
    page.get_by_label(FIND).fill("firmw")
    expect(rows(page, "nodes")).to_have_text([re.compile("r2-n01")])
    expect(tab(page, "Jobs")).to_have_text("Jobs 0")


@pytest.mark.parametrize(("second", "cordons"), [(3, 0), (4, 2)])
def test_a_cordon_on_a_busy_node_is_drawn(page, crowd, second, cordons):
    page.goto(f"{crowd}#at=2026-03-01T12:00:0{second}Z")
    expect(page.locator("#legend")).to_contain_text("busy 12")
    expect(page.locator("#legend li", has_text="busy but closed 2")).to_have_count(cordons // 2)
    # In the light theme only a mark is white: here, the one down node's cross and the hatching.
    assert (page.evaluate(WHITE_PIXELS) > 600) == bool(cordons)


def test_planned_maintenance_is_shown(page, crowd):
    page.goto(crowd)
    expect(page.locator("#legend")).to_contain_text("maintenance to come 4")
    figure(page, "Maintenance").get_by_role("link").click()
    times = r"in 30\.0 h \(2026-03-02 18:00\).*in 34\.0 h \(2026-03-02 22:00\)"
    expect(rows(page, "maintenance")).to_have_text([re.compile(f"pumps.*r4.*4 nodes.*{times}")])
    page.locator("#only").get_by_role("button", name="All").click()
    link(page, "#nodes", "r4-n01").click()
    expect(fact(page, "Maintenance")).to_have_text(re.compile(f"pumps on r4.*{times}"))
