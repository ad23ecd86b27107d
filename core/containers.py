"""Immutable containers, whose updates share nearly all of their structure."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import chain
from operator import itemgetter
from typing import Any, Generic, TypeVar

from immutables import Map
from msgspec import Struct

Item = TypeVar("Item", bound=Any)
Key = TypeVar("Key")
Value = TypeVar("Value")

_CHUNK = 128
_SHELVES = 1024
_EMPTY: Map[Any, Any] = Map()
_NO_SHELF: dict[str, Any] = {}
_last = itemgetter(-1)


class Ordered(Struct, Generic[Item], frozen=True, gc=False):
    """A sorted set, kept in chunks so that an update copies one chunk and their list.

    A long queue has one for each line. None is part of a cycle, so the garbage collector need not walk them.
    """

    _chunks: tuple[tuple[Item, ...], ...] = ()
    _size: int = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Item]:
        return chain.from_iterable(self._chunks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ordered) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Ordered({list(self)})"

    def first(self) -> Item | None:
        return self._chunks[0][0] if self._size else None

    def last(self) -> Item | None:
        return self._chunks[-1][-1] if self._size else None

    def since(self, start: Any) -> Iterator[Item]:
        """The items from `start` on, which may be only the beginning of one."""
        chunks = self._chunks[bisect_left(self._chunks, start, key=_last) :]
        return chain(chunks[0][bisect_left(chunks[0], start) :], *chunks[1:]) if chunks else iter(())

    def add(self, item: Item) -> "Ordered[Item]":
        """The caller owes that the item is not yet a member."""
        chunks = self._chunks
        if not chunks:
            return Ordered(((item,),), 1)
        at = bisect_left(chunks, item, hi=len(chunks) - 1, key=_last)
        chunk = chunks[at]
        place = bisect_left(chunk, item)
        chunk = (*chunk[:place], item, *chunk[place:])
        parts = (chunk[:_CHUNK], chunk[_CHUNK:]) if len(chunk) > 2 * _CHUNK else (chunk,)
        return Ordered(chunks[:at] + parts + chunks[at + 1 :], self._size + 1)

    def remove(self, item: Item) -> "Ordered[Item]":
        """The caller owes that the item is a member."""
        if self._size == 1:
            return NOTHING
        chunks = self._chunks
        at = bisect_left(chunks, item, key=_last)
        chunk = chunks[at]
        place = bisect_left(chunk, item)
        chunk = chunk[:place] + chunk[place + 1 :]
        return Ordered(chunks[:at] + ((chunk,) if chunk else ()) + chunks[at + 1 :], self._size - 1)

    def replace(self, old: Item | None, new: Item | None) -> "Ordered[Item]":
        """Take one item out and put another in; None stands for no item."""
        if old == new:
            return self
        rest = self if old is None else self.remove(old)
        return rest if new is None else rest.add(new)


NOTHING: Ordered[Any] = Ordered()


def stored(index: Map[Key, Value], key: Key, value: Value) -> Map[Key, Value]:
    """An index leaves out what is empty or zero, so that equal states have equal indexes."""
    return index.set(key, value) if value else index.delete(key)


def refiled(index: Map[Key, Ordered[Item]], key: Key, old: Any, new: Any) -> Map[Key, Ordered[Item]]:
    """The index with one item under `key` in place of another."""
    return stored(index, key, index.get(key, NOTHING).replace(old, new))


def added(totals: Map[Key, int], key: Key, more: int) -> Map[Key, int]:
    return stored(totals, key, totals.get(key, 0) + more)


class Table(Mapping[str, Value]):
    """Values by name, in no fixed order. It is for where a `Map` would have 100,000 entries.

    Python's garbage collector walks all of such a `Map` now and then, which stalls a step for a tenth of a
    second. It skips a plain dict of strings and `gc=False` structs, so this spreads the values over those.
    """

    __slots__ = ("_shelves", "_size")

    def __init__(self, shelves: Map[int, dict[str, Value]] = _EMPTY, size: int = 0) -> None:
        self._shelves = shelves
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._shelves.values())

    def __getitem__(self, name: str) -> Value:
        return self._shelves.get(hash(name) % _SHELVES, _NO_SHELF)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._shelves.get(hash(name) % _SHELVES, _NO_SHELF)

    def get(self, name: str) -> Value | None:  # type: ignore[override]
        return self._shelves.get(hash(name) % _SHELVES, _NO_SHELF).get(name)

    def values(self) -> Iterator[Value]:  # type: ignore[override]
        return chain.from_iterable(shelf.values() for shelf in self._shelves.values())

    def set(self, name: str, value: Value) -> "Table[Value]":
        shelf = self._shelves.get(at := hash(name) % _SHELVES, _NO_SHELF).copy()
        size, shelf[name] = self._size + (name not in shelf), value
        return Table(self._shelves.set(at, shelf), size)

    def delete(self, name: str) -> "Table[Value]":
        shelf = self._shelves[at := hash(name) % _SHELVES].copy()
        del shelf[name]
        return Table(self._shelves.set(at, shelf), self._size - 1)


class Recent(Struct, Generic[Key, Value], frozen=True):
    """A log of the latest entries, in which a key finds its newest. When full, it forgets the oldest."""

    capacity: int
    _entries: Map[int, tuple[Key, Value]] = _EMPTY
    _newest: Map[Key, int] = _EMPTY
    _added: int = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._newest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recent) and self.items() == other.items()

    def get(self, key: Key) -> Value | None:
        number = self._newest.get(key)
        return None if number is None else self._entries[number][1]

    def items(self) -> list[tuple[Key, Value]]:
        """Oldest first. A key that came again is there with each of its values."""
        return list(map(self._entries.__getitem__, range(max(0, self._added - self.capacity), self._added)))

    def add(self, key: Key, value: Value) -> "Recent[Key, Value]":
        entries, newest, added = self._entries, self._newest, self._added
        if (oldest := added - self.capacity) >= 0:
            if newest[old_key := entries[oldest][0]] == oldest:  # else the key came again, and stays
                newest = newest.delete(old_key)
            entries = entries.delete(oldest)
        return Recent(self.capacity, entries.set(added, (key, value)), newest.set(key, added), added + 1)
