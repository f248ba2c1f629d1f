"""On generated sagas, skipping orders and reusing deliveries end in the same states as running everything.

`RELAYER_TEST_SAGA_SEEDS=0:500` runs more of them.
"""

import os
import random
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from itertools import count, permutations
from types import SimpleNamespace
from uuid import uuid4

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session, object_session

from relayer_sagas import Action, Relayer, Saga, message
from relayer_sagas.testing import explore
from relayer_sagas.testing.exploration.budget import Timer
from relayer_sagas.testing.exploration.search import Limits, search
from relayer_sagas.testing.exploration.stage import Stage
from relayer_sagas.testing.exploration.world import Scenario, World
from tests.testing import trips
from tests.testing.shop import (
    NOWHERE,
    CardDeclined,
    ChargeCard,
    Note,
    Order,
    OrderPlaced,
    PaymentCaptured,
    PaymentOverdue,
    Ping,
    Pong,
    RefundCard,
    ReleaseStock,
    ReserveStock,
    Ship,
    StockReserved,
    app_of,
    notes,
)
from tests.testing.test_soundness import brute_force

SEEDS = range(*map(int, os.environ.get("RELAYER_TEST_SAGA_SEEDS", "3:11").split(":")))
MINUTE = timedelta(minutes=1)
EVENTS = (StockReserved, PaymentCaptured, CardDeclined, PaymentOverdue, Ping, Pong)


@message("reductions.authorise")
@dataclass
class Authorise:
    reference: str


@message("reductions.status", key="id")
@dataclass
class Status:
    id: int
    is_paid_twice: bool


def remember_the_command(order, message, ctx):
    order.step = ctx.send(ChargeCard())


def release_under_a_new_id(order, message, ctx):
    ctx.send(ReleaseStock(), headers={"key": ctx.idempotency_key})


# Each reaction may only cause messages that come later in EVENTS, so every generated saga ends.
OPENINGS = [
    lambda order, message, ctx: ctx.send(ChargeCard()),
    lambda order, message, ctx: ctx.send(ReserveStock()),
    lambda order, message, ctx: ctx.send(Ship()),
    lambda order, message, ctx: ctx.send(Ship(), cancel_on_reject=True),
    lambda order, message, ctx: ctx.send(Ping()),
    lambda order, message, ctx: ctx.send(Pong(), id="the-same"),
    lambda order, message, ctx: ctx.set_timeout("overdue", PaymentOverdue(), after=MINUTE),
    lambda order, message, ctx: ctx.set_timeout("ping", Ping(), after=2 * MINUTE),
    remember_the_command,
]
ANY_TIME = [
    lambda order, message, ctx: None,
    lambda order, message, ctx: setattr(order, "step", order.step + "+" + type(message).__name__),
    lambda order, message, ctx: setattr(order, "step", type(message).__name__),
    lambda order, message, ctx: ctx.session.add(Note(text=type(message).__name__)),
    lambda order, message, ctx: ctx.send(RefundCard(EVENTS.index(type(message)) if type(message) in EVENTS else 9)),
    lambda order, message, ctx: ctx.send(RefundCard(len(order.step))),
    lambda order, message, ctx: None if isinstance(message, Pong) else ctx.send(Pong(), id="the-same"),
    release_under_a_new_id,
]
WHILE_ACTIVE = [
    *ANY_TIME,
    lambda order, message, ctx: ctx.complete(),
    lambda order, message, ctx: ctx.reject("no"),
    lambda order, message, ctx: ctx.reject("no"),
    lambda order, message, ctx: ctx.cancel_timeout("overdue"),
    lambda order, message, ctx: ctx.retry() if ctx.attempt == 1 else None,
]
PUTTING_OFF = [
    lambda order, message, ctx: None if "+" in order.step else ctx.postpone(),
    lambda order, message, ctx: None if "+" in order.step else ctx.defer(MINUTE),
]
LOOKS = [
    notes,
    lambda h: h.state(Order, 7).step.split("+")[1:],
    lambda h: h.sent(RefundCard),
    lambda h: len(h.sent(ReleaseStock)),
    lambda h: h.sent(RefundCard | ReleaseStock),
    lambda h: len(h.sent(PaymentCaptured)),
    lambda h: [type(each.message).__name__ for each in h.history(Order, 7)],
    lambda h: len({each.headers["key"] for each in h.envelopes(ReleaseStock)}),
]


def tell_what_is_being_undone(order, message, ctx):
    undone = ctx.session.scalar(text("SELECT type FROM relayer_outbox WHERE undo IS NOT NULL"))
    ctx.send(RefundCard(len(undone or "")))


def tell_it_through_the_states_session(order, message, ctx):
    tell_what_is_being_undone(order, message, SimpleNamespace(session=object_session(order), send=ctx.send))


