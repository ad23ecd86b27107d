"""Slurm's topology.conf, and the lines of the same shape that `scontrol show topology` prints."""

import re
from collections.abc import Iterator

from keelrack.events.errors import BadInput
from keelrack.events.hostlist import HostLists
from keelrack.events.schema import limits
from keelrack.events.textfile import located
from keelrack.workers.intake.slurm_topology import NodeGroup, Topology, read_block_sizes

FIRST_KEY = re.compile(
    r"^[# \t]*+(?:BlockName|BlockSizes|AggregatedBlock|SwitchName|RingName)[ \t]*=", re.I | re.MULTILINE
)
_COMMENT = re.compile(r"(?<!\\)#.*")
_KEY = re.compile(r"(?:^|(?<![\s;])[\s;]++)([A-Za-z_]\w*+)[ \t]*+=")
_MOST_BYTES = 32 << 20
_MOST_LINES = 1_000_000
_KEYS = {
    "blockname": {"nodes", "blockindex", "blocksize"},
    "aggregatedblock": {"nodes", "blockindex", "blocksize"},
    "blocksizes": set(),
    "switchname": {"nodes", "switches", "level", "linkspeed"},
}


def read_topology_conf(text: str, name: str) -> Topology:
    if len(text) > _MOST_BYTES or text.count("\n") > _MOST_LINES:
        raise BadInput(
            f"{name}: a Slurm topology may have at most {_MOST_BYTES >> 20} MiB and {_MOST_LINES:,} lines"
        )
    topology, hosts, started = Topology(), HostLists(), False
    for number, line in _statements(text):
        with located(where := f"{name}, line {number}"):
            if re.match(r"include\s", line, re.I):
                raise BadInput("Include is not followed; pipe in `scontrol show topology` instead")
            if started := started or "=" in line:
                _add(topology, _fields(line), where, hosts)
            else:
                topology.notes.append(f"line {number} is taken as a title and skipped")
    if not topology.blocks and not topology.switches:
        found = re.search(r"^[ \t]*+#[ \t]*+(BlockName|SwitchName)[ \t]*=", text, re.I | re.MULTILINE)
        cause = f"every {found[1]} line is commented out" if found else "it has no BlockName or SwitchName"
        raise BadInput(f"{name}: no blocks or switches, and so no racks: {cause}")
    return topology


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Lines without their comments, joined where they end in a backslash."""
    start, pending = 0, ""
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = _COMMENT.sub("", raw).replace("\\#", "#").rstrip()
        start = start if pending else number
        if line.endswith("\\"):
            pending += line[:-1]
            continue
        if statement := (pending + line).strip().strip(";,\t "):
            yield start, statement
        pending = ""


def _fields(line: str) -> dict[str, str]:
    before, *pairs = _KEY.split(line)
    if before or not pairs:
        raise BadInput(f"expected Key=Value, such as BlockName=r1 Nodes=n[01-18], not {line[:60]!r}")
    fields: dict[str, str] = {}
    for key, value in zip(pairs[::2], pairs[1::2], strict=True):
        if key.lower() in fields:
            raise BadInput(f"{key} is given twice; each block or switch takes a line of its own")
        fields[key.lower()] = value.strip().strip('"')
    return fields


def _add(topology: Topology, fields: dict[str, str], where: str, hosts: HostLists) -> None:
    kind, name = next(iter(fields.items()))
    if kind == "ringname":
        raise BadInput("a ring topology says nothing of NVLink domains; give a block or a tree topology")
    if kind not in _KEYS:
        raise BadInput(f"a line starts with BlockName, BlockSizes or SwitchName, not {kind!r}")
    from_scontrol = "blockindex" in fields or "level" in fields  # newer versions may print more
    if not from_scontrol and (unknown := sorted(fields.keys() - _KEYS[kind] - {kind})):
        raise BadInput(f"unknown key {unknown[0]!r}; expected Nodes{' or Switches' * (kind == 'switchname')}")
    if kind == "blocksizes":
        topology.block_sizes = read_block_sizes(name)
        return
    if not name or re.search(r"\s", name):
        raise BadInput(f"{name[:60]!r} is not one name; is `Nodes=` missing?")
    nodes, children = (fields.get(key, "").removeprefix("(null)") for key in ("nodes", "switches"))
    group = NodeGroup(name, where, hosts.expand(nodes), hosts.expand(children))
    if kind == "aggregatedblock":
        level = f"block-{fields.get('blocksize') or len(group.nodes)}"
        topology.aggregates.setdefault(level, []).append(group)
        if len(topology.aggregates) > limits.LABELS:
            raise BadInput(f"there are more than {limits.LABELS} block sizes")
    else:
        (topology.switches if kind == "switchname" else topology.blocks).append(group)
