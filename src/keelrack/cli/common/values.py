"""Values as people type them on a command line: numbers, KEY=VALUE pairs and policy settings."""

import difflib
import re
from collections.abc import Iterable
from math import isfinite
from typing import Any, get_args

import click
import msgspec

from keelrack.events.errors import BadInput
from keelrack.events.schema import Settings, SettingsChange
from keelrack.events.times import parse_duration

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


class Number(click.FloatRange):
    """A range that also refuses nan, which compares as being inside any."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return float(number)


class Seconds(Number):
    name = "seconds"


def share(given: str | float) -> float:
    """An option's type: 0.02 or 2%."""
    text = str(given).strip()
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = -1
    if not 0 <= value <= 1:
        raise click.BadParameter(f"{text!r} is not a share from 0 to 1; write two percent as 0.02 or 2%.")
    return value


def listed(values: Iterable[str]) -> tuple[str, ...]:
    """The items of an option that may be repeated, and may have several with commas."""
    return tuple(part.strip() for value in values for part in value.split(","))


def parse_pairs(pairs: Iterable[str], what: str) -> dict[str, str]:
    parsed = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise BadInput(f"{what} takes NAME=VALUE, not {pair!r}")
        parsed[key] = value
    return parsed


def parse_settings(pairs: Iterable[str]) -> SettingsChange:
    """`spares=1`, `defrag=off`, `min_run_s=10m` or `levels=spine,hall`."""
    defaults = msgspec.structs.asdict(Settings())
    values = {}
    for given, text in parse_pairs(pairs, "a setting").items():
        name = given.strip().lower().replace("-", "_")
        if name not in defaults:
            close = difflib.get_close_matches(name, defaults, 1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(defaults)}"
            raise BadInput(f"no setting is called {given!r}; {hint}")
        values[name] = _setting(name, text.strip(), defaults[name])
    try:
        return msgspec.convert(values, SettingsChange)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"a setting is out of range: {str(error).replace('$.', '')}") from None


set_option = click.option(
    "--set",
    "settings",
    metavar="SETTING=VALUE",
    multiple=True,
    callback=lambda _context, _option, pairs: parse_settings(pairs) if pairs else None,
    help="Change a policy setting, such as spares=0. May be repeated.",
)


def _setting(name: str, text: str, default: object) -> Any:
    if isinstance(default, bool):
        if text.lower() not in _TRUE + _FALSE:
            raise BadInput(f"{name} is true or false, not {text!r}")
        return text.lower() in _TRUE
    if isinstance(default, str):
        if not (choices := get_args(Settings.__annotations__[name])):
            return text
        *others, last = choices
        if text.lower() not in choices:
            raise BadInput(f"{name} is {', '.join(others)} or {last}, not {text!r}")
        return text.lower()
    if isinstance(default, tuple):
        items = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return [item.strip(" \"'") for item in listed([items]) if item]
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    if not name.endswith("_s"):
        raise BadInput(f"{name} is a whole number, not {text!r}")
    try:
        return parse_duration(text)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
