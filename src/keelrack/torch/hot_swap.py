"""The training loop's side of a hot swap. A step is a transaction, and a swap rolls it back.

    step 7 -> vote -> snapshot 8 -> step 8 -> vote -> snapshot 9 -> ...
                      '-> to the keepers -----^ arrives before the vote

A worker votes when its step has ended with no error and no abort. It takes a snapshot only after it has heard
every worker's vote. So no snapshot holds junk from an aborted collective: whoever aborted has not voted.

A worker can die before its copy arrives, so the last version is dropped only when a vote says that all
copies of the next one have. After a change of members, the workers tell each other what they hold, and go
back to the newest version of which every worker's own state is still somewhere. With none, they give up.
"""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, Self

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from keelrack import rank
from keelrack.torch import node
from keelrack.torch.copies import Copies, Version, keeper_nodes, latest_complete
from keelrack.torch.encoding import is_a
from keelrack.torch.group import Broken, ProcessGroups
from keelrack.torch.parts import Parts, Stateful, check_replicated, read_random, write_random
from keelrack.torch.peers import PeerLost
from keelrack.torch.waiting import POLL_S, in_background, result_of

_TIMEOUT = timedelta(minutes=10)
_NEWS_S = 1.0  # how much later than another node a node may hear of a command
_SLOW_IMPORTS = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel")


class VoteResult(NamedTuple):
    """What the vote on a step tells. Each is true if it is true of any worker."""

    has_leavers: bool  # its node is being moved
    is_unsettled: bool  # its state cannot be copied at this step
    is_unsafe: bool  # its last copy has not arrived yet


