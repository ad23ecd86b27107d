"""Draws swap.svg, the README's picture, on standard output.

The scene is synthetic, and chooses only the events. Where each job runs, and what moves where, is what
`keelrack.core.step` decides under the default settings.
"""

import sys
from collections.abc import Iterator, Sequence
from statistics import mean
from typing import NamedTuple

from keelrack.core import initial_state, next_deadline_ms, step
from keelrack.events.schema import (
    BaseCommand,
    ClockTicked,
    Command,
    CommandSucceeded,
    Defrag,
    Event,
    JobCompleted,
    JobEnded,
    JobSubmitted,
    NodeFailed,
    NodeRecovered,
    RackRegistered,
    Relocate,
    Slice,
    Swap,
)

RACKS = {f"r{rack}": tuple(f"r{rack}-n{node:02}" for node in range(1, 19)) for rack in range(1, 5)}
LARGE_JOBS = ("pretrain", "finetune")  # a slice of theirs has 16 nodes, and the rest of its rack are spares


class Frame(NamedTuple):
    """The cluster at one moment."""

    layouts: dict[str, tuple[Slice, ...]]
    down: frozenset[str]

    def jobs(self) -> dict[str, str]:
        """The job on each busy node."""
        return {node: job for job, slices in self.layouts.items() for part in slices for node in part.nodes}


class Panel(NamedTuple):
    title: str
    trouble: str
    decision: str
    before: Frame
    after: Frame


class Scene:
    """The reducer, with workers that confirm every command at once."""

    def __init__(self) -> None:
        self.frame = Frame({}, frozenset())
        self._state, self._now_ms = initial_state(), 0

    def send(self, event: Event) -> list[Command]:
        """Give the commands that the event brings, and those that their confirmation brings."""
        self._state, decisions = step(self._state, event, self._now_ms)
        commands = [each for each in decisions if isinstance(each, BaseCommand)]
        layouts, down = self.frame
        if isinstance(event, NodeFailed | NodeRecovered):
            down ^= {event.node}
        layouts = layouts | {each.job: each.slices for each in commands}
        layouts |= {each.job: () for each in decisions if isinstance(each, JobEnded)}
        self.frame = Frame(layouts, down)
        confirmations = [CommandSucceeded(job=each.job, generation=each.generation) for each in commands]
        return commands + [later for each in confirmations for later in self.send(each)]

    def fail(self, job: str, rank: int) -> tuple[Frame, Command]:
        """Give the cluster as it was when the rank's node had just failed, and the scheduler's answer."""
        before = self.frame
        node = [node for part in before.layouts[job] for node in part.nodes][rank]
        (command,) = self.send(NodeFailed(node=node))
        return before._replace(down=self.frame.down), command

    def wait_for(self, job: str) -> Iterator[Command]:
        """Let time pass until the job has started."""
        while job not in self.frame.layouts:
            deadline_ms = next_deadline_ms(self._state)
            assert deadline_ms is not None, f"{job} would wait for ever"
            self._now_ms = deadline_ms
            yield from self.send(ClockTicked())


def play() -> Iterator[Panel]:
    scene = Scene()
    for rack, nodes in RACKS.items():
        scene.send(RackRegistered(rack=rack, nodes=nodes))
    scene.send(JobSubmitted(job="pretrain", nodes=32, recovery="hot"))

    before, swap = scene.fail("pretrain", rank=20)
    assert isinstance(swap, Swap)
    yield Panel("Hot swap", "A node fails", "A spare takes over; the job runs on", before, scene.frame)

    scene.fail("pretrain", rank=25)
    before, relocate = scene.fail("pretrain", rank=18)
    assert isinstance(relocate, Relocate)
    old, new = before.layouts["pretrain"][1].rack, relocate.slices[1].rack
    decision = f"The whole slice moves to {new}"
    yield Panel("Relocation", f"Rack {old} runs out of spares", decision, before, scene.frame)

    for node in sorted(scene.frame.down):
        scene.send(NodeRecovered(node=node))
    for number in range(12):
        scene.send(JobSubmitted(job=f"small-{number}", nodes=3, movable=True))
    for number in (0, 2, 3, 5, 7, 8, 9, 11):
        scene.send(JobCompleted(job=f"small-{number}"))
    scene.send(JobSubmitted(job="finetune", nodes=16))
    before = scene.frame
    moved = [each for each in scene.wait_for("finetune") if isinstance(each, Defrag)]
    assert moved
    decision = f"{len(moved)} small jobs move, and it starts"
    yield Panel("Defrag", "A 16-node job fits on no rack", decision, before, scene.frame)


