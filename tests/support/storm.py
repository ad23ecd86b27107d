"""A seeded storm of every kind of event. Run as a module, it prints a digest of the journals."""

import hashlib
import random

from keelrack.core.books.racks import PRODUCT_LABEL
from keelrack.core.queries import views
from keelrack.events import encode
from keelrack.events.schema import format_time
from tests.support.reducer import Bench

RACKS = {"r0": 18, "r1": 18, "r2": 18, "r3": 18, "r4": 9, "r5": 18}
SETTINGS = {
    "paused": [True, False, False, False],
    "spares": [0, 1, 2],
    "lend_spares": [True, True, False],
    "movable_by_default": [True, False],
    "defrag": [True, True, False],
    "defrag_max_nodes": [2, 64],
    "defrag_after_s": [0, 60],
    "min_run_s": [0, 0, 600],
    "keep_free_racks": [0, 1],
    "repair_wait_s": [0, 300],
    "command_timeout_s": [600, 6000],
    "quarantine_failures": [0, 2],
    "levels": [[], ["spine"]],
    "slice_size": [8, 16],
    "order": ["fair", "fair", "fifo"],
    "short_jobs_first": [True, False],
}


class Storm:
    def __init__(self, seed):
        self.chance, self.bench = random.Random(seed), Bench()
        self.members = {rack: [f"{rack}n{n}" for n in range(size)] for rack, size in RACKS.items()}
        self.nodes = [node for nodes in self.members.values() for node in nodes]
        self.restore_racks()
        for team in "ab" if seed % 2 else "":
            self.bench.send("team.configured", team=team, quota_gpus=128)

    def restore_racks(self):
        for index, (rack, nodes) in enumerate(self.members.items()):
            self.bench.send("rack.registered", rack=rack, nodes=nodes, labels={"spine": "xy"[index % 2]})

    def rage(self, steps, check=True):
        acts = {
            self.submit: 22, self.end: 14, self.confirm: 40, self.report: 3, self.fail: 5, self.recover: 6,
            self.cordon: 3, self.wait: 8, self.update: 2, self.configure: 2, self.rewire: 1,
            self.book: 1,
        }  # fmt: skip
        for act in self.chance.choices(list(acts), list(acts.values()), k=steps):
            act()
            if check:
                self.bench.check_settled()
        return self

    def maybe(self, **choices):
        return {
            key: value for key, values in choices.items() if (value := self.chance.choice(values)) is not None
        }

    def some_job(self):
        return self.chance.choice(sorted(self.bench.state.jobs) or ["nobody"])

    def submit(self):
        sizes = [{"gpus": n} for n in (1, 2, 3, 4)] + [
            {"nodes": n} for n in (1, 1, 2, 2, 4, 8, 10, 16, 24, 32)
        ]
        sizes += [{"nodes": 16, "slice_size": 8}, {"nodes": 12, "slice_size": 4, "spread": True}]
        fields = self.maybe(
            priority=[0, 1, 2],
            preemptible=[True, False],
            movable=[None, True, False],
            team=[None, None, "a", "b"],
            time_limit_s=[None, 900, 9000],
            checkpoint_interval_s=[None, 900],
            spares=[None, None, 0, 1],
            user=[None, "u1", "u2"],
            recovery=[None, "restart", "hot", "slice"],
            retries=[None, 1],
            held=[None] * 20 + [True],
            after=[None] * 10 + [[self.some_job()]],
            after_any=[None] * 15 + [[self.some_job()]],
            run=[None, None, {"stop_grace_s": 300}],
            exclude=[None] * 8 + [self.chance.sample(self.nodes, 3)],
            same=[None] * 6 + ["spine"],
            selector=[None] * 6 + [{"spine": "x"}],
            id=[None, str(self.chance.randrange(500))],
        )
        size = self.chance.choice(sizes)
        if self.chance.random() < 0.25:
            fields |= {"group": "g", **self.maybe(max_running=[None, 2], max_disrupted=[None, 1, 1])}
        elif self.chance.random() < 0.03:
            size, fields = {"on_node": self.chance.choice(self.nodes)}, self.maybe(time_limit_s=[None, 900])
        self.bench.send("job.submitted", job=f"j{self.chance.randrange(60)}", **size, **fields)

    def end(self):
        if self.chance.random() < 0.3:
            self.bench.send("job.cancelled", job=self.some_job())
        else:
            self.bench.send(
                "job.completed", job=self.some_job(), **self.maybe(outcome=[None, None, "failed"])
            )

    def confirm(self):
        if self.bench.open:
            command = self.chance.choice(self.bench.open)
            self.bench.confirm(command)
            if self.chance.random() < 0.8:  # else the commands that it overtook are confirmed later
                newer = [
                    c for c in self.bench.open if c.job != command.job or c.generation > command.generation
                ]
                self.bench.open = newer

    def report(self):
        if not self.bench.open:
            return
        command = self.chance.choice(self.bench.open)
        about = {"job": command.job, "generation": command.generation}
        nodes = [*command.leaving, *(node for part in command.slices for node in part.nodes)]
        if self.chance.random() < 0.3:
            self.bench.send("command.progressed", **about)
        else:
            self.bench.send(
                "command.failed", **about, **self.maybe(node=[None, self.chance.choice(nodes or [None])])
            )

    def fail(self):
        self.bench.send("node.failed", node=self.chance.choice(self.nodes), **self.maybe(fault=[None, "gpu"]))

    def recover(self):
        down = sorted(name for name, node in self.bench.state.nodes.items() if node.faults)
        self.bench.send("node.recovered", node=self.chance.choice(down or self.nodes), fault="*")

    def cordon(self):
        closed = sorted(name for name, node in self.bench.state.nodes.items() if node.cordon)
        rack, drain = self.chance.choice(list(RACKS)), self.chance.random() < 0.6
        deadline = self.maybe(deadline_s=[None, 900]) if drain else {}
        match self.chance.randrange(10):
            case 0:
                self.bench.send("node.cordoned", rack=rack, drain=drain)
            case 1 | 2 | 3:
                self.bench.send("node.uncordoned", rack=rack)
            case 4 | 5 | 6:
                self.bench.send("node.cordoned", node=self.chance.choice(self.nodes), drain=drain, **deadline)
            case _:
                self.bench.send("node.uncordoned", node=self.chance.choice(closed or self.nodes))

    def book(self):
        name, starts_s = self.chance.choice("mn"), self.chance.choice([0, 600, 3_000, 20_000])
        if self.chance.random() < 0.3:
            self.bench.send("maintenance.cancelled", name=name)
            return
        where = self.chance.choice(
            [{"rack": self.chance.choice(list(RACKS))}, {"node": self.chance.choice(self.nodes)}]
        )
        starts, ends = (format_time(self.bench.now_ms + 1000 * s) for s in (starts_s, starts_s + 2_000))
        self.bench.send("maintenance.planned", name=name, starts=starts, ends=ends, **where)

    def wait(self):
        if self.chance.random() < 0.1:  # long enough for jobs to ripen
            self.bench.work(self.chance.choice([3_000, 30_000]))
        else:
            self.bench.advance(self.chance.choice([1, 20, 70, 400]))

    def update(self):
        if self.chance.random() < 0.4:
            self.bench.send(self.chance.choice(["job.checkpointed", "job.progressed"]), job=self.some_job())
        else:
            fields = self.maybe(
                priority=[0, 3],
                time_limit_s=[None, 600, 20_000],
                held=[None, None, False, True],
                user=[None, "u1"],
            )
            self.bench.send("job.updated", job=self.some_job(), **fields)

    def configure(self):
        if self.chance.random() < 0.25:
            fields = self.maybe(quota_gpus=[None, 32, 128], cap_gpus=[None, 160])
            self.bench.send("team.configured", team=self.chance.choice("ab"), **fields)
        else:
            chosen = self.maybe(**{key: SETTINGS[key] for key in self.chance.sample(list(SETTINGS), 3)})
            self.bench.send("policy.changed", settings={"paused": False} | chosen)

    def rewire(self):
        rack = self.chance.choice(list(RACKS))
        nodes = [node for node in self.members[rack] if self.chance.random() < 0.93]
        nodes += [
            node for node in self.chance.sample(self.nodes, self.chance.randrange(2)) if node not in nodes
        ]
        labels = {"spine": self.chance.choice("xy")} | self.maybe(
            **{PRODUCT_LABEL: [None, None, None, "other"]}
        )
        self.bench.send("rack.registered", rack=rack, nodes=nodes, labels=labels)

    def calm(self):
        """Mend everything, and end each job once it runs."""
        bench = self.bench
        bench.send("policy.changed", settings={"paused": False, "keep_free_racks": 0, "slice_size": 16})
        self.restore_racks()
        for team in "ab":
            bench.send("team.configured", team=team)
        for name in "mn":
            bench.send("maintenance.cancelled", name=name)
        for name in sorted(bench.state.jobs):
            bench.send("job.updated", job=name, held=False)
        for rack in RACKS:
            bench.send("node.uncordoned", rack=rack)
        for node in self.nodes:
            bench.send("node.recovered", node=node, fault="*")
            bench.send("node.uncordoned", node=node)
        for _ in range(300):
            bench.settle()
            for name in sorted(bench.state.jobs):
                if views.job_status(bench.state, name).slices:
                    bench.send("job.completed", job=name)
            bench.settle()
            bench.advance(100)
            if not bench.state.jobs:
                break


if __name__ == "__main__":
    print(hashlib.sha256(encode([Storm(seed).rage(500).bench.records for seed in range(1, 4)])).hexdigest())
