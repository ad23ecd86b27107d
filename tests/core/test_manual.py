"""The manual's pages on the core say what the code does. KEELRACK_REWRITE=1 draws the lifecycle anew."""

import inspect
import json
import os
import re
from pathlib import Path
from typing import get_args

import pytest
from msgspec import structs

from keelrack.core.books.lifecycle import PHASES, TRANSITIONS
from keelrack.core.policy.rules import demand, gate
from keelrack.events.schema import Decision, Event, Run, Settings
from tests.core.test_transcripts import answered

ROOT = Path(__file__).resolve().parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def drawing():
    arrows = [
        f"    {before or '[*]'} --> {after}: {cause}"
        for before, ways in TRANSITIONS.items()
        for after, cause in ways.items()
    ]
    rows = [f"| `{phase}` | `{state}` | {meaning} |" for phase, (state, meaning) in PHASES.items()]
    heading = ["| Phase | State | Meaning |", "|---|---|---|"]
    return "\n".join(["", "```mermaid", "stateDiagram-v2", *arrows, "```", "", *heading, *rows, "", ""])


def test_the_lifecycle_is_drawn_from_its_tables():
    written = page("developing/architecture.md")
    before, _, after = re.fullmatch(r"(?s)(.*<!-- Drawn .*?\n)(.*)(<!-- End .*)", written).groups()
    drawn = before + drawing() + after
    if os.environ.get("KEELRACK_REWRITE") and written != drawn:
        (ROOT / "docs/developing/architecture.md").write_text(drawn, encoding="utf-8")
        pytest.skip("rewritten")
    assert written == drawn


def test_every_setting_is_listed_with_its_default():
    settings = page("reference/events.md").partition("## Settings")[2].partition("## Limits")[0]
    listed = dict(re.findall(r"(?m)^\| `(\w+)` \| (\S*) ?\|", settings))
    defaults = structs.asdict(Settings())
    assert listed == {name: json.dumps(value).strip('"') for name, value in defaults.items()}


def test_every_event_and_decision_is_described_with_its_fields():
    words = set(re.findall(r"`([\w.]+)`", page("reference/events.md")))
    kinds = (*get_args(Event), *get_args(Decision))
    names = {kind.__struct_config__.tag for kind in kinds}
    names |= {field for kind in (*kinds, Run) for field in kind.__struct_fields__}
    assert names - words == set()


def test_the_tour_names_code_that_exists():
    stops = re.findall(r"`(\w+)`\s+of\s+\[`([\w/.]+)`\]", page("developing/tour.md"))
    assert stops
    for name, path in stops:
        assert re.search(rf"(def|class) {name}\b", (ROOT / path).read_text(encoding="utf-8")), (name, path)
    paths = re.findall(r"`((?:core|events|tests|workers)/[\w/.]+)`", page("developing/tour.md"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_tour_opens_with_a_true_transcript():
    case = re.search(r"(?s)```text\n(.*?)```", page("developing/tour.md"))[1]
    assert answered(case) == case


@pytest.mark.parametrize(
    ("number", "rule", "case"),
    [
        (0, gate.may_disturb, re.findall(r"(?s)```text\n(.*?)```", page("developing/tour.md"))[1]),
        (1, demand.constraints, "== red\n> cluster\n> rack r7 4\n> job.submitted a team=red\n"),
    ],
    ids=["defrag", "racks"],
)
def test_a_rule_of_the_tour_works_where_the_tour_puts_it(number, rule, case, monkeypatch):
    lines = re.findall(r"(?s)```python\n(.*?)```", page("developing/tour.md"))[number]
    head, body = re.fullmatch(r'(?s)(.*?""".*?"""\n)(.*)', inspect.getsource(rule)).groups()
    before, changed = answered(case), {}
    exec(head + lines + body, rule.__globals__, changed)
    monkeypatch.setattr(rule, "__code__", changed[rule.__name__].__code__)
    command = r"(?m)^    (defrag ending|place a) "
    assert re.search(command, before) and not re.search(command, answered(case))
