"""Mermaid, Graphviz and SVG, and the command that prints them."""

import itertools
import random
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from relayer_sagas import Diagram
from relayer_sagas.sagas.diagrams.layout import Box, Edge, lay_out
from relayer_sagas.sagas.diagrams.svg import MOST_MOVES
from tests.sagas.test_diagram import PROCESS, Paid, Placed, declare

SVG = "{http://www.w3.org/2000/svg}"
AWKWARD = [
    'a"] --> b["',
    "<b onclick=x>&amp;</b>",
    "back\\N\\",
    "%%{init: {}}%%",
    "end",
    "`*x*` _y_ #35;",
    "1. 注文|{}",
]


def awkward_graph(text):
    return Diagram().start(declare(text), to=text).step(text, on=Paid, to="completed").graph(text)


def texts(svg):
    return ["".join(each.itertext()) for each in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_mermaid_has_each_step_and_move():
    assert PROCESS.graph("order").mermaid().splitlines()[:14] == [
        "flowchart TD",
        "    %% Saga order. As declared.",
        '    s0(["start"])',
        '    s1("checking")',
        '    s2("paying")',
        '    s3(["completed"])',
        '    s4("compensating")',
        '    s5(["rejected"])',
        '    s0 -->|"placed<br>sends reserve"| s1',
        '    s1 -->|"checked"| s2',
        '    s2 -->|"paid"| s3',
        '    s2 -->|"failed"| s4',
        '    s4 -->|"undo placed<br>sends release"| s4',
        '    s4 -->|"all undone"| s5',
    ]


@pytest.mark.parametrize("text", AWKWARD)
def test_names_stay_text_in_mermaid(text):
    source = awkward_graph(text).mermaid()
    label = re.search(r'^    s1\("((?:[\w .-]|#\d+;)*)"\)$', source, re.MULTILINE)[1]
    assert re.sub(r"#(\d+);", lambda entity: chr(int(entity[1])), label) == text
    assert "%%{" not in source


@pytest.mark.parametrize(("text", "label"), [("12 days", "12 days"), ("12. pay", "#49;2. pay"), ("1) a", "#49;) a")])
def test_a_leading_number_is_spelt_out_in_mermaid_only_where_it_would_begin_a_list(text, label):
    assert f's1("{label}")' in awkward_graph(text).mermaid()


@pytest.mark.parametrize("text", AWKWARD)
def test_graphviz_draws_names_as_they_are(text):
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed.")
    drawn = subprocess.run(["dot", "-Tsvg"], input=awkward_graph(text).dot().encode(), capture_output=True, check=True)
    assert texts(drawn.stdout).count(text) == 3  # the title, the step and the message


@pytest.mark.parametrize("text", AWKWARD)
def test_names_stay_text_in_the_picture(text):
    picture = awkward_graph(text).svg()
    assert texts(picture).count(text) == 2
    tags = {each.tag.removeprefix(SVG) for each in ElementTree.fromstring(picture).iter()}
    assert tags == {"svg", "title", "rect", "g", "path", "text"}


def test_an_empty_diagram_is_still_a_picture():
    assert texts(Diagram().graph().svg()) == ["start", "No diagram is declared."]


def test_a_picture_of_too_many_moves_says_what_it_leaves_out():
    diagram = Diagram().start(Placed, to="0")
    for source, target in itertools.permutations("0123456789", 2):
        diagram = diagram.step(source, on=Paid, to=target)
    assert texts(diagram.graph().svg())[-1] == f"Only the {MOST_MOVES} busiest of 91 moves are drawn."


@pytest.mark.parametrize("seed", range(25))
def test_no_two_boxes_overlap_or_leave_the_picture_whatever_the_graph(seed):
    dice = random.Random(seed)

    def box():
        return Box(dice.uniform(30, 300), dice.uniform(20, 90))

    nodes = [box() for _ in range(dice.randint(2, 12))]
    pairs = [dice.sample(nodes, 2) for _ in range(dice.randint(0, 25))]
    edges = [Edge(source, box(), target) for source, target in pairs]
    width, height = lay_out(nodes, edges)
    boxes = {*nodes, *(each for edge in edges for each in edge.chain)}
    assert all(edge.label in boxes for edge in edges)
    assert all((edge.target.y < edge.source.y) == edge.is_upward for edge in edges)
    for a in boxes:
        assert a.width / 2 < a.x < width - a.width / 2
        assert a.height / 2 < a.y < height - a.height / 2
    for a, b in itertools.combinations(boxes, 2):
        assert abs(a.x - b.x) > (a.width + b.width) / 2 or abs(a.y - b.y) > (a.height + b.height) / 2
