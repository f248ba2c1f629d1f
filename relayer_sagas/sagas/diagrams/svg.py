"""A graph as an SVG picture. Colours are attributes, so that a page's style sheet can override them by class."""

from dataclasses import dataclass
from html import escape
from itertools import pairwise
from unicodedata import east_asian_width

from relayer_sagas.sagas.diagrams.layout import MARGIN, Box, Edge, lay_out
from relayer_sagas.sagas.diagrams.process import START, Drift, Move, Process, Step
from relayer_sagas.sagas.diagrams.text import DRIFT_COLOURS, STEP_COLOURS

MOST_MOVES = 60  # past this a picture tells nothing, and takes long to lay out

_LONGEST_LINE = 60
_ARROW = 8.0
_INK, _FAINT, _LINE, _PAPER, _ACTIVE = "#1b2130", "#5d6677", "#8a909c", "#ffffff", "#4a5bd4"
# Every glyph of these fonts is about 0.6 em wide, which is how text is measured with no font at hand.
_FONTS, _GLYPH = "ui-monospace, SFMono-Regular, Menlo, 'DejaVu Sans Mono', 'Liberation Mono', monospace", 0.61


@dataclass(frozen=True)
class _Line:
    text: str
    role: str
    size: float = 11.0
    colour: str = _FAINT
    tally: str = ""

    @property
    def shown(self) -> str:
        return self.text if len(self.text) <= _LONGEST_LINE else f"{self.text[: _LONGEST_LINE - 1]}…"

    @property
    def width(self) -> float:
        text = f"{self.shown} {self.tally}".rstrip()
        return sum(2 if east_asian_width(each) in "WF" else 1 for each in text) * self.size * _GLYPH

    @property
    def height(self) -> float:
        return self.size + 5


def svg(graph: Process, *, has_caption: bool = True, is_one_saga: bool = False) -> str:
    """For one saga's way, counts and sends are left out: the lines show where it went."""
    busiest = set(sorted(graph.moves, key=lambda move: -(move.count or 0))[:MOST_MOVES])
    moves = [move for move in graph.moves if move in busiest]
    named = {START} | {name for move in moves for name in (move.source, move.target)}
    steps = [step for step in graph.steps if step.name in named or step.count]
    cards = {step.name: _card(step, moves, is_one_saga) for step in steps}
    nodes = {name: _box_for(lines, 18, 9) for name, lines in cards.items()}
    labels = {move: _label(move, is_one_saga) for move in moves if move.source != move.target}
    edges = {move: Edge(nodes[move.source], _box_for(labels[move], 8, 4), nodes[move.target]) for move in labels}
    width, height = lay_out(list(nodes.values()), list(edges.values()))

    parts = [_edge(move, edge, labels[move], _drift(move, is_one_saga)) for move, edge in edges.items()]
    parts += [_step(step, nodes[step.name], cards[step.name]) for step in steps]
    notes = [graph.basis] if has_caption else []
    if len(moves) < len(graph.moves):
        notes.append(f"Only the {len(moves)} busiest of {len(graph.moves):,} moves are drawn.")
    for note in notes:
        parts.append(
            f'<text class="note" x="{MARGIN}" y="{height + 12:.1f}" font-size="11" text-anchor="start" '
            f'fill="{_FAINT}">{note}</text>'
        )
        width, height = max(width, len(note) * 11 * _GLYPH + 2 * MARGIN), height + 22
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="diagram" role="img" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="{_FONTS}" text-anchor="middle">'
        f"<title>The process of {escape(graph.name)}</title>"
        f'<rect class="paper" width="100%" height="100%" fill="{_PAPER}"/>{"".join(parts)}</svg>\n'
    )


def _drift(move: Move, is_one_saga: bool) -> Drift | None:
    """On one saga's way, whatever it has not done looks alike, even a move that never counts as a difference."""
    return Drift.UNSEEN if is_one_saga and not move.count else move.drift


def _label(move: Move, is_brief: bool, prefix: str = "") -> list[_Line]:
    drift = _drift(move, is_brief)
    colour = DRIFT_COLOURS[drift] if drift else _INK
    lines = [_Line(prefix + move.title, f"message {drift or ''}", 12, colour, "" if is_brief else move.tally)]
    for text, drift in [] if is_brief else move.send_lines:
        lines.append(_Line(text, f"send {drift or ''}", colour=DRIFT_COLOURS[drift] if drift else _FAINT))
    return lines


