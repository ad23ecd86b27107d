"""Keeps what many jobs' `run` have in common only once. Each job of an array has the whole script."""

from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from keelrack.events.schema import Run

_WORTH_SHARING = 256  # characters


@lru_cache(maxsize=256)
def _first_copy(text: str) -> str:
    return text


def _shared(text: str) -> str:
    return _first_copy(text) if len(text) >= _WORTH_SHARING else text


def shared(run: Run) -> Run:
    """An equal `run`, whose long texts take no memory of their own if a recent job had them too."""
    env = {name: _shared(value) for name, value in run.env.items()}
    return replace(run, command=tuple(map(_shared, run.command)), env=env)


class Variant(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A `run` in a snapshot: the number of one in the `RunTable`, and the variables that differ from it."""

    like: int
    env: dict[str, str] = {}

    def among(self, runs: list[Run]) -> Run:
        run = runs[self.like]
        return replace(run, env=run.env | self.env) if self.env else run


class RunTable:
    """Runs that differ only in the values of their variables have one entry."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._numbers: dict[tuple[object, ...], int] = {}

    def add(self, run: Run) -> Variant:
        long = [value if len(value) >= _WORTH_SHARING else None for value in run.env.values()]
        key = replace(run, env=None), frozenset(zip(run.env, long, strict=True))
        number = self._numbers.setdefault(key, len(self.runs))
        if number == len(self.runs):
            self.runs.append(run)
        usual = self.runs[number].env
        return Variant(number, {name: value for name, value in run.env.items() if value != usual[name]})
