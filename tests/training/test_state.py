"""A worker's state comes back from a copy exactly as it was, and the right nodes keep the copies."""

import json
import random
import subprocess
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")
torch = pytest.importorskip("torch")

from keelrack.torch.copies import Version, keeper_nodes, latest_complete  # noqa: E402
from keelrack.torch.encoding import Encoder, decode  # noqa: E402
from keelrack.torch.parts import Parts  # noqa: E402


@dataclass(frozen=True, slots=True)
class Place:
    shard: int


def copied(value):
    encoder = Encoder()
    outline = json.dumps(encoder.encode(value))
    memories = [each.contiguous().view(-1).view(torch.uint8).clone() for each in encoder.tensors]
    return decode(json.loads(outline), memories, None)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**200, -0.0, float("inf"), "tensor", b"\0\xff", b"", ["tuple", 1], (1, (2,)), {3}],
        {1: "a", "1": "b", (1, 2): Counter("aab"), None: OrderedDict(b=1, a=2)},
        [
            defaultdict(list, a=[1]),
            deque([1], 5),
            range(3),
            1j,
            bytearray(b"x"),
            Path("/a"),
            datetime(2020, 1, 1),
        ],
        [Place(3), HTTPStatus.OK, json.dumps, torch.bfloat16, torch.Size([2]), torch.device("cpu")],
        [np.arange(6).reshape(2, 3), np.float32(0.1), np.random.RandomState(1).get_state()],
        [torch.ones(0, 2), torch.tensor(3), torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse()],
    ],
)
def test_data_keeps_its_values_and_its_types(value):
    assert repr(copied(value)) == repr(value)


def test_generators_go_on_where_they_were():
    generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    assert [each.random() for each in copied(generators)] == [each.random() for each in generators]


def test_schedulers_that_hold_functions_or_other_schedulers_can_be_copied():
    optimizer, kinds = torch.optim.SGD([torch.zeros(1)], 0.1, 0.9), torch.optim.lr_scheduler
    step = kinds.MultiStepLR(optimizer, [1])
    for schedule in (
        kinds.OneCycleLR(optimizer, 0.1, 10),
        kinds.CyclicLR(optimizer, 0.1, 1),
        kinds.LambdaLR(optimizer, lambda step: 1),
        kinds.ReduceLROnPlateau(optimizer),
        kinds.SequentialLR(optimizer, [kinds.LinearLR(optimizer), step], [3]),
    ):
        assert copied(schedule.state_dict()) == schedule.state_dict()


def test_a_tensor_keeps_its_layout_and_tied_weights_are_copied_once():
    weight, encoder = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), Encoder()
    encoder.encode([weight, weight.detach(), weight[1]])
    assert len(encoder.tensors) == 2
    assert copied(weight).stride() == weight.stride() and copied(weight).equal(weight)


@pytest.mark.parametrize("name", [["subprocess", "Popen"], ["builtins", "eval"], ["numpy", "load"]])
def test_an_outline_cannot_ask_for_a_call(name):
    assert subprocess.Popen
    with pytest.raises(TypeError, match="asks for a call"):
        decode(["object", ["name", *name], ["tuple", "true"], None, ["list"], ["list"]], [], None)


@pytest.mark.parametrize("way", ["constructor", "attribute"])
def test_an_outline_cannot_have_a_function_that_it_names_called(capsys, way):
    def made(make, *arguments, state=None, items=()):
        return ["object", make, ["tuple", *arguments], state, ["list", *items], ["list"]]

    new, say = ["name", "copyreg", "__newobj__"], ["name", "builtins", "print"]
    lazy = made(new, ["name", "builtins", "map"], say, ["list", 1])
    outlines = {
        "constructor": made(["name", "collections", "deque"], lazy),
        "attribute": made(new, ["name", __name__, "Tally"], state=["dict", ["append"], [say]], items=[1]),
    }
    with pytest.raises((TypeError, AttributeError)):
        decode(outlines[way], [], None)
    assert not capsys.readouterr().out


def test_a_named_tuple_keeps_its_type():
    assert repr(copied(Version(1, 2))) == "Version(loop=1, step=2)"


