"""One measured figure, and how it stands to its target."""

from msgspec import Struct


class Figure(Struct, frozen=True):
    """A figure with neither bound is given only for comparison."""

    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least
