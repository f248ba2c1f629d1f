"""`relayer-sagas diagram`."""

import pytest
from click.testing import CliRunner

from relayer_sagas import Relayer
from relayer_sagas.cli import main
from tests.sagas.test_diagram import PROCESS, Ordering, Paid, Placed, Watching, ignore, send

app = None


@pytest.fixture
def diagram(sqlite_url, monkeypatch):
    built = Relayer(sqlite_url)
    built.consumer("orders").saga(Ordering(PROCESS)).build()
    built.consumer("watch").saga(Watching()).build()
    built.consumer("rest").handler(ignore).build()
    monkeypatch.setitem(globals(), "app", built)
    yield lambda *arguments: CliRunner().invoke(main, ["--app", f"{__name__}:app", "diagram", *arguments])
    built.close()


def test_it_draws_every_saga_with_counts_and_differences(diagram):
    app.create_tables()
    send(app, [Placed(1), Paid(1)])
    both = diagram().output
    assert both.count("flowchart TD") == 2
    assert "%% Seen but not declared: paid from checking to completed (once)." in both
    observed = diagram("Order", "--observed", "--format", "dot").output
    assert observed.startswith("digraph {")
    assert '"after placed"' in observed
    assert "checking" not in observed
    assert diagram("order", "--format", "svg").output.startswith("<svg")


def test_the_declaration_alone_needs_no_tables(diagram):
    assert diagram("--declared").output == PROCESS.graph("order").mermaid()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nope"], "Name one of: order, order2."),
        (["--format", "svg"], "A picture shows one saga."),
        (["order2", "--declared"], "No diagram is declared for order2."),
        (["--declared", "--observed"], "or neither"),
    ],
)
def test_wrong_usage_names_the_fix(diagram, arguments, words):
    result = diagram(*arguments)
    assert result.exit_code == 2
    assert words in result.output
