"""One node that takes its orders straight from a test, with real processes and no server."""

import os
import re

from keelrack.events.schema import Place, Run, Slice, Stop, Swap
from keelrack.workers.agent.environment import Host
from keelrack.workers.agent.node import NodeRanks
from keelrack.workers.agent.protocol import AgentOrder, JournalTimeline
from tests.support.processes import wait_until
from tests.support.ranks import obedient, starts


class Bench:
    """Node `a`, and commands that name it."""

    def __init__(self, folder):
        self.folder, self.node, self.key = folder, None, "key"
        self.run = Run(command=obedient(folder))
        self.timeline = JournalTimeline("old")
        self.restart()

    def restart(self, **host):
        if self.node:
            self.node.close()
        self.node = NodeRanks("a", "test", self.folder / "agent", Host(**{"variables": os.environ} | host))

    def order(self, kind, generation, nodes="ab", job="j", gpus=None, start=True, standby=False, **fields):
        if kind is Stop:
            command = Stop(job=job, generation=generation, reason="cancelled", slices=())
        else:
            slices = (Slice("r", tuple(nodes), gpus),)
            fields = {"restart_generation": generation, "recovery": "hot"} | fields
            command = kind(job=job, generation=generation, reason="", slices=slices, run=self.run, **fields)
        addresses = tuple(f"{node}.test" for node in nodes) if start else None
        key = self.key if start else ""
        order = AgentOrder(
            timeline=self.timeline,
            standby=standby,
            command=command,
            gpus_per_node=(4,),
            addresses=addresses,
            key=key,
        )
        return self.node.obey(order)

    def swap(self, generation, failed="b", replacement="c", nodes="ac", restart_generation=1, **more):
        fields = {"failed": failed, "replacement": replacement, "restart_generation": restart_generation}
        return self.order(Swap, generation, nodes, **fields, **more)

    def rank(self, job="j"):
        self.node.settle()
        return next((rank for rank in self.node.ranks() if rank.job == job), None)

    def reach(self, phase, job="j"):
        return wait_until(lambda: (rank := self.rank(job)) and rank.phase == phase and rank)

    def started(self, count):
        return wait_until(
            lambda: self.rank() and len(found := starts(self.folder)) >= count and found[count - 1]
        )

    def gone(self, job="j"):
        wait_until(lambda: self.rank(job) is None)

    def log(self, job="j"):
        return "".join(file.read_text() for file in sorted(self.node.folder_of(job).glob("*.log")))

    def output_of(self, script, generation=1, job="j", run=None, **fields):
        """Run a shell script as a new job to its end."""
        self.run = Run(command=("sh", "-c", script), **run or {})
        self.order(Place, generation, job=job, **fields)
        self.reach("exited", job)
        output = self.node.present[job].log.read_text()
        return re.sub(r"keelrack: the rank (exited|was ended) .*\n\Z", "", output)
