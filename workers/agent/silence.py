"""Tells a dead node from a blip, and both from a failure of the network. Time is an input."""

from collections.abc import Iterable
from typing import NamedTuple


class Watched(NamedTuple):
    """A registered node that is not known to be silent already. `heard` is None if it never has been.

    `working`: a job has started on it. `wanted`: a job waits to start on it. `down`: it has another fault.
    """

    node: str
    heard: float | None
    working: bool = False
    wanted: bool = False
    down: bool = False


class Judgement(NamedTuple):
    """`overdue` nodes are worth a ping, and `dead` ones are to be failed."""

    overdue: list[str]
    dead: list[str]
    alarm: str | None


class Silence:
    def __init__(self, grace_s: float, mass_percent: int) -> None:
        self.grace_s, self._mass_percent = grace_s, mass_percent
        self._expected: dict[str, float] = {}
        self.was_mass = False

    def start_over(self) -> None:
        """Give every node a whole grace period, since for a while it could not have been heard."""
        self._expected = {}

    def judge(self, watched: Iterable[Watched], now: float) -> Judgement:
        nodes = list(watched)
        self._expected = {each.node: self._expected.get(each.node, now) for each in nodes}
        quiet_s = {each.node: now - max(self._expected[each.node], each.heard or 0) for each in nodes}
        overdue = [each.node for each in nodes if each.heard is None or now - each.heard > self.grace_s / 3]
        silent = [each for each in nodes if quiet_s[each.node] > self.grace_s]

        # Half the grace period counts here, as agents that fell silent together were last heard apart.
        fleet = [each for each in nodes if not each.down]
        quiet = [each for each in fleet if quiet_s[each.node] > self.grace_s / 2]
        lost = sum(map(_had_an_agent, quiet))
        if self.is_mass(lost, sum(map(_had_an_agent, fleet))):
            self.was_mass = True
            past_a_blip = any(_had_an_agent(each) and not each.down for each in silent)
            return Judgement(overdue, [], _alarm(len(quiet), len(fleet)) if past_a_blip else None)
        if self.was_mass:  # they are coming back, and the rest may be on their way
            self.was_mass = False
            self.start_over()
            return Judgement(overdue, [], None)

        if not self.is_mass(len(quiet) - lost, len(fleet)):
            return Judgement(overdue, [each.node for each in silent], None)
        # Most nodes have no agent yet. Jobs are steered to those that do, and the rest are left alone.
        somewhere = len(quiet) < len(fleet)
        dead = [each.node for each in silent if _had_an_agent(each) or (each.wanted and somewhere)]
        return Judgement(overdue, dead, _no_agents(len(quiet), len(fleet)) if silent else None)

    def is_mass(self, count: int, among: int) -> bool:
        return count >= 2 and 100 * count > self._mass_percent * among


def _had_an_agent(node: Watched) -> bool:
    return node.heard is not None or node.working


def _alarm(quiet: int, fleet: int) -> str:
    return (
        f"mass silence: the agents of {quiet} of {fleet} nodes do not answer, so the nodes are not failed. "
        "Check the network and the agents; publish node.failed for nodes that are really down."
    )


def _no_agents(quiet: int, fleet: int) -> str:
    return f"mass silence: {quiet} of {fleet} nodes have no agent. Start `keelrack agent` on each."
