"""The faults: a seeded plan of rounds, and carrying it out on the processes that the run started."""

import random
import shutil
import signal
from typing import NamedTuple

import anyio

# Within a round each part of the system is hit once at most. Targets are named by role and looked up
# when the round starts, because who leads is not the seed's to choose.
TARGETS = {
    "scheduler": ["leading scheduler"] * 4 + ["standby scheduler", "every scheduler"],
    "server": ["JOURNAL server"] * 2
    + ["EVENTS server", "COMMANDS server", "LEASES server", "any server", "every server"],
    "executor": ["executor"] * 3 + ["every executor"],
    "projector": ["projector"] * 4 + ["projector and its files"],
}
_WEIGHTS = {"scheduler": 3, "server": 3, "executor": 2, "projector": 2}
# On both sides of the lease's 2.5 s, of an election, and of the 15 s after which a command is redelivered.
_LENGTHS_S = (0.1, 0.5, 1, 2, 3, 3, 4, 4, 6, 6, 9, 17)


class Fault(NamedTuple):
    action: str
    target: str
    after_s: float
    length_s: float
    pick: int


class Round(NamedTuple):
    """Faults that overlap. Unless it `settles`, the next round starts while the system still recovers."""

    faults: list
    settles: bool


def plan(seed, faults, longest_s):
    chance, rounds = random.Random(seed), []
    while faults:
        parts = dict.fromkeys(chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=chance.randint(1, 5)))
        chosen = [_fault(chance.choice(TARGETS[part]), chance, longest_s) for part in list(parts)[:faults]]
        rounds.append(Round(chosen, chance.random() < 0.75))
        faults -= len(chosen)
    return rounds


def _fault(target, chance, longest_s):
    action = "kill" if "files" in target or chance.random() < 0.55 else "freeze"
    length_s = min(chance.choice(_LENGTHS_S), longest_s)
    return Fault(action, target, chance.uniform(0, 1.5), length_s, chance.randrange(6))


async def carry_out(site, rounds, done, say):
    """Add to `done` a line for each fault: what was done to which process."""

    async def strike(fault):
        await anyio.sleep(fault.after_s)
        role, victims = await _victims(site, fault)
        for victim in victims:
            victim.kill() if fault.action == "kill" else victim.send(signal.SIGSTOP)
        if "files" in fault.target:
            shutil.rmtree(site.database.parent, ignore_errors=True)
        done.append(f"{fault.action} {role}")
        say(f"{len(done):4} {done[-1]} ({', '.join(each.name for each in victims)}) for {fault.length_s} s")
        await anyio.sleep(fault.length_s)
        for victim in victims:
            victim.start() if fault.action == "kill" else victim.send(signal.SIGCONT)

    for faults, settles in rounds:
        async with anyio.create_task_group() as tasks:
            for fault in faults:
                tasks.start_soon(strike, fault)
        if settles:
            await site.decided()
            await site.all_started()
            await anyio.sleep(1)


async def _victims(site, fault):
    """With the role that they truly had: in the middle of an election nobody leads."""

    def one_of(daemons):
        return [daemons[fault.pick % len(daemons)]]

    match fault.target.split():
        case ["every", kind]:
            return fault.target, getattr(site, f"{kind}s")
        case ["projector", *_]:
            return fault.target, [site.projector]
        case ["executor"]:
            return fault.target, one_of(site.executors)
        case [role, "scheduler"]:
            if (leader := await site.leading_scheduler()) is None:
                return "any scheduler", one_of(site.schedulers)
            standbys = [each for each in site.schedulers if each is not leader]
            return fault.target, [leader] if role == "leading" else one_of(standbys)
        case [stream, "server"] if stream != "any" and (leader := await site.leading_server(stream)):
            return fault.target, [leader]
    return "any server", one_of(site.servers)
