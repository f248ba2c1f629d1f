"""A graph in the languages of Mermaid and Graphviz. Names appear only inside quoted labels, never as identifiers."""

import re

from relayer_sagas.sagas.diagrams.process import Drift, Move, Process, Step

# Colours that read on light and dark pages alike.
STEP_COLOURS = {"completed": "#1a8a4f", "compensating": "#b9770e", "rejected": "#d1434f"}
DRIFT_COLOURS = {Drift.UNDECLARED: "#d1434f", Drift.UNSEEN: "#8a909c"}

# Mermaid reads a label as HTML and as Markdown, so all but words, and punctuation that follows a word, is spelt out.
# A leading number is left alone unless it would begin a list.
_MERMAID_SPECIAL = re.compile(
    r"[^\w .,()\N{MULTIPLICATION SIGN}-]|^\W|^\d(?=\d*[.)])|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
)


def mermaid(graph: Process) -> str:
    ids = _identifiers(graph)
    lines = ["flowchart TD", *(f"    %% {_mermaid_comment(note)}" for note in _notes(graph))]
    for step in graph.steps:
        opening, closing = ("(", ")") if step.kind in ("active", "compensating") else ("([", "])")
        lines.append(f"    {ids[step.name]}{opening}{_mermaid_label(_step_lines(step))}{closing}")
    for move in graph.moves:
        arrow = {Drift.UNDECLARED: "==>", Drift.UNSEEN: "-.->", None: "-->"}[move.drift]
        lines.append(f"    {ids[move.source]} {arrow}|{_mermaid_label(_move_lines(move))}| {ids[move.target]}")
    for step in graph.steps:
        if step.kind in STEP_COLOURS:
            lines.append(f"    style {ids[step.name]} stroke:{STEP_COLOURS[step.kind]},stroke-width:2px")
    for index, move in enumerate(graph.moves):
        if move.drift:
            lines.append(f"    linkStyle {index} stroke:{DRIFT_COLOURS[move.drift]}")
    return "\n".join(lines) + "\n"


def dot(graph: Process) -> str:
    ids = _identifiers(graph)
    lines = [
        "digraph {",
        *(f"    // {note}." if note.endswith("\\") else f"    // {note}" for note in _notes(graph)),
        f'    graph [label={_dot_label([graph.name, graph.basis])}, fontname="sans-serif", fontsize=11];',
        '    node [shape=box, style=rounded, fontname="sans-serif"];',
        '    edge [fontname="sans-serif", fontsize=11];',
    ]
    for step in graph.steps:
        look = f', color="{STEP_COLOURS[step.kind]}", penwidth=2' if step.kind in STEP_COLOURS else ""
        lines.append(f"    {ids[step.name]} [label={_dot_label(_step_lines(step))}{look}];")
    for move in graph.moves:
        look = ""
        if move.drift:
            colour, style = DRIFT_COLOURS[move.drift], "dashed" if move.drift is Drift.UNSEEN else "bold"
            look = f', color="{colour}", fontcolor="{colour}", style={style}'
        lines.append(f"    {ids[move.source]} -> {ids[move.target]} [label={_dot_label(_move_lines(move))}{look}];")
    return "\n".join([*lines, "}"]) + "\n"


def _identifiers(graph: Process) -> dict[str, str]:
    return {step.name: f"s{index}" for index, step in enumerate(graph.steps)}


def _notes(graph: Process) -> list[str]:
    return [f"Saga {graph.name}. {graph.basis}", *map(str, graph.differences)]


def _step_lines(step: Step) -> list[str]:
    return [step.name, step.tally] if step.tally else [step.name]


def _move_lines(move: Move) -> list[str]:
    title = f"{move.title} ({move.tally})" if move.tally else move.title
    return [title, *(text for text, _ in move.send_lines)]


def _mermaid_label(lines: list[str]) -> str:
    return '"' + "<br>".join(_MERMAID_SPECIAL.sub(_mermaid_entity, line) for line in lines) + '"'


def _mermaid_comment(text: str) -> str:
    """Mermaid obeys a `%%{...}%%` directive even inside a comment."""
    return re.sub(r"[%{}<>]", _mermaid_entity, text)


def _mermaid_entity(match: re.Match[str]) -> str:
    return f"#{ord(match[0])};"


def _dot_label(lines: list[str]) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
