"""What makes up a worker's state, how to read it, and how to put it back.

`state_dict` is most of it. The rest is what a checkpoint may leave out and a repeated step may not:
gradients, buffers that are not persistent, which layers are frozen or in training mode, and random numbers.
"""

import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from keelrack.torch.encoding import is_a

_SHARDED = (
    "DTensor",
    "ShardedTensor",
    "FlatParameter",
    "FullyShardedDataParallel",
    "ZeroRedundancyOptimizer",
)
_DTENSOR_RANDOM = "torch.distributed.tensor._random"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def check_replicated(module: nn.Module, optimizer: Optimizer) -> None:
    if any(is_a(each, *_SHARDED) for each in (optimizer, *module.modules(), *module.parameters())):
        raise ValueError("sharded state is tied to its process group, so make it inside HotSwap.of(build)")
    if any(isinstance(each, DistributedDataParallel) for each in module.modules()):
        raise ValueError("give HotSwap the bare module; it applies DistributedDataParallel itself")


class Parts:
    """The objects with state among those that the user gave. `wrapper` is HotSwap's own, if it made one."""

    def __init__(self, given: Any, device: torch.device) -> None:
        self._parts = list({id(part): part for part in _with_state(given)}.values())
        if not self._parts:
            raise ValueError("build must return the model, its optimizer and all else that has state")
        self._device = device
        self.wrapper: DistributedDataParallel | None = None
        self._first_learning: list[bool] = []
        for wrapper in _wrappers(self._modules()):
            wrapper.register_forward_pre_hook(_note_no_sync)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts)

    def wrap(self, **options: Any) -> None:
        """DDP reduces the parameters that are not frozen when it is made, so those must stay the same."""
        parameters = list(self._parts[0].parameters())
        self._first_learning = self._first_learning or [each.requires_grad for each in parameters]
        for parameter, learning in zip(parameters, self._first_learning, strict=True):
            parameter.requires_grad_(learning)
        self.wrapper = DistributedDataParallel(self._parts[0], **options)
        self.wrapper.register_forward_pre_hook(_note_no_sync)

    def unwrap(self) -> None:
        for wrapper in _wrappers(self._modules()):
            wrapper._remove_autograd_hooks()  # they would go on sending gradients to the old group
        self.wrapper = None

    def release(self) -> None:
        """The loop's variables still refer to these parts while the next are built. Free most of them."""
        for part in self._parts:
            if isinstance(part, Optimizer):
                part.state.clear()
        for parameter in self._parameters():
            parameter.grad = None

    def read(self) -> dict[str, Any]:
        """The state as it is now. Its tensors are the live ones."""
        parts = [_read(part) for part in self._parts]  # first, as this also makes FSDP shard its parameters
        modules, parameters = self._modules(), self._parameters()
        owned = {id(each) for module in modules for each in module._parameters.values()}
        return {
            "parts": parts,
            "loose": [None if id(each) in owned else each for each in parameters],
            "gradients": [each.grad for each in parameters],
            "learning": [each.requires_grad for each in parameters],
            "training": [module.training for module in modules],
            "buffers": [
                (index, name, module._buffers.get(name))
                for index, module in enumerate(modules)
                for name in module._non_persistent_buffers_set
            ],
            "syncs": [each.require_forward_param_sync for each in _wrappers(modules)],
            "random": read_random(self._device),
            "settled": self.are_settled(),
        }

    def write(self, state: Mapping[str, Any]) -> None:
        self.write_parts(state)
        modules = self._modules()
        columns = (self._parameters(), state["loose"], state["gradients"], state["learning"])
        for parameter, value, gradient, learning in zip(*columns, strict=True):
            if value is not None:
                parameter.detach().copy_(value)
            parameter.requires_grad_(learning).grad = gradient
        for module, training in zip(modules, state["training"], strict=True):
            module.training = training
        for index, name, buffer in state["buffers"]:
            modules[index].register_buffer(name, buffer, persistent=False)
        for wrapper, syncs in zip(_wrappers(modules), state["syncs"], strict=True):
            wrapper.require_forward_param_sync = syncs
        write_random(state["random"], self._device)

    def write_parts(self, state: Mapping[str, Any]) -> None:
        for part, own in zip(self._parts, state["parts"], strict=True):
            _write(part, own)

    def are_settled(self) -> bool:
        """False while PyTorch holds gradients that it has not reduced yet, where nothing can load them."""
        modules = self._modules()
        sharded = [each._get_fsdp_state() for each in modules if hasattr(each, "_get_fsdp_state")]
        if any(_holds_gradients(group) for state in sharded for group in state._fsdp_param_groups):
            return False
        return not any(getattr(each, "_holds_back", False) for each in _wrappers(modules))

    def _modules(self) -> list[nn.Module]:
        roots = [self.wrapper, *self._parts]
        return list(
            dict.fromkeys(each for root in roots if isinstance(root, nn.Module) for each in root.modules())
        )

    def _parameters(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        for part in self._parts:
            if isinstance(part, nn.Module):
                found += part.parameters()
            elif isinstance(part, Optimizer):
                found += _optimized(part)
            elif isinstance(part, torch.Tensor) and part.is_leaf:
                found.append(part)
        return list({id(each): each for each in found}.values())


class _Entries:
    """What a loop keeps beside the parts in a dict or a namespace, such as a count of tokens.

    That is its numbers, and whatever has been put there since `build`, which makes all else again.
    """

    def __init__(self, entries: dict[Any, Any]) -> None:
        self._entries = entries
        self._built = {key: each for key, each in entries.items() if not isinstance(each, int | float)}

    def state_dict(self) -> tuple[list[Any], dict[Any, Any]]:
        built, entries = self._built, self._entries
        own = {key: each for key, each in entries.items() if key not in built or each is not built[key]}
        if late := [key for key, each in own.items() if hasattr(each, "load_state_dict")]:
            raise ValueError(f"a newcomer would lack the part {late[0]!r}; make it inside build")
        return list(entries), own

    def load_state_dict(self, state: tuple[list[Any], dict[Any, Any]]) -> None:
        keys, values = state[0], self._built | state[1]
        self._entries.clear()
        for key in keys:
            self._entries[key] = values[key]


class _Pipeline:
    """A new schedule finds its shapes with a trial pass, which changes buffers and can clear gradients.

    An undisturbed job has only one such pass, so any later one must leave no trace.
    """

    def __init__(self, schedule: Any) -> None:
        self._prepare, self._has_run = schedule._initialize_pp_stages, False
        schedule._initialize_pp_stages = self._prepare_after_a_swap
        self._is_repeat = False

    def state_dict(self) -> bool:
        return self._has_run

    def load_state_dict(self, has_run: bool) -> None:
        self._has_run = self._is_repeat = has_run

    def _prepare_after_a_swap(self, stages: list[Any], *arguments: Any, **options: Any) -> Any:
        modules = [stage.submod for stage in stages if self._is_repeat]
        buffers = [(each, each.clone()) for module in modules for each in module.buffers()]
        gradients = [(each, each.grad) for module in modules for each in module.parameters()]
        for parameter, _ in gradients:
            parameter.grad = None
        result = self._prepare(stages, *arguments, **options)
        for buffer, value in buffers:
            buffer.copy_(value)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        self._has_run, self._is_repeat = True, False
        return result


def read_random(device: torch.device) -> dict[str, Any]:
    numpy = sys.modules.get("numpy.random")
    return {
        "torch": torch.get_rng_state(),
        "gpu": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python": random.getstate(),
        "numpy": numpy.get_state(legacy=False) if numpy else None,
        "dtensor": getattr(sys.modules.get(_DTENSOR_RANDOM), "_rng_tracker", None) is not None,
    }


def write_random(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if state["gpu"] is not None:
        torch.cuda.set_rng_state(state["gpu"], device)
    random.setstate(state["python"])
    if state["numpy"] is not None:
        __import__("numpy.random").random.set_state(state["numpy"])
    # On GPUs, DTensor's first random operation broadcasts worker 0's generator. It has to stay the only one.
    if dtensor := sys.modules.get(_DTENSOR_RANDOM):
        tracker = None
        if state["dtensor"]:
            mesh = dtensor.DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)
            tracker = dtensor.OffsetBasedRNGTracker(mesh, run_state_sync=False)
        vars(dtensor)["_rng_tracker"] = tracker


def _with_state(given: Any) -> Iterator[Any]:
    if is_a(given, "ZeroRedundancyOptimizer"):
        yield from (given, given.optim)
    elif hasattr(given, "load_state_dict") or isinstance(given, torch.Tensor) or _is_generator(given):
        yield given
    elif is_a(given, "ndarray"):
        if given.flags.writeable and not is_a(given, "memmap"):  # those are data to read
            yield given
    elif isinstance(given, list | deque) and all(isinstance(each, int | float) for each in given):
        yield given
    elif isinstance(given, list | tuple):
        for each in given:
            yield from _with_state(each)
    elif isinstance(given, dict):
        yield from _with_state((*given.values(), _Entries(given)))
    elif isinstance(given, SimpleNamespace) or (is_dataclass(given) and hasattr(given, "__dict__")):
        yield from _with_state(vars(given))
    elif is_dataclass(given):
        yield from _with_state([getattr(given, field.name, None) for field in fields(given)])
    elif is_a(given, "_PipelineSchedule"):
        yield from _with_state([_Pipeline(given), getattr(given, "_stages", None) or given._stage])
    elif is_a(given, "_PipelineStageBase"):
        yield given.submod
    elif hasattr(given, "__next__"):
        raise ValueError(
            f"HotSwap cannot tell a newcomer where {given!r} stands; give it state_dict and "
            "load_state_dict, or make each batch from the number of the step"
        )
    else:  # perhaps an object of the user's that holds a model or an optimizer
        for each in getattr(given, "__dict__", {}).values():
            if hasattr(type(each), "load_state_dict") or _is_generator(each):
                yield from _with_state(each)


def _is_generator(part: Any) -> bool:
    return isinstance(part, torch.Generator | random.Random) or _is_numpy_generator(part)


def _is_numpy_generator(part: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(part, numpy.Generator | numpy.RandomState)


def _read(part: Any) -> Any:
    if isinstance(part, torch.Generator):
        return part.get_state()
    if not hasattr(part, "load_state_dict"):
        return part
    if is_a(part, "ZeroRedundancyOptimizer"):  # its own state_dict wants every worker's shard
        return Optimizer.state_dict(part)
    return part.state_dict()


def _write(part: Any, state: Any) -> None:
    if isinstance(part, torch.Tensor):
        part.detach().copy_(state)
    elif isinstance(part, torch.Generator):
        part.set_state(state)
    elif is_a(part, "ZeroRedundancyOptimizer"):
        Optimizer.load_state_dict(part, state)
    elif hasattr(part, "load_state_dict"):
        part.load_state_dict(state)
    elif isinstance(part, random.Random):
        part.setstate(state.getstate())
    elif is_a(part, "RandomState"):
        part.set_state(state.get_state(legacy=False))
    elif _is_numpy_generator(part):
        part.bit_generator.state = state.bit_generator.state
    elif is_a(part, "ndarray"):
        part[...] = state
    else:
        part.clear()
        part.extend(state)
    if isinstance(part, torch.amp.GradScaler) and part.is_enabled():
        part._per_optimizer_states.clear()  # whether it has unscaled in the step that was given up
    if isinstance(part, Optimizer) and type(part).load_state_dict is Optimizer.load_state_dict:
        # Loading casts the state to each parameter's type, which would round float32 moments to bfloat16.
        for index, parameter in enumerate(_optimized(part)):
            for name, value in state["state"].get(index, {}).items():
                if isinstance(value, torch.Tensor):
                    part.state[parameter][name] = value


def _optimized(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _wrappers(modules: list[nn.Module]) -> list[DistributedDataParallel]:
    return [each for each in modules if isinstance(each, DistributedDataParallel)]


def _note_no_sync(wrapper: DistributedDataParallel, _: object) -> None:
    """Under `no_sync`, DDP remembers out of reach which parameters were used, if it looks for unused ones."""
    if torch.is_grad_enabled() and wrapper.find_unused_parameters:
        wrapper._holds_back = not wrapper.require_backward_grad_sync


def _holds_gradients(group: Any) -> bool:
    """What FSDP does after `set_requires_gradient_sync(False)` or `set_requires_all_reduce(False)`."""
    return group._partial_reduce_output is not None or any(
        each.unsharded_accumulated_grad is not None
        or getattr(getattr(each, "_unsharded_param", None), "grad", None) is not None
        for each in group.fsdp_params
    )
