"""Fills report.html with the report's figures. The page needs no script, font or other file."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jinja2

from keelrack.events.words import duration


def page(title: str, figures: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    formats: dict[str, Callable[[Any], str]] = {
        "text": str,
        "number": _number,
        "percent": "{:.1%}".format,
        "duration": duration,
        "hours": lambda hours: duration(hours * 3600),
        "money": "{:,.2f}".format,
        "month": "{:%Y-%m}".format,
        "chance": _chance,
    }
    environment.filters["shown"] = lambda value, how: "\u2013" if value is None else formats[how](value)
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    return template.render(title=title, **figures)


def _number(value: float) -> str:
    if value == int(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 1 else f"{value:.2f}"


def _chance(value: float) -> str:
    return f"1 in {1 / value:,.0f}" if value > 1e-6 else "under 1 in a million"
