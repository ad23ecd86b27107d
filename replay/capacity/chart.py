"""Draws usable nodes against unavailability as an SVG image, one line for each slice size."""

from collections.abc import Iterator
from math import ceil

from keelrack.replay.capacity.model import Capacity, usable_nodes

_WIDTH, _HEIGHT = 760, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 590, 50, 380
_POINTS = 100
# Okabe and Ito's colours, which colour-blind readers can tell apart, and a dash pattern for each.
_STYLES = (
    ("#0072B2", "none"),
    ("#D55E00", "9 4"),
    ("#009E73", "4 3"),
    ("#CC79A7", "10 3 2 3"),
    ("#E69F00", "2 3"),
    ("#56B4E9", "14 4"),
)


def chart(plan: Capacity) -> str:
    size = f'width="{_WIDTH}" height="{_HEIGHT}"'
    parts = "\n".join(_parts(plan))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'font-family="sans-serif" font-size="13">\n<rect {size} fill="white"/>\n{parts}\n</svg>\n'
    )


def _parts(plan: Capacity) -> Iterator[str]:
    widest = min(1, 0.05 * max(2, ceil(plan.unavailable * 25)))  # in steps of 5%, with room beyond the mark

    def x(unavailable: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * unavailable / widest, 1)

    def y(nodes: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * nodes / plan.nodes, 1)

    title = f"Usable nodes of {plan.nodes:,}, in racks of {plan.rack_size}"
    yield f"<title>{title}</title>"
    yield _text(_LEFT, 28, title, "start", ' font-size="16" font-weight="bold"')
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 44, "Nodes unavailable")
    for step in range(5):
        level = plan.nodes * step / 4
        yield _line(_LEFT, y(level), _RIGHT, y(level), 'stroke="#ddd"')
        yield _text(_LEFT - 8, y(level) + 4, f"{level:,.10g}", "end")
    for step in range(6):
        yield _text(x(widest * step / 5), _BOTTOM + 20, f"{widest * step / 5:.0%}")
    yield _line(x(plan.unavailable), _TOP, x(plan.unavailable), _BOTTOM, 'stroke="#999"')

    sizes = {plan.slice_size, plan.best_slice_size, plan.min_slice_size, plan.rack_size, plan.rack_size // 2}
    others = sorted(sizes - {plan.slice_size, 0, 1}, reverse=True)
    styles = zip((plan.slice_size, *others), _STYLES, strict=False)
    lines = [(1, "Healthy nodes", ("#555", "1 3")), *((n, f"{n}-node slices", style) for n, style in styles)]
    for row, (size, label, (colour, dashes)) in enumerate(lines):
        stroke = f'stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        shares = (widest * step / _POINTS for step in range(_POINTS + 1))
        points = " ".join(f"{x(p)},{y(usable_nodes(plan.racks, plan.rack_size, size, p))}" for p in shares)
        yield f'<polyline fill="none" {stroke} points="{points}"/>'
        yield _line(_RIGHT + 15, _TOP + 22 * row, _RIGHT + 45, _TOP + 22 * row, stroke)
        yield _text(_RIGHT + 52, _TOP + 22 * row + 4, label, "start")
    yield f'<circle cx="{x(plan.unavailable)}" cy="{y(plan.usable_nodes)}" r="4" fill="{_STYLES[0][0]}"/>'


def _line(x1: float, y1: float, x2: float, y2: float, stroke: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" {stroke}/>'


def _text(x: float, y: float, text: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{more}>{text}</text>'
