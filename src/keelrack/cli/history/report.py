"""`keelrack report`: a month of the capacity history, as one page or as JSON."""

import sys
import tempfile
from pathlib import Path

import click
import msgspec

from keelrack.cli.common.options import FILE
from keelrack.cli.common.output import json_option, note
from keelrack.cli.history.source import Source, find_history, period_options, protect, source_options
from keelrack.cli.render.report_page import page
from keelrack.workers.history.period import Period
from keelrack.workers.history.report import gather


@click.command()
@period_options
@click.option("-o", "--output", type=FILE, multiple=True, help="FILE.html, FILE.json or -. May be repeated.")
@json_option
@source_options
def report(period: Period, output: tuple[Path, ...], as_json: bool, source: Source) -> None:
    """Write a page on where the GPUs went, who waited and why, and what failed.

    Without --month or --year it covers the whole history, and without --db or --journal it asks about
    the live cluster. The page goes to keelrack-report-PERIOD.html, and --json prints the same figures.

    \b
      keelrack report --month 2026-03 --time-zone Europe/Berlin
      keelrack report --year 2026 --price 3.20 --group-by cost_centre
      keelrack report --journal march.jsonl -o march.html -o march.json
    """
    outputs = output or (Path("-" if as_json else f"keelrack-report-{period.spelled('%Y-%m', 'all')}.html"),)
    files = [path for path in outputs if str(path) != "-"]
    for path in files:
        if path.suffix.lower() not in ((".json",) if as_json else (".html", ".htm", ".json")):
            raise click.UsageError(f"--output {path}: end the name in {'' if as_json else '.html or '}.json")
    protect([source.database, source.journal], [*files])

    with tempfile.TemporaryDirectory(prefix="keelrack-report-") as scratch:
        figures = gather(find_history(source, Path(scratch)), period)
    if not (covered := figures["period"])["whole"]:
        note(
            f"the history has only a part of {period.spelled()}: "
            f"{covered['starts_at']:%Y-%m-%d %H:%M} to {covered['ends_at']:%Y-%m-%d %H:%M} {period.time_zone}"
        )
    for path in outputs:
        is_json = as_json or path.suffix.lower() == ".json"
        content = (
            msgspec.json.encode(figures) + b"\n" if is_json else page(period.spelled(), figures).encode()
        )
        if path in files:
            path.write_bytes(content)
            note(f"wrote {path}")
        else:
            sys.stdout.buffer.write(content)
            sys.stdout.flush()