WIDTH, HEIGHT, MARGIN = 900, 392, 18
PANEL_PITCH, RACK_PITCH, RACK_PADDING = 296, 70, 5
CELL, CELL_PITCH, COLUMNS = 15, 18, 3
BEFORE_Y, AFTER_Y, LEGEND_Y = 68, 222, 364
LEGEND = {
    "pretrain": "32-node job",
    "finetune": "16-node job",
    "small": "small jobs",
    "spare": "spare",
    "idle": "idle",
    "down": "failed",
    "moved": "moved",
}
# It has a background of its own, since a page's theme may differ from the reader's system.
STYLE = """\
svg { --page: #fff; --rack: #f0f3f6; --line: #d1d9e0; --ink: #1f2328; --dim: #59636e;
  --blue: #3b82e8; --green: #1f9d63; --purple: #a371f7; --amber: #d4a72c; --red: #e5532d }
@media (prefers-color-scheme: dark) {
  svg { --page: #0d1117; --rack: #1a212b; --line: #3d444d; --ink: #f0f6fc; --dim: #9198a1 }
}
text { fill: var(--ink); font: 14px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif }
.title { font-size: 17px; font-weight: 600 }
.note { fill: var(--dim); font-size: 12px }
.page { fill: var(--page); stroke: var(--line) }
.rack { fill: var(--rack) }
.pretrain { fill: var(--blue) }
.finetune { fill: var(--green) }
.small { fill: var(--purple) }
.moved { fill: var(--dim) }
.down { fill: var(--red) }
.idle { fill: var(--page); stroke: var(--line) }
.spare { fill: var(--amber); fill-opacity: .25; stroke: var(--amber) }
path { fill: none; stroke-linecap: round; stroke-linejoin: round }
.cross { stroke: #fff; stroke-width: 2 }
.arrow { stroke: var(--ink); stroke-width: 2 }
.halo { stroke: var(--page); stroke-width: 5 }"""


def draw(panels: Sequence[Panel]) -> Iterator[str]:
    story = " ".join(f"{panel.title}. {panel.trouble}. {panel.decision}." for panel in panels)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {HEIGHT}">'
    yield f"<title>{story}</title>"
    yield f"<style>\n{STYLE}\n</style>"
    yield '<marker id="tip" orient="auto" overflow="visible" markerUnits="userSpaceOnUse">'
    yield '<path class="halo" d="M-6 -4L0 0L-6 4"/><path class="arrow" d="M-6 -4L0 0L-6 4M-7 0H0"/></marker>'
    yield f'<rect class="page" x=".5" y=".5" width="{WIDTH - 1}" height="{HEIGHT - 1}" rx="10"/>'
    for index, panel in enumerate(panels):
        yield f'<g transform="translate({MARGIN + index * PANEL_PITCH})">'
        yield f'<text class="title" y="32">{panel.title}</text>'
        yield f'<text y="{BEFORE_Y - 10}">{panel.trouble}</text>'
        yield from draw_racks(panel.before, BEFORE_Y)
        yield f'<text y="{AFTER_Y - 10}">{panel.decision}</text>'
        yield from draw_racks(panel.after, AFTER_Y)
        yield from draw_moves(panel)
        yield "</g>"
    yield from draw_legend()
    yield "</svg>"


