"""Operations, the commands, the console and diagrams speak of steps."""

from contextlib import closing
from datetime import timedelta

import pytest

from relayer_sagas import step
from relayer_sagas.operations import Operations
from tests.cli.conftest import cli  # noqa: F401
from tests.console.visitor import Visitor
from tests.delivery.test_telemetry import sdk  # noqa: F401
from tests.flows.test_children import LegConfirmed, Legs, Parent, family
from tests.flows.test_steps import Together
from tests.flows.travel import Approved, Approving, Booking, Refused, Requested, Trip, run, serve
from tests.support.apps import SyncApp


@pytest.fixture
def app(url):
    with closing(SyncApp(url)) as made:
        yield made


def test_a_flows_detail_says_where_it_stands_and_what_it_waits_for(app):
    serve(app, Together(hotel=OSError()))
    run(app, Requested())
    detail = Operations(app).saga("trips", 1)
    assert detail.diagnosis.startswith(
        "It is at the steps 'hotel' and 'approval' (waiting for trips.approved). The step 'hotel' failed, and attempt 2"
    )
    assert (detail.saga.step, "saga_step" in detail.saga.state, detail.is_stuck) == ("hotel", False, False)
    assert [(each.relation, each.step) for each in detail.waiting] == [("step", "hotel")]


def test_a_parent_is_stuck_only_if_a_child_is(app):
    family(app, Parent(), Legs({2: lambda ctx: 1 / 0}))
    run(app, Requested(), LegConfirmed(1))
    operations = Operations(app)
    detail = operations.saga("trips", 1)
    assert (detail.children, detail.is_stuck, "blocked by dead letter" in detail.diagnosis) == (2, True, True)
    app.execute("DELETE FROM relayer_dead_letters")
    assert not operations.saga("trips", 1).is_stuck


def test_purging_a_family_leaves_nothing_of_it(app):
    family(app, Parent())
    run(app, Requested(), *map(LegConfirmed, (1, 2, 3)))
    assert Operations(app).purge(ended_sagas=timedelta(0)).sagas == 4
    assert [app.scalars(f"SELECT 1 FROM relayer_{name}") for name in ("progress", "children", "history")] == [[]] * 3


def test_the_diagram_comes_from_the_declaration_with_counts(app):
    class Optional(Approving):
        @step(when=lambda trip: trip.id != 4)
        def confirm(self, trip, ctx):
            pass

    serve(app, Optional())
    run(app, *map(Requested, range(1, 6)), Refused(2), Approved(3), Approved(4))
    graph = app.sagas.diagram(Trip)
    assert {(move.source, move.title, move.target): move.count for move in graph.moves} == {
        ("start", "trips.requested", "quote"): 5,
        ("quote", "done", "approval"): 3,  # a move counts once the step that it leads to has run
        ("approval", "trips.approved or trips.refused", "confirm"): 1,
        ("approval", "trips.approved or trips.refused", "completed"): 1,
        ("confirm", "done", "completed"): 1,
        ("approval", "rejected or timed out", "compensating"): 1,
        ("compensating", "undo quote", "compensating"): 1,
        ("compensating", "all undone", "rejected"): 1,
    }
    assert {each.name: each.count for each in graph.steps if each.count} == {
        "approval": 2,
        "completed": 2,
        "rejected": 1,
    }
    assert all("approval" in text for text in (graph.mermaid(), graph.dot(), graph.svg()))


def test_the_commands_and_the_console_name_the_steps_as_text(app, cli):  # noqa: F811
    class Odd(Booking):
        @step(transaction=False, name="<b>hotel</b>")
        def hotel(self, trip, ctx):
            raise OSError

    serve(app, Odd())
    run(app, Requested(1), Requested(2))
    app.sagas.reject(Trip, 1, "cancelled")
    run(app)
    cli.module.app = app
    shown = " ".join(cli("sagas", "show", "trips", 1).split())
    for words in ("rejected at <b>hotel</b>", "step flight applied", "step <b>hotel</b> unknown", "undo flight"):
        assert words in shown
    assert "The step '<b>hotel</b>' failed" in cli("sagas", "show", "trips", 2)
    assert "undo invoice" in cli("diagram", "--declared")
    cli("check")
    with Visitor(app) as visitor:
        for path, query in (("/saga", {"key": 1}), ("/sagas", {}), ("/diagram", {})):
            page = visitor.open(path, name="trips", **query).text
            assert "&lt;b&gt;hotel" in page and "<b>hotel" not in page
        assert "step flight" in visitor.open("/saga", name="trips", key=1).text


def test_a_flows_spans_name_its_steps_and_share_a_trace(app, sdk):  # noqa: F811
    serve(app, Approving())
    with sdk.span("request"):
        run(app, Requested())
        run(app, Refused())
    spans = sdk.spans("process")
    assert [span.attributes.get("relayer.step") for span in spans] == [None, "quote", "approval", "quote", None]
    assert len({span.context.trace_id for span in spans}) == 1
