"""The faults: a seeded plan of rounds, and carrying it out on the processes that the run started."""

import random
import shutil
import signal
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from tests.chaos import load

# Within a round each part of the system is hit once at most. Targets are named by role and looked up
# when the round starts, because who leads is not the seed's to choose.
TARGETS = {
    "scheduler": ["leading scheduler"] * 4 + ["standby scheduler", "every scheduler"],
    "server": ["JOURNAL server"] * 2
    + ["EVENTS server", "COMMANDS server", "LEASES server", "any server", "every server"],
    "executor": ["executor"] * 3 + ["every executor"],
    "projector": ["projector"] * 4 + ["projector and its files"],
    "clock": ["leading scheduler"] * 2 + ["standby scheduler", "every scheduler", "agent", "agent"],
    "network": ["leader's server"] * 2
    + ["JOURNAL server", "executor's server", "agent's server", "leading scheduler", "executor", "agent"],
}
_WEIGHTS = {"scheduler": 3, "server": 2, "executor": 2, "projector": 1, "clock": 3, "network": 2}
# On both sides of the lease's 2.5 s, of an election, and of the 15 s after which a command is redelivered.
_LENGTHS_S = (0.1, 0.5, 1, 2, 3, 3, 4, 4, 6, 6, 9, 17)
_STEPS_S = {"step forward": (600, 86_400), "step back": (-600, -86_400)}
_ALARM_WAIT_S = 60


class Fault(NamedTuple):
    """`action` is kill, freeze, step forward, step back, cut in, cut out or cut both."""

    action: str
    target: str
    after_s: float = 0
    length_s: float = 1
    pick: int = 1


class Round(NamedTuple):
    """Faults that overlap, and perhaps a flood of events that begins just before them.

    Unless it `settles`, the next round starts while the system still recovers.
    """

    faults: list
    settles: bool = True
    flood: bool = False


@dataclass
class Outcome:
    done: list = field(default_factory=list)  # for each fault, what was done to a process in which role
    floods: int = 0
    unnoticed: list = field(default_factory=list)  # steps of a clock that raised no alarm
    resumed_s: list = field(default_factory=list)  # from a round's end to the verdict on a new event
    resumed_while_cut_s: list = field(default_factory=list)  # the same from the cutting off of a server


def plan(seed, faults):
    chance, rounds = random.Random(seed), []
    while faults:
        parts = dict.fromkeys(chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=chance.randint(2, 7)))
        if "network" in parts:  # with one server cut off, the other two must stay up
            parts.pop("server", None)
        chosen = [_fault(part, chance) for part in list(parts)[:faults]]
        rounds.append(Round(chosen, chance.random() < 0.75, flood=len(rounds) % 5 == 1))
        faults -= len(chosen)
    return rounds


def _fault(part, chance):
    target = chance.choice(TARGETS[part])
    if part == "clock":
        action = chance.choice(list(_STEPS_S))
    elif part == "network":
        action = chance.choice(["cut in", "cut out", "cut both"])
    else:
        action = "kill" if "files" in target or chance.random() < 0.55 else "freeze"
    return Fault(action, target, chance.uniform(0, 1.5), chance.choice(_LENGTHS_S), chance.randrange(6))


async def carry_out(site, rounds, outcome, say):
    async def strike(fault):
        await anyio.sleep(fault.after_s)
        role, victims = await _victims(site, fault)
        outcome.done.append(f"{fault.action} {role}")
        names = ", ".join(each.name for each in victims)
        say(f"{len(outcome.done):4} {outcome.done[-1]} ({names}) for {fault.length_s} s")
        act = {"kill": _kill, "freeze": _freeze, "step": _step, "cut": _cut}[fault.action.split()[0]]
        await act(site, fault, victims, outcome)

    for faults, settles, flood in rounds:
        async with anyio.create_task_group() as tasks:
            if flood:
                outcome.floods += 1
                say(f"     flood {outcome.floods}")
                tasks.start_soon(load.flood, site.flooder, site.ledger, outcome.floods)
            for fault in faults:
                tasks.start_soon(strike, fault)
        if settles:
            outcome.resumed_s.append(await _time_to_a_verdict(site))
            say(f"     scheduling again after {outcome.resumed_s[-1]:.1f} s")
            await site.all_started()
            await anyio.sleep(1)


