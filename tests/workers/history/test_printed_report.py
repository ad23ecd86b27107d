"""The report in a real browser, as it is printed."""

import pytest

from keelrack.cli.render.report_page import page
from keelrack.workers.history.period import Period
from keelrack.workers.history.report import gather
from tests.support.browser import chromium
from tests.workers.history.paper import Paper

A4_PX = round((210 - 2 * 14) * 96 / 25.4)  # less the page's margins
USERS = [f"alexandra.konstantinopoulou@research.example-university.edu.{end}" for end in ("au", "nz")]
TEAM = "foundation-models-multimodal-pretraining-europe"
KINDS = [f"site-monitor/SysLogsXIDError/gpu:0/{code}" for code in (119, 120)]
CUT_OFF = """width => [...document.querySelectorAll("th, td, dd, dt, h2")]
    .filter(cell => cell.getBoundingClientRect().right > width + 1 || cell.scrollWidth > cell.clientWidth + 1)
    .map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    paper = Paper()
    paper.racks("ab", gpus_per_node=64)
    paper.at(0, "team.configured", team=TEAM, quota_gpus=64)
    for node, user in enumerate(USERS, 1):
        paper.start(0, f"j{node}", f"a{node}", user=user, team=TEAM, metadata={"centre": "x" * 128})
    for node, kind in enumerate(KINDS, 1):
        paper.at(node, "node.failed", node=f"a{node}", fault=kind)
    paper.at(400 * 24 * 60, "clock.ticked")
    database = paper.build(tmp_path_factory.mktemp("print"))
    return page("2026", gather(database, Period(price=1234.5, group_by="centre")))


def test_every_column_and_every_whole_name_is_on_an_a4_page(html, tmp_path):
    with chromium() as browser:
        sheet = browser.new_page(viewport={"width": A4_PX, "height": 1000})
        sheet.emulate_media(media="print")
        sheet.set_content(html)
        assert sheet.evaluate(CUT_OFF, A4_PX) == []
        assert {*USERS, *KINDS, TEAM} <= set(sheet.locator("td").all_inner_texts())
        sheet.pdf(path=tmp_path / "report.pdf", prefer_css_page_size=True)
    assert b"/MediaBox [0 0 594.9" in (tmp_path / "report.pdf").read_bytes()
