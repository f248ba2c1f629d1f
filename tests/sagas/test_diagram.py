"""Declaring a process, and comparing it with history."""

import asyncio
from dataclasses import make_dataclass
from enum import Enum

import pytest
from sqlalchemy.orm import Session

from relayer_sagas import (
    AsyncRelayer,
    AsyncSaga,
    ConfigurationError,
    Diagram,
    Relayer,
    Saga,
    SagaDocument,
    SagaStatus,
    message,
)


def declare(name):
    return message(name, key="id")(make_dataclass(name.title(), [("id", int)]))


Placed, Checked, Approved, Paid, Poked, Failed = map(
    declare, ["placed", "checked", "approved", "paid", "poked", "failed"]
)
Reserve, Release, Alert = map(declare, ["reserve", "release", "alert"])

PROCESS = (
    Diagram()
    .start(Placed, to="checking", sends=Reserve)
    .step("checking", on=Checked, to="paying")
    .step("paying", on=Paid, to="completed")
    .step("paying", on=Failed, to="rejected")
    .undo(Placed, sends=Release)
)


class Order(SagaDocument, name="order"):
    pass


class Neighbour(SagaDocument, name="order2"):
    pass


class Ordering(Saga[Order, Placed | Checked | Approved | Paid | Poked | Failed]):
    def __init__(self, diagram):
        self.diagram = diagram

    def create(self, message, ctx):
        return Order()

    def transition(self, state, message, ctx):
        if isinstance(message, Placed):
            ctx.send(Reserve(message.id))
        elif isinstance(message, Paid):
            ctx.complete()
        elif isinstance(message, Failed):
            ctx.reject("failed")
        elif isinstance(message, Checked) and message.id == 13:
            ctx.send(Alert(message.id))

    def compensate(self, state, message, ctx):
        if isinstance(message, Placed):
            ctx.send(Release(message.id))

    def on_late(self, state, message, ctx):
        pass


class Watching(Saga[Neighbour, Alert]):
    def create(self, message, ctx):
        return Neighbour()

    def transition(self, state, message, ctx):
        pass


def ignore(command: Reserve | Release, ctx): ...


@pytest.fixture
def shop(url):
    """Builds the application with a declaration, and runs each order's messages through it."""
    app = Relayer(url)

    def build(diagram, orders):
        app.consumer("orders").saga(Ordering(diagram)).build()
        app.consumer("watch").saga(Watching()).build()
        app.consumer("rest").handler(ignore).build()
        app.create_tables()
        for id, messages in orders.items():
            for kind in messages:
                send(app, [kind(id)])
        return app

    yield build
    app.close()


def send(app, messages):
    with Session(app.engine) as session, session.begin():
        for each in messages:
            app.send(session, each)
    app.run_until_idle()


def counts(graph):
    return {(move.source, move.title, move.target): move.count for move in graph.moves}


def resting(graph):
    return {step.name: step.count for step in graph.steps if step.count}


def test_history_alone_gives_a_diagram_with_counts(shop):
    app = shop(None, {1: [Placed, Paid], 2: [Placed, Paid, Poked], 3: [Placed, Failed], 13: [Placed, Checked]})
    graph = app.sagas.diagram(Order)
    assert counts(graph) == {
        ("start", "placed", "after placed"): 4,
        ("after placed", "paid", "completed"): 2,
        ("after placed", "checked", "after checked"): 1,
        ("after placed", "failed", "compensating"): 1,
        ("compensating", "undo placed", "compensating"): 1,
        ("compensating", "all undone", "rejected"): 1,
        ("completed", "late poked", "completed"): 1,
    }
    assert resting(graph) == {"after checked": 1, "completed": 2, "rejected": 1}
    assert graph.differences == []
    assert graph.basis == "As observed in the whole history of 4 sagas."


def test_a_process_that_runs_as_declared_shows_no_difference(shop):
    app = shop(PROCESS, {1: [Placed, Checked, Paid, Poked], 2: [Placed, Checked, Failed], 3: [Placed, Checked]})
    graph = app.sagas.diagram(Order)
    assert graph.differences == []
    assert counts(graph)["checking", "checked", "paying"] == 3
    assert resting(graph) == {"paying": 1, "completed": 1, "rejected": 1}


def test_differences_are_reported_in_both_directions_and_nothing_is_enforced(shop):
    diagram = PROCESS.step("paying", on=Paid, to="completed", sends=Release)
    app = shop(diagram, {1: [Placed, Paid], 2: [Placed, Poked, Poked, Checked, Paid], 13: [Placed, Checked]})
    assert app.sagas.get(Order, 1).saga_status == "completed"
    assert [str(each) for each in app.sagas.diagram(Order).differences] == [
        "Seen but not declared: paid from checking to completed (once).",
        "Seen but not declared: poked in checking (2 times).",
        "Seen but not declared: checked from checking to paying sends alert.",
        "Declared but not seen: failed from paying to compensating.",
        "Declared but not seen: undo placed in compensating.",
        "Declared but not seen: paid from paying to completed sends release.",
    ]


