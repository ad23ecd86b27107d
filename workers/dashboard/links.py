"""Finds the names of jobs, nodes, racks and teams in a sentence, so that the page can make them links.

The journal keeps the reasons of decisions and of workers' reports as text, so only the words can tell where
a name stands. A word becomes a link only if the state has such a thing, and nothing else depends on this.
"""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

from keelrack.core import State
from keelrack.events.errors import BadInput
from keelrack.events.hostlist import expand

Kind = Literal["job", "node", "rack", "team"]


class Link(NamedTuple):
    kind: Kind
    name: str
    label: str
    id: int | None = None  # of a job, since several runs can have its name


Text = list[str | Link]

_KINDS: tuple[Kind, ...] = ("job", "node", "rack", "team")
_WORD = re.compile(r"\S+")
_HOST_LIST = re.compile(r"([^\[\]]*)\[([0-9]+)[-,0-9]*\]")
_RACKS = re.compile(r"(?<= in racks )[^\s\[\]]+\[[-,0-9]+\]")
_BEFORE_A_JOB = ("after", "cancel", "for", "move", "moving", "repair", "stop")
_MOST_RACKS = 8
_MOST_WORDS = 4  # in one name


class Linker:
    """Knows the names of one state."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __call__(self, sentence: str, seq: int | None = None) -> Text:
        """The parts join up to the sentence again, except that a short range of racks is spelled out.

        A sentence about the earlier record `seq` means the runs that had their names then.
        """
        sentence = _RACKS.sub(self._spelled_out, sentence)
        words = list(_WORD.finditer(sentence))
        parts: Text = []
        done = 0
        for index, word in enumerate(words):
            if word.start() < done:
                continue
            before = words[index - 1][0].lower().strip("(,") if index else ""
            if parts and isinstance(last_link := parts[-1], Link) and sentence[done : word.start()] == ", ":
                before = "for" if last_link.kind == "job" else ""  # a list of jobs goes on
            ends = reversed(words[index : index + (_MOST_WORDS if before in _KINDS else 1)])
            phrases = (sentence[word.start() : last.end()] for last in ends)
            labels = (label for each in phrases for label in (each, each.rstrip(".,:;)").removesuffix("'s")))
            if link := next(filter(None, (self._link(label, before) for label in labels)), None):
                parts += (sentence[done : word.start()], self._with_id(link, seq))
                done = word.start() + len(link.label)
        return [part for part in (*parts, sentence[done:]) if part]

    def kind_of(self, name: str) -> Kind | None:
        return next((kind for kind in _KINDS if self._exists(kind, name)), None)

    def _with_id(self, link: Link, seq: int | None) -> Link:
        job = self._state.jobs.get(link.name) or self._state.ended.get(link.name)
        if link.kind != "job" or job is None:
            return link
        if seq is None or job.number <= seq:  # a job's id is the number of the record that submitted it
            return link._replace(id=job.number)
        return link._replace(id=max((each for each in self._ids[link.name] if each <= seq), default=None))

    @cached_property
    def _ids(self) -> dict[str, list[int]]:
        ids = defaultdict(list)
        for name, job in self._state.ended.items():
            ids[name].append(job.number)
        return ids

    def _spelled_out(self, racks: re.Match[str]) -> str:
        with suppress(BadInput):  # a worker's reason may hold anything
            names = expand(racks[0])
            if len(names) <= _MOST_RACKS and all(name in self._state.rack_numbers for name in names):
                return ", ".join(names)
        return racks[0]

    def _link(self, label: str, before: str) -> Link | None:
        for kind in _KINDS:
            if before.removesuffix("s") == kind and self._exists(kind, label):
                return Link(kind, label, label)
        # A job may be called "a" or "8". Such a name counts only where the word before it announces one.
        if label.isalpha() or label.isdigit():
            announced = before in _BEFORE_A_JOB and label.isalpha() and len(label) > 2
            return Link("job", label, label) if announced and self._exists("job", label) else None
        for kind in _KINDS[:3]:  # a sentence always announces a team
            if self._exists(kind, label):
                return Link(kind, label, label)
        if (hosts := _HOST_LIST.fullmatch(label)) and (node := self._state.nodes.get(hosts[1] + hosts[2])):
            return Link("rack", self._state.racks[node.rack].name, label)
        return None

    def _exists(self, kind: Kind, name: str) -> bool:
        state = self._state
        match kind:
            case "job":
                return name in state.jobs or state.ended.get(name) is not None
            case "node":
                return name in state.nodes
            case "rack":
                return name in state.rack_numbers
            case "team":
                return name in state.rosters or ("team", name) in state.use or name in self._teams_of_jobs

    @cached_property
    def _teams_of_jobs(self) -> set[str]:
        """The books have no index of the teams whose jobs have only ever waited."""
        return {job.spec.team for job in self._state.jobs.values()}
