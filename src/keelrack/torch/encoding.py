"""Turns training state into an outline in JSON and a list of tensors, and back. It is not a pickle.

In the outline, None, numbers and text stand for themselves. All else is a list that starts with its kind, so
`(1, tensor)` becomes `["tuple", 1, ["tensor", 0, "float32", [3], None, False]]`. Decoding imports nothing
and calls only the constructors of plain data. Any other object is made bare and given its attributes,
through its class's `__setstate__` if it has one. That is code, so it is the job's key that keeps others out.
"""

import copyreg
import ctypes
import enum
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

import torch
import xxhash

_PLAIN = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_DATA_MODULES = {"array", "collections", "datetime", "decimal", "fractions", "pathlib", "random"}
_DATA_MAKERS = {"bytearray", "complex", "range", "slice", "Size", "device", "Generator"}
_NUMPY_MAKERS = {"dtype", "_reconstruct", "scalar", "__pyx_unpickle_SeedSequence"}


def is_a(value: object, *names: str) -> bool:
    """Classes are compared by name, since importing them would add seconds to a newcomer's start."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


class Encoder:
    """Lists the `tensors` that it meets, each once and without copying them, and their `meshes`."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.meshes: dict[str, Any] = {}
        self._seen: dict[tuple[object, ...], int] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in (list, tuple, set, frozenset):
            return [kind.__name__, *self._each(value)]
        if kind is dict:
            return ["dict", self._each(value), self._each(value.values())]
        if kind is bytes and not value:
            return ["bytes"]
        if kind is bytes:  # such as the content of a NumPy array, which may be large
            self.tensors.append(torch.frombuffer(bytearray(value), dtype=torch.uint8))
            return ["bytes", len(self.tensors) - 1]
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach())
        if isinstance(value, torch.dtype):
            return ["name", *str(value).split(".")]
        if _is_code(value) and "<" not in value.__qualname__ and not inspect.ismethod(value):
            return ["name", value.__module__, value.__qualname__]
        return self._object(value)

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return [each if type(each) in _PLAIN else self.encode(each) for each in values]

    def _tensor(self, tensor: torch.Tensor) -> list[Any]:
        if type(tensor) is not torch.Tensor and is_a(tensor, "DTensor"):
            mesh, placements = _layout(tensor.device_mesh, tensor.placements)
            self.meshes[mesh] = tensor.device_mesh
            local = self._tensor(tensor._local_tensor)
            return ["shard", local, mesh, placements, tensor.shape, tensor.stride()]
        if tensor.is_sparse:
            entries = self._each((tensor._indices(), tensor._values()))
            return ["sparse", *entries, tensor.shape, tensor.is_coalesced()]
        # Tied weights are one memory under two names. A subclass may have no memory of its own.
        memory = tensor.data_ptr() if type(tensor) is torch.Tensor else id(tensor)
        identity = (memory, tensor.dtype, tensor.shape, tensor.stride())
        index = self._seen.setdefault(identity, len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(tensor)
        stride = None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        dtype = str(tensor.dtype).removeprefix("torch.")
        return ["tensor", index, dtype, tensor.shape, stride, tensor.is_cuda]

    def _object(self, value: Any) -> list[Any]:
        recipe = None if _is_code(value) else value.__reduce_ex__(4)
        if not isinstance(recipe, tuple) or not _makes_data(*recipe[:2]):
            raise TypeError(f"HotSwap cannot copy {value!r}; let its part's state_dict() give plain data")
        make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        return ["object", *self._each((make, arguments, state, list(items or ()), list(pairs or ())))]


def decode(outline: Any, memories: Sequence[torch.Tensor], mesh_of: Callable[[str], Any]) -> Any:
    """`memories` hold the bytes of the encoder's tensors. The result shares no memory with them."""

    def read(item: Any) -> Any:
        match item:
            case ["tensor", index, dtype, shape, stride, on_gpu]:
                held = memories[index].view(getattr(torch, dtype)).view(shape)
                device = "cuda" if on_gpu else "cpu"
                size = (shape, stride or held.stride())
                return torch.empty_strided(*size, dtype=held.dtype, device=device).copy_(held)
            case ["shard", local, mesh, placements, shape, stride]:
                from torch.distributed.tensor import DTensor

                whole = {"shape": torch.Size(shape), "stride": tuple(stride)}
                return DTensor.from_local(read(local), mesh_of(mesh), read(placements), **whole)
            case ["sparse", indices, values, shape, coalesced]:
                entries = (read(indices), read(values))
                return torch.sparse_coo_tensor(*entries, shape, is_coalesced=coalesced, check_invariants=True)
            case ["dict", keys, values]:
                return dict(zip(map(read, keys), map(read, values), strict=True))
            case ["bytes"]:
                return b""
            case ["bytes", index]:
                return ctypes.string_at(memories[index].data_ptr(), len(memories[index]))
            case ["name", module, name]:
                if module not in sys.modules:
                    raise TypeError(f"the state holds a {module}.{name}; import {module} before the loop")
                return reduce(getattr, name.split("."), sys.modules[module])
            case ["object", *recipe]:
                return _make(*map(read, recipe))
            case [kind, *items]:
                return _COLLECTIONS[kind](map(read, items))
        return item

    return read(outline)


@lru_cache(256)
def _layout(mesh: Any, placements: tuple[Any, ...]) -> tuple[str, Any]:
    """A mesh is named by what it is, so that the one from a later `build` has the same name."""
    identity = repr((mesh.device_type, mesh.mesh_dim_names, mesh.mesh.tolist()))
    return xxhash.xxh3_64_hexdigest(identity.encode()), Encoder().encode(placements)


def _is_code(value: object) -> bool:
    return isinstance(value, type) or inspect.isroutine(value)


def _makes_data(make: Any, arguments: tuple[Any, ...]) -> bool:
    if make is vars(copyreg)["__newobj__"]:
        # Given arguments, `__new__` can do anything, as that of `map` does.
        return len(arguments) == 1 or issubclass(arguments[0], tuple | int | float | complex | str | bytes)
    if isinstance(make, enum.EnumType):
        return True
    package, name = str(make.__module__).partition(".")[0], make.__name__
    if package == "numpy":
        return name in _NUMPY_MAKERS or make.__module__ == "numpy.random._pickle"
    if package in ("builtins", "torch"):
        return name in _DATA_MAKERS
    return package in _DATA_MODULES and isinstance(make, type)


def _make(make: Any, arguments: tuple[Any, ...], state: Any, items: list[Any], pairs: list[Any]) -> Any:
    """Follows the protocol of `object.__reduce__`."""
    if not _makes_data(make, arguments):
        raise TypeError(f"a copy of the state asks for a call of {make!r}")
    value = make(*arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        for attributes in state if isinstance(state, tuple) else (state,):  # a pair also has slots
            for name, attribute in (attributes or {}).items():
                object.__setattr__(value, name, attribute)
    for item in items:
        type(value).append(value, item)  # not an attribute that has just been set
    for key, item in pairs:
        value[key] = item
    return value
