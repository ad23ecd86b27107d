"""Values as people type them on a command line: KEY=VALUE pairs and policy settings."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, get_args

import click
import msgspec

from keelrack.events.errors import BadInput
from keelrack.events.schema import Settings, SettingsChange
from keelrack.events.times import parse_duration

_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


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
        if text.lower() not in _TRUTH:
            raise BadInput(f"{name} is true or false, not {text!r}")
        return _TRUTH[text.lower()]
    if isinstance(default, str):
        if not (choices := get_args(Settings.__annotations__[name])):
            return text
        *others, last = choices
        if text.lower() not in choices:
            raise BadInput(f"{name} is {', '.join(others)} or {last}, not {text!r}")
        return text.lower()
    if isinstance(default, tuple):
        listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return [item.strip(" \"'") for item in listed.split(",") if item.strip()]
    if re.fullmatch(r"-?\d{1,18}", text):
        return int(text)
    if not name.endswith("_s"):
        raise BadInput(f"{name} is a whole number, not {text!r}")
    try:
        return parse_duration(text)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