def _card(step: Step, moves: list[Move], is_brief: bool) -> list[_Line]:
    """A move that stays in its step is written inside it: loops would crowd the picture."""
    lines = [_Line(step.name, "name", 14, _INK)]
    if step.tally:
        lines.append(_Line("it is here" if is_brief else step.tally, "resting"))
    for move in moves:
        if move.source == move.target == step.name:
            lines += _label(move, is_brief, "↻ ")
    return lines


def _box_for(lines: list[_Line], across: float, down: float) -> Box:
    return Box(max(line.width for line in lines) + 2 * across, sum(line.height for line in lines) + 2 * down)


def _step(step: Step, box: Box, lines: list[_Line]) -> str:
    colour = _LINE if step.kind == START else STEP_COLOURS.get(step.kind, _ACTIVE)
    radius = 8 if step.kind in ("active", "compensating") else 18
    frame = _rectangle(box, f'rx="{radius}" stroke="{colour}" stroke-width="1.5"')
    return f'<g class="step {step.kind}{" occupied" if step.count else ""}">{frame}{_text(box, lines)}</g>'


def _edge(move: Move, edge: Edge, label: list[_Line], drift: Drift | None) -> str:
    upper, *between, lower = edge.chain
    start = (_port(upper, between[0], upper.below), upper.y + upper.height / 2)
    end = (_port(lower, between[-1], lower.above), lower.y - lower.height / 2)
    (tip_x, tip_y), back = (start, _ARROW) if edge.is_upward else (end, -_ARROW)
    # The line is upright within a row, and bends only in the gaps between rows, where there is nothing to hit.
    runs = [(start[0], start[1] + 1, max(upper.y + upper.row_height / 2, start[1] + max(back, 1)))]
    runs += [(box.x, box.y - box.row_height / 2, box.y + box.row_height / 2) for box in between]
    runs += [(end[0], min(lower.y - lower.row_height / 2, end[1] + min(back, -1)), end[1] - 1)]
    path = f"M{runs[0][0]:.1f} {runs[0][1]:.1f}V{runs[0][2]:.1f}"
    for (x, _, y), (next_x, top, bottom) in pairwise(runs):
        middle = (y + top) / 2
        path += f"C{x:.1f} {middle:.1f} {next_x:.1f} {middle:.1f} {next_x:.1f} {top:.1f}V{bottom:.1f}"
    colour = DRIFT_COLOURS[drift] if drift else _LINE
    dashes = ' stroke-dasharray="4 4"' if drift is Drift.UNSEEN else ""
    return (
        f'<g class="move {drift or ("taken" if move.count else "")}">'
        f'<path class="line" d="{path}" fill="none" stroke="{colour}" stroke-width="1.5"{dashes}/>'
        f'<path class="head" d="M{tip_x:.1f} {tip_y:.1f}l-4.5 {back}h9z" fill="{colour}"/>'
        f"{_rectangle(edge.label, '')}{_text(edge.label, label)}</g>"
    )


def _port(node: Box, neighbour: Box, neighbours: list[Box]) -> float:
    """Lines meet a step side by side, in the order in which they arrive."""
    place = sorted(neighbours, key=lambda box: box.x).index(neighbour)
    return node.x + (node.width - 16) * ((place + 1) / (len(neighbours) + 1) - 0.5)


def _rectangle(box: Box, look: str) -> str:
    corner = f'x="{box.x - box.width / 2:.1f}" y="{box.y - box.height / 2:.1f}"'
    return f'<rect {corner} width="{box.width:.1f}" height="{box.height:.1f}" fill="{_PAPER}" {look}/>'


def _text(box: Box, lines: list[_Line]) -> str:
    parts, y = [], box.y - sum(line.height for line in lines) / 2
    for line in lines:
        y += line.height
        weight = ' font-weight="bold"' if line.role == "name" else ""
        tally = f' <tspan class="tally" font-weight="bold">{line.tally}</tspan>' if line.tally else ""
        whole = f"<title>{escape(line.text)}</title>" if line.shown != line.text else ""
        parts.append(
            f'<text class="{line.role.strip()}" x="{box.x:.1f}" y="{y - 4.5:.1f}" font-size="{line.size}" '
            f'fill="{line.colour}"{weight}>{escape(line.shown)}{tally}{whole}</text>'
        )
    return "".join(parts)