def test_what_state_dict_leaves_out_is_carried_too():
    def make():
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout()).bfloat16()
        net.register_buffer("cache", torch.zeros(1), persistent=False)
        loose = torch.nn.Parameter(torch.zeros(1))
        return net, torch.optim.SGD([*net.parameters(), loose]), torch.Generator(), loose

    (net, optimizer, generator, loose), newcomer = make(), make()
    net[1].eval(), net[0].bias.requires_grad_(False), loose.detach().fill_(7), generator.manual_seed(5)
    net.cache, net[0].weight.grad = torch.ones(3), torch.ones(2, 2).bfloat16()
    optimizer.state[net[0].weight]["moment"] = torch.tensor(1.0001)
    cpu = torch.device("cpu")
    Parts(newcomer[:3], cpu).write(copied(Parts((net, optimizer, generator), cpu).read()))

    net, optimizer, generator, loose = newcomer
    assert (net[1].training, net[0].bias.requires_grad, loose.item()) == (False, False, 7)
    assert (net.cache.tolist(), net[0].weight.grad.sum(), generator.initial_seed()) == ([1] * 3, 4, 5)
    assert optimizer.state[net[0].weight]["moment"] == torch.tensor(1.0001)


def carried(make, use):
    """What `use` gives after a first call: with no swap, on a newcomer, and after a second swap."""
    cpu, results = torch.device("cpu"), []
    for swaps in range(3):
        parts = Parts(given := make(), cpu)
        use(given)
        for _ in range(swaps):
            state, parts = copied(parts.read()), Parts(given := make(), cpu)
            parts.write(state)
        results.append(repr(use(given)))
    return results


class Trainer:
    def __init__(self):
        self.net = torch.nn.Linear(1, 1).requires_grad_(False)
        self.net.bias.zero_()


@dataclass
class Tally:
    tokens: int = 0


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: random.Random(1), lambda part: part.random()),
        (lambda: np.random.default_rng(1), lambda part: part.random()),
        (lambda: np.random.RandomState(1), lambda part: part.randn()),
        (lambda: np.zeros(2), lambda part: np.add(part, 1, out=part)),
        (lambda: [0], lambda part: (part.append(len(part)), part)),
        (lambda: deque(maxlen=5), lambda part: (part.append(len(part)), part)),
        (Counter, lambda part: (part.update("a"), part)),
        (lambda: {"gone": "x", "log": print}, lambda part: (part.pop("gone", None), part)),
        (lambda: {"mean": torch.ones(())}, lambda part: (part.update(mean=part["mean"] / 2), part)),
        (Tally, lambda part: (setattr(part, "tokens", part.tokens + 1), part)),
        (Trainer, lambda part: part.net.bias.add_(1)),
        (lambda: torch.ones((), requires_grad=True), lambda part: (part.backward(), part.grad)),
    ],
)
def test_a_part_with_no_state_dict_does_not_start_afresh(make, use):
    assert len(set(carried(lambda: (torch.nn.Tanh(), make()), lambda given: use(given[1])))) == 1


def test_a_loader_that_cannot_tell_its_place_is_refused():
    class Loader:
        def __next__(self):
            return 1

    with pytest.raises(ValueError, match="give it state_dict"):
        Parts((torch.nn.Tanh(), Loader()), torch.device("cpu"))


def test_an_optimizer_that_is_made_after_the_build_is_refused():
    parts = Parts(given := {"net": torch.nn.Linear(1, 1)}, torch.device("cpu"))
    given["late"] = torch.optim.SGD(given["net"].parameters())
    with pytest.raises(ValueError, match="'late'; make it inside build"):
        parts.read()


def test_every_placement_of_a_shard_can_be_copied():
    from torch.distributed.tensor import Partial, Replicate, Shard

    placements = (Shard(1), Replicate(), Partial(), Partial("avg"))
    assert copied(placements) == placements


@pytest.mark.parametrize("racks", ["a", "ab", "aa", "abc", "aabb", "abab", "abcab"])
@pytest.mark.parametrize("size", [2, 3, 16])
def test_the_first_keeper_is_on_another_node_slice_and_rack_and_keeps_for_one_node(racks, size):
    members = [{"rank": n, "slice": n // size, "rack": racks[n // size]} for n in range(size * len(racks))]
    keepers = [members[keeper_nodes(members, each["rank"])[0]] for each in members]
    assert len({each["rank"] for each in keepers}) == len(members)
    for place in ("rank", "slice", "rack"):
        if len({each[place] for each in members}) > 1:
            assert all(node[place] != keeper[place] for node, keeper in zip(members, keepers, strict=True))


def test_workers_go_back_to_the_newest_version_that_is_held_for_all():
    survivor = [(0, 1, 4), (0, 1, 5), (1, 1, 4)]
    assert latest_complete([survivor, []]) == ((1, 4), [0, 0])
    assert latest_complete([survivor, [(1, 1, 5), (0, 1, 5)]]) == ((1, 5), [0, 1])
    assert latest_complete([survivor[:2], []]) is None