def generated(seed, *, is_small):
    chance = random.Random(seed)
    openings = chance.choices(OPENINGS, k=2 if is_small else 3)
    reactions = {kind: chance.choice(WHILE_ACTIVE if is_small else WHILE_ACTIVE + PUTTING_OFF) for kind in EVENTS}
    late, undo = ({kind: chance.choice(ANY_TIME) for kind in (OrderPlaced, *EVENTS)} for _ in range(2))

    def transition(self, order, message, ctx):
        if ctx.is_new:
            for act in openings:
                act(order, message, ctx)
        elif ctx.envelope.causation_id == order.step:
            order.step = "+answered"
        else:
            reactions[type(message)](order, message, ctx)

    def reserve(command: ReserveStock, ctx, is_noted=chance.random() < 0.5):  # noqa: B008
        if is_noted:
            ctx.session.add(Note(text="reserved"))
        ctx.send(StockReserved())

    def ship(command: Ship, ctx):
        with Session(app.engine) as session, session.begin():
            session.add(Note(text="shipped"))
        ctx.send(Ping())

    def configure(consumer, is_ordered=chance.random() < 0.15):  # noqa: B008
        return (consumer.ordered() if is_ordered else consumer).hold_early(60 * MINUTE, then=Action.DISCARD)

    app = app_of(
        transition,
        configure,
        on_late=lambda self, order, message, ctx: late[type(message)](order, message, ctx),
        compensate=lambda self, order, message, ctx: undo[type(message)](order, message, ctx),
    )
    app.consumer("warehouse").handler(reserve).build()
    app.consumer("shipping").handler(ship, transaction=False).build()
    looks = chance.sample(LOOKS, 2)
    faults = (0, 0, False) if is_small else (chance.random() < 0.3, chance.random() < 0.2, chance.random() < 0.15)

    def look(h):
        return h.state(Order, 7).saga_status, *(each(h) for each in looks)

    return app, look, {ChargeCard: [PaymentCaptured(), CardDeclined()]}, (int(faults[0]), int(faults[1]), faults[2])


def with_late_replies(on_late):
    """The deadline rejects it while two replies are on their way, so each may come at any point of the undoing."""

    def transition(self, order, message, ctx):
        if ctx.is_new:
            for act in (OPENINGS[0], OPENINGS[4], OPENINGS[6]):
                act(order, message, ctx)
        elif isinstance(message, PaymentOverdue):
            ctx.reject("overdue")
        else:
            order.step += "+" + type(message).__name__

    def look(h):
        return h.state(Order, 7).step, h.sent(RefundCard | ReleaseStock), notes(h)

    app = app_of(
        transition,
        on_late=lambda self, *arguments: on_late(*arguments),
        compensate=lambda self, order, message, ctx: ctx.send(ReleaseStock()),
    )
    return app, look, {ChargeCard: [PaymentCaptured(), CardDeclined()]}, (0, 0, False)


def endings(app, look, replies, faults, *, is_reduced):
    seen = set()
    scenario = Scenario(app, [OrderPlaced()], lambda h: seen.add(repr(look(h))), replies, None, None, (), True, *faults)
    with ExitStack() as stack:
        world, limits = World(scenario, stack), Limits(10**6, 100, Timer(None, None))
        result = search(world, limits, skips=is_reduced, remembers=is_reduced)
    assert not (result.failure or result.is_over_budget or result.is_cut_short), result
    assert "dependence" not in world.focus.details, "A reused delivery was found wrong, which only luck reveals."
    return seen


@pytest.mark.parametrize("seed", SEEDS)
def test_the_reduced_search_ends_where_the_whole_one_does(seed):
    case = generated(seed, is_small=False)
    assert endings(*case, is_reduced=True) == endings(*case, is_reduced=False)


@pytest.mark.parametrize("on_late", [*ANY_TIME[1:], tell_what_is_being_undone, tell_it_through_the_states_session])
def test_one_run_of_a_late_message_stands_only_for_the_states_that_it_cannot_tell_apart(on_late):
    case = with_late_replies(on_late)
    assert endings(*case, is_reduced=True) == endings(*case, is_reduced=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_merging_states_loses_no_ending_of_brute_force(seed):
    app, look, replies, faults = generated(seed, is_small=True)
    assert endings(app, look, replies, faults, is_reduced=True) == brute_force(app, [OrderPlaced()], look, replies)


def test_most_states_are_reached_with_no_delivery(monkeypatch):
    runs, run = count(), Stage.run
    monkeypatch.setattr(Stage, "run", lambda *arguments: (next(runs), run(*arguments))[1])
    app = trips.travel_agency("flight", "hotel", "car")
    report = explore(app, [trips.Requested(1)], trips.all_or_nothing, trips.REPLIES)
    assert report.exhaustive and "79 of them final" in report and next(runs) < report.states / 3


@pytest.mark.parametrize(
    "replies", list(permutations([[RefundCard(), RefundCard(), Status(7, True)], [Ship()], [Ship(), Status(7, True)]]))
)
def test_a_late_send_that_changes_nothing_among_many_of_its_type_counts_where_there_are_none(replies):
    class Paying(Saga[Order, OrderPlaced | Status]):
        def create(self, message, ctx):
            return Order(id=message.id)

        def transition(self, order, message, ctx):
            ctx.send(Authorise(str(uuid4())))  # a generated id, which makes the sends a part of every state
            ctx.send(Status(7, False))
            ctx.send(Status(7, False))
            ctx.complete()

        def on_late(self, order, message, ctx):
            if message.is_paid_twice:
                ctx.send(RefundCard())

    def check(h):
        assert not (h.sent(Ship) and h.sent(RefundCard))

    app = Relayer(NOWHERE)
    app.consumer("orders").saga(Paying()).build()
    assert not explore(app, [OrderPlaced()], check, {Authorise: list(replies)}).ok


def test_a_stub_that_reads_the_sends_is_run_in_every_state():
    def transition(self, order, message, ctx):
        if ctx.is_new:
            ctx.send(ReserveStock())
        elif isinstance(message, StockReserved):
            ctx.send(ChargeCard())
        elif not isinstance(message, Ping):
            order.step = type(message).__name__

    def setup(h):
        h.stub(ChargeCard, lambda command: CardDeclined() if h.sent(Ship) else PaymentCaptured())

    seen, replies = set(), {ReserveStock: [StockReserved(), [StockReserved(), Ship()]]}
    note = lambda h: seen.add(h.state(Order, 7).step)  # noqa: E731
    assert explore(app_of(transition), [OrderPlaced()], note, replies, setup=setup, allow_active=True).exhaustive
    assert seen == {"CardDeclined", "PaymentCaptured"}