class HotSwap:
    """Takes the place of `init_process_group` and `DistributedDataParallel`. For sharded state, see `of`.

    `module` is the bare model, on its device. Each of `more` has `state_dict` and `load_state_dict`, as a
    scheduler or a data loader has. The state is copied after every `copy_every` steps. `timeout` bounds each
    collective, and the wait for a replacement. Other keywords go to `DistributedDataParallel`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: Optimizer,
        *more: Stateful,
        timeout: timedelta = _TIMEOUT,
        copy_every: int = 1,
        **ddp_options: Any,
    ) -> None:
        check_replicated(module, optimizer)
        self._set_up(next(module.parameters()).device, timeout, copy_every)
        self._ddp_options = ddp_options
        self._adopt((module, optimizer, *more))

    @classmethod
    def of(
        cls,
        build: Callable[[], Any],
        *,
        resume: Callable[[Any], int] | None = None,
        device: torch.device | str | None = None,
        timeout: timedelta = _TIMEOUT,
        copy_every: int = 1,
    ) -> Self:
        """Form the process group and call `build`, now and after every swap. What it returns is `parts`.

        `resume` is given the parts on every worker when the whole job starts, and never at a swap. It may
        load a checkpoint, with collectives, and returns the number of steps in it. `device` is by default
        this worker's GPU, or the CPU if it has none.
        """
        own = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
        swap = cls.__new__(cls)
        swap._set_up(torch.device(own if device in (None, "cuda") else device), timeout, copy_every)
        swap._build, swap._resume = build, resume
        swap._recover()
        return swap

    def _set_up(self, device: torch.device, timeout: timedelta, copy_every: int) -> None:
        if not isinstance(copy_every, int) or copy_every < 1:
            raise ValueError(f"copy_every must be a whole number of steps, at least 1, not {copy_every!r}")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        node.wait_for_a_rank(partial(_warm_up, device))
        self._timeout, self._copy_every = timeout, copy_every
        self._group = ProcessGroups(device, timeout)
        self._copies = Copies(self._group.peers, self.rank, pinned=self._group.on_gpu)
        self._witness = node.Witness(self._group.peers.key)
        self._first_random = read_random(device)
        self._build: Callable[[], Any] | None = None
        self._resume: Callable[[Any], int] | None = None
        self._given: Any = None
        self._loop = 0
        self._copied: Version | None = None  # this worker's newest snapshot
        self._is_joined = self._is_looping = self._attempted = self._is_cut_short = False
        self._verdict: VoteResult | None = None

    @property
    def rank(self) -> int:
        """This worker's rank in the whole job. A replacement has the rank of the worker that it replaces."""
        return self._group.rank

    @property
    def world_size(self) -> int:
        return self._group.size

    @property
    def parts(self) -> Any:
        """What `build` returned last. A swap builds anew, so read this at every step."""
        return self._given

    @property
    def model(self) -> DistributedDataParallel:
        """The module, wrapped for the present group. A swap makes a new wrapper, so do not keep this one."""
        if self._build:
            raise RuntimeError("after HotSwap.of(build), the model is among `swap.parts`")
        if self._parts.wrapper is None:
            raise RuntimeError("HotSwap.model exists only inside `for step in swap.steps(...)`")
        return self._parts.wrapper

    def steps(self, total: int, start: int = 0) -> Iterator[int]:
        """Count like `range(start, total)`, but go back after a swap, and let a newcomer begin in the middle.

        `start` is the number of steps in the checkpoint that this process has loaded, if any.
        """
        self._loop, self._is_looping = self._loop + 1, True
        try:
            with node.outliving_a_hand_over():
                self._enter(start)
                yield from self._count(total)
        finally:
            self._is_looping = False
            self._witness.watch({})

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Holds one step. If a peer is lost, the rest of the block is skipped. Other errors are raised."""
        if not self._is_looping:  # nothing could be repeated, so an error must not be swallowed
            yield
            return
        self._attempted, self._verdict = True, None
        with self._surviving():
            self._group.time_step(starts=True)
            yield
            rank.heartbeat()
            if self._is_due():
                self._wait_for_keepers()
            sending = self._copies.sending
            is_unsafe = not sending.done() or sending.exception() is not None
            own = VoteResult(node.must_hand_over(), not self._parts.are_settled(), is_unsafe)
            self._verdict = VoteResult(*map(bool, self._group.vote(*own)))
        self._is_cut_short = self._verdict is None
        self._group.time_step(starts=False)

    def _count(self, total: int) -> Iterator[int]:
        while True:
            self._recover()
            assert self._copied is not None
            if self._copied.loop < self._loop:
                node.ask_for_restart("a node was lost between two loops over swap.steps")
            if self._copied.loop > self._loop:  # a newcomer passes the loops that the others have finished
                return
            if self._step >= total:
                with self._surviving():
                    self._wait_for_keepers()
                    self._group.vote()  # or a worker might leave while another still needs it
                    return
                continue
            self._attempted, self._is_cut_short, self._verdict = False, False, None
            try:
                yield self._step
            except GeneratorExit:  # perhaps the program has seen the stop file itself
                if self._verdict and (self._verdict.has_leavers or node.must_hand_over()):
                    with suppress(Broken, PeerLost):
                        self._commit(self._verdict, total)
                        self._wait_for_keepers()
                elif self._is_cut_short and not node.must_hand_over():
                    node.restart_at_once("the loop was left at a step that a swap had interrupted")
                raise
            if not self._attempted:
                raise RuntimeError("put the whole of each step inside `with swap.attempt():`")
            if self._verdict:
                with self._surviving():
                    if self._commit(self._verdict, total):
                        self._wait_for_new_members()

    def _commit(self, verdict: VoteResult, total: int) -> bool:
        """Count the step, and tell whether nodes have handed over.

        This comes after all of the loop's body, so what follows the `with` block belongs to the step too.
        """
        copied, is_due = self._copied, self._is_due()
        assert copied is not None
        if not verdict.is_unsafe:
            self._copies.drop(lambda version: version < copied)
        self._step += 1
        if verdict.is_unsettled or self._step >= total:
            return False
        if verdict.has_leavers:
            self._hand_over()
        elif is_due:
            self._copy(self._keepers)
        return verdict.has_leavers

    def _hand_over(self) -> None:
        """Some nodes are being moved. Their workers give their state to workers that stay."""
        time.sleep(_NEWS_S)
        group, nodes = self._group, range(len(self._group.members["members"]))
        is_leaving = node.must_hand_over()
        leaves = group.vote(*(is_leaving and each == group.node for each in nodes))
        staying = [each for each in range(self.world_size) if not leaves[each // group.workers]]
        keepers = [each for each in self._keepers if each in staying]
        self._copy(keepers or staying[self.rank % len(staying) :][:1] if staying else [])
        self._wait_for_keepers()
        group.vote()

    def _is_due(self) -> bool:
        return self._copied is None or self._step + 1 - self._copied.step >= self._copy_every

    def _copy(self, keepers: list[int]) -> None:
        self._wait_for_keepers()
        self._copied = Version(self._loop, self._step)
        self._copies.hold(self._copied, self._copies.take(self._parts))
        self._copies.send(self._copied, keepers)

    def _wait_for_keepers(self) -> None:
        result_of(self._copies.sending, self._group.patience())

    def _enter(self, start: int) -> None:
        """Make the first snapshot of a loop, unless the others are under way already."""
        # A swap would build new parts, and what the program has put into these would be lost.
        loaded = self._copies.take(self._parts) if self._build and self._copied is None else None
        given = self._given
        if self._copied is not None and self._copied.loop == self._loop:
            self._restore(self._copied)  # over any checkpoint that a newcomer has loaded since
        while self._copied is None or self._copied.loop < self._loop:
            if self._copied is None:
                self._recover()
            elif not self._is_joined:
                return
            with self._surviving():
                if self._copied is None:
                    if loaded and self._given is not given:
                        self._parts.write(loaded.state(self._parts))
                    start = self._start_alike(start)
                elif self._copied.loop >= self._loop:
                    break
                self._step = start
                self._copy(self._keepers)
                self._wait_for_keepers()
        self._watch_keepers()

    def _start_alike(self, start: int) -> int:
        """Bring all workers of a job that has just started to the same step."""
        if self._resume:
            start = self._resume(self._given) or start
        furthest, negated = self._group.vote(start, -start)
        if furthest != -negated:
            if self._build or hasattr(self._given[0], "_ddp_params_and_buffers_to_ignore"):
                raise ValueError(f"workers with state of their own start at steps {-negated} to {furthest}")
            self._copies.hold(version := Version(0, furthest), self._copies.take(self._parts))
            source = -self._group.vote(-self.rank if start == furthest else -self.world_size)[0]
            if start != furthest:
                self._parts.write_parts(self._copies.fetch(source, source, version).state(self._parts))
        if not self._build:
            self._parts.wrap(**self._ddp_options)
        self._group.vote()
        return furthest

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception) and not is_a(error, "CheckpointException"):
                raise
            if not self._group.explains(error):
                time.sleep(_NEWS_S * self._group.on_gpu)  # junk from a neighbour's abort can cause any error
                if not self._group.explains(None):
                    raise
            if not self._group.is_outdated:
                self._say("has lost a peer, and waits for its replacement")
            try:
                self._wait_for_new_members()
            except TimeoutError as timeout:
                error.add_note(str(timeout))
                raise error from error.__cause__

    def _wait_for_new_members(self) -> None:
        self._is_joined = False
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not self._group.is_outdated:
            if node.must_hand_over():
                self._say("has handed over, and leaves")
                raise SystemExit(0)
            if time.monotonic() > deadline:
                raise TimeoutError("No node was replaced within HotSwap's timeout.")
            time.sleep(POLL_S)

    def _recover(self) -> None:
        while not self._is_joined or self._group.is_outdated:
            with self._surviving():
                self._join()

    def _join(self) -> None:
        group, copies = self._group, self._copies
        group.leave()
        self._discard()
        with suppress(PeerLost):
            result_of(copies.sending, group.patience())
        copies.sending = in_background(lambda: None)
        holdings = group.meet(copies.holdings())
        nodes = keeper_nodes(group.members["members"], group.node)
        self._keepers = [each * group.workers + self.rank % group.workers for each in nodes]
        self._watch_keepers()
        found = latest_complete(holdings)
        if found is None and any(holdings):
            node.ask_for_restart("a worker's state was lost together with its copies")
        if found:
            version, holders = found
            copies.drop(lambda each: each > version)
            if (holder := holders[self.rank]) != self.rank:
                copies.hold(version, copies.fetch(holder, self.rank, version))
                self._say(f"took its state at step {version.step} from worker {holder}")
        group.form()
        if self._build:
            write_random(self._first_random, group.device)  # so that every call builds the same
            self._adopt(self._build())
        if found:
            if not self._build:
                self._parts.wrap(**self._ddp_options | {"init_sync": False})
            self._restore(version)
            copies.send(version, self._keepers)  # a newcomer keeps nothing yet
            self._wait_for_keepers()
        group.vote()
        self._is_joined = True

    def _discard(self) -> None:
        """Let go of all that is tied to the old group."""
        self._is_joined = False
        if self._given is not None:
            self._parts.unwrap()
        if self._build and self._given is not None:
            self._parts.release()
            self._given = None
            del self._parts
            if self._group.on_gpu:
                gc.collect()  # the next model may need this one's memory

    def _adopt(self, given: Any) -> None:
        self._parts, self._given = Parts(given, self._group.device), given
        for part in self._parts:
            if isinstance(part, Optimizer):  # an update from junk might get into a checkpoint
                part.register_step_pre_hook(lambda *_: self._group.check())

    def _restore(self, version: Version) -> None:
        state = self._copies.own(version).state(self._parts)
        if not state["settled"]:  # only a loop's first copy is made whatever the state
            node.ask_for_restart("gradients that were held back from one loop to the next are lost")
        self._parts.write(state)
        self._copied, self._step = version, version.step

    def _watch_keepers(self) -> None:
        group, members = self._group, self._group.members["members"]
        addresses = group.peers.addresses
        self._witness.watch(
            {members[each // group.workers]["node"]: addresses[each] for each in self._keepers}
        )

    def _say(self, text: str) -> None:
        node.say(f"worker {self.rank} {text}")


def _warm_up(device: torch.device) -> None:
    for module in _SLOW_IMPORTS:
        import_module(module)
    torch.zeros(1, device=device)  # makes the GPU's context
