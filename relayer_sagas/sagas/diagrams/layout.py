"""Placing a directed graph's boxes in rows, top to bottom, so that no two overlap and few lines cross.

Steps take the even rows. An edge's label is a box of its own on an odd row, and on every other row that the edge
passes it has a box with no size, which keeps a lane free for its line.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

MARGIN, ROW_GAP, BOX_GAP = 12.0, 26.0, 26.0
_SWEEPS = 8


@dataclass(eq=False)
class Box:
    width: float = 0.0
    height: float = 0.0
    row: int = 0
    x: float = 0.0  # of the centre
    y: float = 0.0
    row_height: float = 0.0
    above: list["Box"] = field(default_factory=list)
    below: list["Box"] = field(default_factory=list)


@dataclass(eq=False)
class Edge:
    source: Box
    label: Box
    target: Box
    is_upward: bool = False
    chain: list[Box] = field(default_factory=list)  # every box on its way, from the top down


def lay_out(nodes: Sequence[Box], edges: Sequence[Edge]) -> tuple[float, float]:
    """Give each box its place, and return the size of the whole. No edge may join a node to itself."""
    _assign_rows(nodes, edges)
    rows: list[list[Box]] = [[] for _ in range(max(node.row for node in nodes) + 1)]
    for node in nodes:
        rows[node.row].append(node)
    for edge in edges:
        _thread(edge, rows)
    rows = _untangled([row for row in rows if row])
    return _place_across(rows), _place_down(rows)


def _assign_rows(nodes: Sequence[Box], edges: Sequence[Edge]) -> None:
    """Each node goes below all that lead to it, but for the edges that close a cycle."""
    leaving: dict[Box, list[Edge]] = {node: [] for node in nodes}
    for edge in edges:
        leaving[edge.source].append(edge)
    finished: dict[Box, int] = {}
    seen: set[Box] = set()
    for root in nodes:
        stack = [] if root in seen else [root]
        seen.add(root)
        while stack:
            following = next((edge.target for edge in leaving[stack[-1]] if edge.target not in seen), None)
            if following is None:
                finished[stack.pop()] = len(finished)
            else:
                seen.add(following)
                stack.append(following)
    for edge in edges:
        edge.is_upward = finished[edge.target] > finished[edge.source]
    for upper, lower in sorted(map(_ends, edges), key=lambda ends: -finished[ends[0]]):
        lower.row = max(lower.row, upper.row + 2)


def _ends(edge: Edge) -> tuple[Box, Box]:
    return (edge.target, edge.source) if edge.is_upward else (edge.source, edge.target)


def _thread(edge: Edge, rows: list[list[Box]]) -> None:
    upper, lower = _ends(edge)
    edge.chain = [upper]
    for row in range(upper.row + 1, lower.row):
        box = edge.label if abs(row - edge.source.row) == 1 else Box()
        box.row = row
        rows[row].append(box)
        edge.chain.append(box)
    edge.chain.append(lower)
    for first, second in pairwise(edge.chain):
        first.below.append(second)
        second.above.append(first)


def _untangled(rows: list[list[Box]]) -> list[list[Box]]:
    """Sort each row by where its neighbours are, down and up in turn, and keep the best order met."""
    index = {box: place for row in rows for place, box in enumerate(row)}
    best, fewest = [list(row) for row in rows], _crossings(rows, index)
    for sweep in range(_SWEEPS):
        for row in reversed(rows) if sweep % 2 else rows:
            pulls = {box: [index[each] for each in (box.below if sweep % 2 else box.above) or [box]] for box in row}
            row.sort(key=lambda box: fmean(pulls[box]))
            index.update((box, place) for place, box in enumerate(row))
        if (crossings := _crossings(rows, index)) < fewest:
            best, fewest = [list(row) for row in rows], crossings
    return best


def _crossings(rows: list[list[Box]], index: dict[Box, int]) -> int:
    total = 0
    for row in rows:
        ends = [end for box in row for end in sorted(index[each] for each in box.below)]
        total += sum(earlier > end for place, end in enumerate(ends) for earlier in ends[:place])
    return total


def _place_across(rows: list[list[Box]]) -> float:
    for sweep in range(3 * _SWEEPS + 1):
        for row in reversed(rows) if sweep % 2 else rows:
            _spread(row, [_wish(box, is_first=sweep == 0, is_last=sweep == 3 * _SWEEPS) for box in row])
    left = min(box.x - box.width / 2 for row in rows for box in row) - MARGIN
    for row in rows:
        for box in row:
            box.x -= left
    return max(box.x + box.width / 2 for row in rows for box in row) + MARGIN


def _wish(box: Box, *, is_first: bool, is_last: bool) -> float:
    """Between its neighbours; in the end straight below the one above it, if that leads nowhere else."""
    follows = is_first or (is_last and len(box.above) == 1 and len(box.above[0].below) == 1)
    return fmean(each.x for each in (box.above if follows else box.above + box.below) or [box])


def _spread(row: list[Box], wishes: list[float]) -> None:
    """As near to the wishes as order and widths allow: boxes that would overlap move as one, to their mean wish."""
    offsets = [0.0]
    for first, second in pairwise(row):
        offsets.append(offsets[-1] + (first.width + second.width) / 2 + BOX_GAP)
    groups: list[tuple[float, int]] = []
    for wish, offset in zip(wishes, offsets, strict=True):
        total, size = wish - offset, 1
        while groups and groups[-1][0] / groups[-1][1] > total / size:
            earlier_total, earlier_size = groups.pop()
            total, size = total + earlier_total, size + earlier_size
        groups.append((total, size))
    origins = [total / size for total, size in groups for _ in range(size)]
    for box, origin, offset in zip(row, origins, offsets, strict=True):
        box.x = origin + offset


def _place_down(rows: list[list[Box]]) -> float:
    top = bottom = MARGIN
    for row in rows:
        height = max(box.height for box in row)
        for box in row:
            box.y, box.row_height = top + height / 2, height
        # A line that goes far sideways needs more room to turn.
        reach = max((abs(each.x - box.x) for box in row for each in box.below), default=0.0)
        bottom = top + height
        top = bottom + ROW_GAP + min(reach / 10, 2 * ROW_GAP)
    return bottom + MARGIN