async def _time_to_a_verdict(site):
    began = time.monotonic()
    await site.decided()
    return time.monotonic() - began


async def _kill(site, fault, victims, outcome):
    for victim in victims:
        victim.kill()
    if "files" in fault.target:
        shutil.rmtree(site.database.parent, ignore_errors=True)
    await anyio.sleep(fault.length_s)
    for victim in victims:
        victim.start()


async def _freeze(site, fault, victims, outcome):
    for victim in victims:
        victim.send(signal.SIGSTOP)
    await anyio.sleep(fault.length_s)
    for victim in victims:
        victim.send(signal.SIGCONT)


async def _step(site, fault, victims, outcome):
    """The clock stays wrong until the alarm is heard. None is owed by a process that was not there for it."""
    lives = [victim.process for victim in victims]
    owed = all(victim.process and site.has_started(victim) for victim in victims)
    heard_before = len(site.ledger.alarms)
    whose = victims[0].name if fault.target == "agent" else "scheduler"
    step_s = _STEPS_S[fault.action][fault.pick % 2]

    def noticed():
        return any(whose in each and f"{step_s:+,} s" in each for each in site.ledger.alarms[heard_before:])

    for victim in victims:
        site.clocks[victim.name].set(step_s)
    await anyio.sleep(fault.length_s)
    with anyio.move_on_after(_ALARM_WAIT_S) as waiting:
        while owed and not noticed() and lives == [victim.process for victim in victims]:  # noqa: ASYNC110
            await anyio.sleep(0.1)
    if waiting.cancelled_caught:
        outcome.unnoticed.append(f"{fault.action} of {victims[0].name}")
    for victim in victims:
        site.clocks[victim.name].set(0)
    await anyio.sleep(1)  # for it to notice this step too, before another


async def _cut(site, fault, victims, outcome):
    """A server loses its peers, and a service the server that it uses. It heals once scheduling works."""
    (victim,) = victims
    if is_server := victim in site.servers:
        others = [each.name for each in site.servers if each is not victim]
    else:
        others = [site.network.target_of(victim.name)]
    with site.network.cut(victim.name, others, fault.action.split()[1]):
        until = anyio.current_time() + fault.length_s
        took_s = await _time_to_a_verdict(site)
        if is_server:
            outcome.resumed_while_cut_s.append(took_s)
        # Every other time, an agent's link stays cut for longer than the agent may be silent.
        await anyio.sleep_until(until + (20 if "agent" in fault.target and fault.pick % 2 else 0))


async def _victims(site, fault):
    """With the role that they truly had: in the middle of an election nobody leads."""

    def one_of(daemons):
        return [daemons[fault.pick % len(daemons)]]

    match fault.target.split():
        case ["every", kind]:
            return fault.target, getattr(site, f"{kind}s")
        case ["projector", *_]:
            return fault.target, [site.projector]
        case ["executor" | "agent" as kind]:
            return fault.target, one_of(getattr(site, f"{kind}s"))
        case [role, "scheduler"]:
            if (leader := await site.leading_scheduler()) is None:
                return "any scheduler", one_of(site.schedulers)
            standbys = [each for each in site.schedulers if each is not leader]
            return fault.target, [leader] if role == "leading" else one_of(standbys)
        case [whose, "server"] if whose.endswith("'s"):
            user = "leading scheduler" if whose == "leader's" else whose.removesuffix("'s")
            _, (service,) = await _victims(site, fault._replace(target=user))
            if used := [each for each in site.servers if each.name == site.network.target_of(service.name)]:
                return fault.target, used
        case [stream, "server"] if stream != "any" and (leader := await site.leading_server(stream)):
            return fault.target, [leader]
    return "any server", one_of(site.servers)
