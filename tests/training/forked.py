"""A job with no cluster: the test is its supervisor, and workers are forked with PyTorch already imported.

A worker runs a function of `loops.py` in the job's folder. To be lost, it creates the file `lost-NODE`, and
freezes or kills itself. `Job.run` then does the same to the rest of the node, and gives its rank to another.
"""

import json
import multiprocessing
import os
import secrets
import signal
import time
from collections import Counter
from contextlib import suppress
from importlib import import_module
from itertools import count

from keelrack.workers.bench.trial import JOB_ENV
from tests.training.trials import needs

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("pytest", "keelrack.workers.bench.trial", "keelrack.torch", "torch._dynamo"),
        *(f"torch.distributed.{name}" for name in ("fsdp", "tensor.parallel", "pipelining", "checkpoint")),
    ]
)
_PATIENCE_S = 120


def _work(folder, env, log, program, arguments):
    os.chdir(folder)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    for name in [name for name in os.environ if name.startswith("KEELRACK_")]:
        del os.environ[name]
    os.environ.update(env)
    import_module("faulthandler").register(signal.SIGUSR2)
    import_module("torch").set_num_threads(1)
    module, _, function = program.rpartition(".")
    getattr(import_module(f"tests.training.{module or 'loops'}"), function)(**arguments)


def _send(process, number):
    with suppress(ProcessLookupError):  # the fork server reaps a worker a moment before it tells of that
        if process.exitcode is None:
            os.kill(process.pid, number)


class Job:
    def __init__(self, folder, program, *, nodes=2, slice_size=None, workers=1, env=(), **arguments):
        needs("torch")
        folder.mkdir(exist_ok=True)
        self.folder, self._program, self._arguments = folder, program, arguments
        self._slice_size, self._workers = slice_size or nodes, workers
        self._env = {**JOB_ENV, "KEELRACK_JOB_KEY": secrets.token_hex(), **dict(env)}
        self._network = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"  # of this job alone
        self._numbers, self._generations = count(1), count(1)
        self.nodes = [self.new_node() for _ in range(nodes)]
        self.processes, self._started, self.restarts = {}, [], []

    def __enter__(self):
        self.publish()
        for rank in range(len(self.nodes)):
            self.start(rank)
        return self

    def __exit__(self, error, *_):
        if error:
            for process in self._started:
                _send(process, signal.SIGUSR2)  # it prints where it is
            time.sleep(0.5)
            print(self._arguments, self.output())
        self._end(self._started)

    def new_node(self):
        return f"n{next(self._numbers)}"

    def file(self, node, kind):
        return self.folder / f"{node}.{kind}"

    def write(self, path, content):
        (self.folder / "new").write_text(json.dumps(content))
        (self.folder / "new").replace(path)

    def publish(self, to=None):
        members = [
            {
                "rank": rank,
                "node": node,
                "address": f"{self._network}.{node[1:]}",
                "rack": f"r{rank // self._slice_size}",
                "slice": rank // self._slice_size,
            }
            for rank, node in enumerate(self.nodes)
        ]
        master = {"master_addr": members[0]["address"], "master_port": 19500}
        generation = next(self._generations)
        for node in to or self.nodes:
            self.write(self.file(node, "members"), {"generation": generation, "members": members, **master})

    def place(self, rank):
        return {"KEELRACK_RANK": str(rank), "KEELRACK_NUM_NODES": str(len(self.nodes))}

    def start(self, rank):
        self.start_on(self.nodes[rank], self.place(rank))

    def start_on(self, node, variables):
        kinds = ("members", "stop", "stall", "restart", "assignment")
        env = {f"KEELRACK_{kind.upper()}_FILE": str(self.file(node, kind)) for kind in kinds}
        env |= self._env | variables | {"KEELRACK_NODE": node, "LOCAL_WORLD_SIZE": str(self._workers)}
        self.processes[node] = []
        for local in range(self._workers):
            own = (env | {"LOCAL_RANK": str(local)}, self.file(node, "log"), self._program, self._arguments)
            self.processes[node].append(process := _FORKS.Process(target=_work, args=(self.folder, *own)))
            process.start()
            self._started.append(process)

    def signal(self, node, number):
        for process in self.processes[node]:
            _send(process, number)

    def replace(self, *ranks):
        for rank in ranks:
            self.nodes[rank] = self.new_node()
        self.publish()
        for rank in ranks:
            self.start(rank)

    def exit_codes(self, node):
        return {process.exitcode for process in self.processes[node]}

    def until(self, condition):
        deadline = time.monotonic() + _PATIENCE_S
        while not (found := condition()):
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.01)
        return found

    def run(self):
        """Mend every loss until the job ends, and give each worker's result."""
        self.until(self._supervise)
        size = len(self.nodes) * self._workers
        return [json.loads((self.folder / f"result-{worker}").read_text()) for worker in range(size)]

    def lines(self, name):
        path = self.folder / name
        return Counter(path.read_text().splitlines() if path.exists() else ())

    def output(self):
        return "".join(f"\n--- {log.stem}\n{log.read_text()}" for log in sorted(self.folder.glob("*.log")))

    def _supervise(self):
        codes = [self.exit_codes(node) for node in self.nodes]  # first, as a worker explains before it ends
        lost = [rank for rank, node in enumerate(self.nodes) if (self.folder / f"lost-{node}").exists()]
        asking = [path for path in self.folder.glob("*.restart") if path.stem in self.nodes]
        for rank in lost:
            self.signal(self.nodes[rank], signal.SIGSTOP)
        have_left = any(0 in each for each in codes) and (lost or self._has_waiters(codes))
        if reasons := [text for path in asking if (text := path.read_text())] or ["left"] * bool(have_left):
            self.restarts.append(reasons[0])
            self._end(self._started)
            self.replace(*range(len(self.nodes)))
        elif lost:
            self.replace(*lost)
        else:
            assert all(each <= {None, 0} for each in codes), f"a worker crashed: {codes}"
            return all(each == {0} for each in codes)
        return False

    def _has_waiters(self, codes):
        """A newcomer waits in vain for workers that finished before they heard of it."""
        finished = {node for node, each in zip(self.nodes, codes, strict=True) if 0 in each}
        generation = json.loads(self.file(self.nodes[0], "members").read_text())["generation"]
        return any(self.lines(f"{node}.ended").keys() - {str(generation)} for node in finished)

    def _end(self, processes):
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def undisturbed(folder, program, **options):
    """The results of the same program on PyTorch alone."""
    with Job(folder / "plain", program, env={"PLAIN": "1"}, **options) as job:
        return job.run()