def draw_racks(frame: Frame, top: int) -> Iterator[str]:
    jobs, rim = frame.jobs(), 2 * RACK_PADDING + CELL - CELL_PITCH
    for index, (rack, nodes) in enumerate(RACKS.items()):
        width, height = COLUMNS * CELL_PITCH + rim, len(nodes) // COLUMNS * CELL_PITCH + rim
        left = index * RACK_PITCH
        yield f'<rect class="rack" x="{left}" y="{top}" width="{width}" height="{height}" rx="6"/>'
        if top == AFTER_Y:
            yield f'<text class="note" x="{left + width // 2 - 6}" y="{top + height + 14}">{rack}</text>'
        unused = "spare" if any(jobs.get(node) in LARGE_JOBS for node in nodes) else "idle"
        for node in nodes:
            kind = "down" if node in frame.down else jobs.get(node, unused).partition("-")[0]
            x, y = corner_of(node)
            yield draw_node(kind, x, top + y)


def draw_node(kind: str, x: int, y: int) -> str:
    marks = {"down": f'<path class="cross" d="M{x + 4} {y + 4}l7 7m0 -7l-7 7"/>', "moved": draw_dot(x, y)}
    square = f'<rect class="{kind}" x="{x}" y="{y}" width="{CELL}" height="{CELL}" rx="3"/>'
    return square + marks.get(kind, "")


def draw_moves(panel: Panel) -> Iterator[str]:
    """Each job that moves gets an arrow in the upper frame, and dots on its new nodes in the lower."""
    before, after = panel.before.jobs().items(), panel.after.jobs().items()
    for job in panel.before.layouts:
        left = [node for node, each in before if each == job and (node, job) not in after]
        got = [node for node, each in after if each == job and (node, job) not in before]
        if left:
            yield draw_arrow(middle_of(left), middle_of(got))
        for x, y in map(corner_of, got):
            yield draw_dot(x, AFTER_Y + y)


def draw_arrow(start: complex, end: complex) -> str:
    """It bends a little, and starts at the edge of a node so as not to hide it."""
    bend = (start + end) / 2 - (end - start) * 0.2j
    start += (bend - start) / abs(bend - start) * 0.7 * CELL
    curve = "M{} Q{} {}".format(*(f"{point.real:.0f} {point.imag:.0f}" for point in (start, bend, end)))
    return f'<path class="halo" d="{curve}"/><path class="arrow" d="{curve}" marker-end="url(#tip)"/>'


def draw_dot(x: int, y: int) -> str:
    return f'<circle cx="{x + CELL / 2}" cy="{y + CELL / 2}" r="2.5" fill="#fff"/>'


def draw_legend() -> Iterator[str]:
    x = MARGIN
    for kind, words in LEGEND.items():
        yield draw_node(kind, x, LEGEND_Y)
        yield f'<text class="note" x="{x + 21}" y="{LEGEND_Y + 12}">{words}</text>'
        x += 44 + 11 * len(words) // 2
    note = "A synthetic scene, as Keelrack decides it"
    yield f'<text class="note" x="{WIDTH - MARGIN}" y="{LEGEND_Y + 12}" text-anchor="end">{note}</text>'


def corner_of(node: str) -> tuple[int, int]:
    """Where a node is drawn within its frame."""
    index, nodes = next(each for each in enumerate(RACKS.values()) if node in each[1])
    row, column = divmod(nodes.index(node), COLUMNS)
    return index * RACK_PITCH + RACK_PADDING + column * CELL_PITCH, RACK_PADDING + row * CELL_PITCH


def middle_of(nodes: Sequence[str]) -> complex:
    xs, ys = zip(*map(corner_of, nodes), strict=True)
    return complex(mean(xs) + CELL / 2, BEFORE_Y + mean(ys) + CELL / 2)


def picture() -> str:
    return "".join(f"{line}\n" for line in draw(list(play())))


if __name__ == "__main__":
    sys.stdout.write(picture())
