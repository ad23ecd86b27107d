"""`keelrack simulate --recorded`: runs a cluster's own past again with more racks, or with fewer."""

import re
from collections.abc import Sequence

import click

from keelrack.cli.common.output import console, print_json, wants_json
from keelrack.cli.planning.options import progress_bar
from keelrack.core.queries import views
from keelrack.events.schema import SettingsChange
from keelrack.replay import tables
from keelrack.replay.journal.files import read_journal
from keelrack.replay.whatif.alteration import Alteration, Change
from keelrack.replay.whatif.past import read_past
from keelrack.replay.whatif.rerun import rerun
from keelrack.replay.whatif.weighing import measure_alike

_MOST_RUNS = 12
_STEP = re.compile(r"([+-]?\d{1,6})(?:\.\.([+-]?\d{1,6}))?", re.ASCII)


def rack_steps(text: str) -> tuple[int, ...]:
    """An option's type: 4, or 2,4,8, or -2..4. The fleet as it was is always among the runs."""
    steps = {0}
    for part in re.split(r"[,; ]+", text.strip(",; ")):
        if (found := _STEP.fullmatch(part)) is None:
            raise click.BadParameter(f"{part!r} is not a number of racks; write 4, or 2,4,8, or -2..4.")
        low, high = sorted((int(found[1]), int(found[2] or found[1])))
        steps.update(range(low, min(high, low + _MOST_RUNS) + 1))
    if len(steps) > _MOST_RUNS:
        raise click.BadParameter(f"that is over {_MOST_RUNS} runs; name fewer, such as 2,4,8,16.")
    return tuple(sorted(steps))


def sweep(journal: str, steps: Sequence[int], settings: SettingsChange | None, price: float | None) -> None:
    past = read_past(read_journal(journal))
    changes = [Change(settings=settings or SettingsChange(), add_racks=step) for step in steps]
    for change in changes:
        Alteration(past, change)  # a number that cannot be should not have to wait for the other runs
    with progress_bar() as bar:
        ledgers = [rerun(past, change) for change in bar.track(changes, description="Runs")]
    recorded, *figures = (each.priced(price) for each in measure_alike(past, [past.ledger, *ledgers]))
    racks = len(views.rack_names(past.ledger.state))
    if wants_json():
        runs = [
            {"racks": racks + step, "added_racks": step, "figures": each}
            for step, each in zip(steps, figures, strict=True)
        ]
        inputs = {"journal": past.name, "racks": racks, "settings": settings or {}, "costs": past.costs}
        print_json({"inputs": inputs, "recorded": recorded, "runs": runs})
        return
    titles = [f"{step:+}" if step else f"{racks:,} rack{'s' * (racks != 1)}" for step in steps]
    out = console()
    out.print(tables.figures_table({"recorded": recorded} | dict(zip(titles, figures, strict=True))))
    out.print(
        "\nEach run has the recorded jobs and faults, under today's policy. Added racks are like the "
        "commonest one, and never fail. The same jobs come whatever the fleet, so more racks show as "
        f"shorter waits, and goodput may fall. {tables.describe_costs(past.costs)}"
    )
