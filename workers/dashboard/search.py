"""What was typed into Find, and one page of what it found."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

PAGE_ROWS = 50
_EXACT = re.compile(r'(?i)(?<!\S)(team|user):\s*(?:"((?:[^"]|"")*)"|(\S*))')

T = TypeVar("T")
Row = dict[str, Any]  # an object of the JSON that the page gets


class Search:
    """Each word must be part of some field, in any letter case.

    `team:NAME` and `user:NAME` are exact. A name with spaces goes in quotes, in which `""` is a quote.
    """

    def __init__(self, text: str) -> None:
        terms = (
            (field.lower(), quoted.replace('""', '"') or plain)
            for field, quoted, plain in _EXACT.findall(text)
        )
        self._exact = [(field, name) for field, name in terms if name]
        self._words = _EXACT.sub(" ", text).casefold().split()

    def __bool__(self) -> bool:
        return bool(self._words or self._exact)

    def finds(self, text: str, *, team: str = "", user: str = "") -> bool:
        if any(name != (team if field == "team" else user) for field, name in self._exact):
            return False
        fields = f"{text} {team} {user}".casefold()
        return all(word in fields for word in self._words)


def page_of(found: Sequence[T], number: int, row: Callable[[T], object]) -> Row:
    """Pages count from 1, and rows from 0. A list that has shrunk gives its last page."""
    first = min(number - 1, max(0, len(found) - 1) // PAGE_ROWS) * PAGE_ROWS
    rows = [row(each) for each in found[first : first + PAGE_ROWS]]
    return {"rows": rows, "first": first, "total": len(found), "size": PAGE_ROWS}