def test_a_message_that_may_lead_two_ways_is_placed_by_what_came_next(shop):
    diagram = PROCESS.step("checking", on=Checked, to="review").step("review", on=Approved, to="paying")
    app = shop(
        diagram, {1: [Placed, Checked, Approved, Paid], 2: [Placed, Checked, Paid], 3: [Placed, Checked, Failed]}
    )
    graph = app.sagas.diagram(Order)
    assert graph.differences == []
    assert counts(graph)["checking", "checked", "review"] == 1
    assert counts(graph)["checking", "checked", "paying"] == 2


def test_a_rejection_from_outside_is_drawn_from_the_step_that_it_interrupted(shop):
    app = shop(PROCESS, {1: [Placed, Checked]})
    app.sagas.reject(Order, 1, "fraud")
    app.run_until_idle()
    graph = app.sagas.diagram(Order)
    assert counts(graph)["paying", "rejected from outside", "compensating"] == 1
    assert resting(graph) == {"rejected": 1}
    assert all(each.drift == "unseen" for each in graph.differences)


def test_with_no_history_the_declaration_stands_unchallenged(shop):
    graph = shop(PROCESS, {}).sagas.diagram(Order)
    assert graph.moves == PROCESS.graph().moves
    assert graph.basis == "As declared; there is no history yet."


@pytest.mark.parametrize("declaration", [PROCESS, None], ids=["declared", "observed"])
def test_where_sagas_stand_is_exact_however_small_the_sample(shop, declaration):
    orders = {key: [Placed, Checked] for key in range(1, 6)} | {6: [Placed], 7: [Placed, Failed]}
    app = shop(declaration, orders | {key: [Placed, Checked, Paid] for key in range(20, 24)})
    graph = app.sagas.diagram(Order, sample=2)
    assert graph.is_sample
    assert resting(graph) == resting(app.sagas.diagram(Order))
    assert sorted(resting(graph).values()) == [1, 1, 4, 5]


def test_a_sample_takes_the_most_recently_active_sagas_whole_and_says_so(shop):
    app = shop(PROCESS, {1: [Placed], 2: [Placed], 3: [Placed, Checked, Paid], 4: [Placed, Checked, Paid]})
    graph = app.sagas.diagram(Order, sample=2)
    assert resting(graph) == {"completed": 2, "checking": 2}
    assert {move.count for move in graph.moves} == {0, 2}
    assert graph.is_sample
    assert all("a sample of the history: 2 sagas" in text for text in (graph.mermaid(), graph.dot(), graph.svg()))
    assert not app.sagas.diagram(Order, sample=4).is_sample
    with pytest.raises(ConfigurationError, match="sample must be"):
        app.sagas.diagram(Order, sample=0)


def test_a_rare_saga_is_found_behind_a_busy_one(shop):
    app = shop(None, {1: [Placed], 2: [Placed]})
    send(app, [Alert(id) for id in range(25)])
    assert counts(app.sagas.diagram(Order, sample=1)) == {("start", "placed", "after placed"): 1}


def test_one_endless_saga_does_not_make_the_read_endless(shop):
    app = shop(None, {})
    send(app, [Poked(1)] * 30)
    graph = app.sagas.diagram(Order, sample=1)
    assert sum(counts(graph).values()) == 20
    assert graph.is_sample


def test_an_async_application_has_diagrams_and_its_saga_classes_declare_in_parts(sqlite_url):
    class Starting(AsyncSaga[Order, Placed]):
        diagram = Diagram().start(Placed, to="paying")

        async def create(self, message, ctx):
            return Order()

        async def transition(self, state, message, ctx): ...

    class Paying(AsyncSaga[Order, Paid]):
        diagram = Diagram().step("paying", on=Paid, to=SagaStatus.COMPLETED)

        async def transition(self, state, message, ctx): ...

    async def main():
        app = AsyncRelayer(sqlite_url)
        app.consumer("orders").saga(Starting()).saga(Paying()).build()
        try:
            await app.create_tables()
            return await app.sagas.diagram(Order)
        finally:
            await app.close()

    assert list(counts(asyncio.run(main()))) == [("start", "placed", "paying"), ("paying", "paid", "completed")]


def test_unions_lists_and_enums_are_accepted_and_a_diagram_never_changes():
    Phase = Enum("Phase", ["OPEN"])
    base = Diagram().start(Placed | Poked, to=Phase.OPEN, sends=[Reserve, Release | Alert])
    base.step(Phase.OPEN, on=Paid)
    moves = base.graph().moves
    assert [(move.message, move.target) for move in moves] == [("placed", "OPEN"), ("poked", "OPEN")]
    assert [send.type for send in moves[0].sends] == ["reserve", "release", "alert"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: Diagram().start(int, to="a"), "int is not a message"),
        (lambda: Diagram().start("placed", to="a"), "does not name messages"),
        (lambda: Diagram().start([], to="a"), "at least one message"),
        (lambda: Diagram().start(Placed, to="two\nlines"), "printable"),
        (lambda: Diagram().start(Placed, to="start"), "starts once"),
        (lambda: Diagram().step("completed", on=Paid), "keeps that name"),
    ],
)
def test_a_mistake_in_a_declaration_is_refused_where_it_is_written(mistake, words):
    with pytest.raises(ConfigurationError, match=words):
        mistake()
