"""Merging and skipping lose nothing: the explorer's final states are those of running every order from scratch."""

from datetime import timedelta
from functools import partial
from uuid import UUID

import pytest
from sqlalchemy import text

from relayer_sagas.testing import Harness, explore
from tests.testing import trips
from tests.testing.shop import (
    CARD,
    CardDeclined,
    ChargeCard,
    Checkout,
    Note,
    Order,
    OrderPlaced,
    PaymentCaptured,
    Ping,
    Pong,
    RefundCard,
    ReleaseStock,
    ReserveStock,
    Ship,
    StockReserved,
    app_of,
    notes,
    shop,
)


def brute_force(app, start, look, replies):
    """A new harness for each order, with no snapshot, no merging and no skipping."""
    finals, unfinished = set(), [[]]

    def choose(options):
        if len(made) < len(prefix):
            made.append(prefix[len(made)])
        else:
            unfinished.extend([*made, other] for other in range(1, len(options)))
            made.append(0)
        return options[made[-1]]

    def answer(listed, command):
        return choose(listed(command) if callable(listed) else listed)

    while unfinished:
        prefix, made = unfinished.pop(), []
        with Harness(app) as h:
            for kind, listed in replies.items():
                h.stub(kind, partial(answer, listed))
            for message in start:
                h.send(message, run=False)
            while rows := [each.row for each in h._sandbox.waiting()]:
                heads = [
                    row
                    for at, row in enumerate(rows)
                    if not row.order_group or all(r.order_group != row.order_group for r in rows[:at])
                ]
                row = choose(heads)
                with h.session() as session:
                    session.execute(text("UPDATE relayer_outbox SET claim = 1 WHERE seq = :seq"), {"seq": row.seq})
                row.claim = 1
                h._sandbox.deliver(row)
            finals.add(repr(look(h)))
    return finals


def explored(app, start, look, replies):
    finals = set()
    report = explore(app, start, lambda h: finals.add(repr(look(h))), replies, allow_active=True)
    assert report.ok and report.exhaustive, report
    return finals


def nothing(self, order, message, ctx):
    pass


def ask_twice(self, order, message, ctx):
    if ctx.is_new:
        ctx.send(ReserveStock())
        ctx.send(ChargeCard())
    else:
        order.step += type(message).__name__


def start_anyhow(self, message, ctx):
    return Order(id=message.id)


def undo_by_note(self, order, message, ctx):
    ctx.session.add(Note(text=type(message).__name__))


def reject_the_third(self, order, message, ctx):
    order.step += "."
    if order.step.endswith("..."):
        ctx.reject("three")


def with_handler(handler, app=None):
    app = app or app_of(nothing, create=start_anyhow)
    app.consumer("handler").handler(handler).build()
    return app


def write_note(event: Ship, ctx):
    ctx.session.add(Note(text=str(event.id)))


def release(event: Ship, ctx):
    ctx.send(ReleaseStock(event.id))


def release_under_one_id(event: Ship, ctx):
    ctx.send(ReserveStock(event.id), id="the-same")


def forward(command: ReserveStock, ctx):
    ctx.send(Ping(command.id))


def racing_duplicates():
    app = with_handler(release_under_one_id)
    app.consumer("forward").handler(forward).build()
    return app


def noting_on_the_side():
    def handler(event: Ship, ctx):
        with app.engine.begin() as connection:
            connection.execute(text("INSERT INTO notes (text) VALUES (:id)"), {"id": str(event.id)})

    app = app_of(nothing)
    app.consumer("outside").handler(handler, transaction=False).build()
    return app


def note_an_id(self, order, message, ctx):
    if ctx.is_new:
        ctx.send(ChargeCard())
    else:
        order.step = str(UUID(int=2**100 + isinstance(message, Ping)))


def release_some(self, order, message, ctx):
    if ctx.is_new:
        ctx.send(ChargeCard())
    else:
        for _ in range(2 + isinstance(message, Ping)):
            ctx.send(ReleaseStock())


def ask_once(self, order, message, ctx):
    if ctx.is_new:
        ctx.send(ChargeCard())


def step(h):
    return h.state(Order, 7).step


def checkout(h):
    return h.state(Order, 7).saga_status, notes(h), h.sent(RefundCard), h.sent(ReleaseStock), h.sent(CardDeclined)


def history(h):
    return [entry.message for entry in h.history(Order, 7)]


def trip(h):
    return h.state(trips.Trip, 1).saga_status, h.sent(trips.Cancel), h.sent(trips.Refused)


THREE, SHIPS = [OrderPlaced(), Ping(), Pong()], [Ship(1), Ship(2), Ship(3)]
ONE_EACH = {ReserveStock: [StockReserved()], ChargeCard: [PaymentCaptured()]}
EITHER = {ChargeCard: [Ping(), Pong()]}
ordered = {"configure": lambda consumer: consumer.ordered()}

# The application, the start, what the check looks at, the replies, and the number of different things that it sees.
CASES = {
    "timeout and late reply": (shop(Checkout()), [OrderPlaced()], checkout, CARD, 4),
    "a booking and its deadline": (trips.travel_agency("car"), [trips.Requested(1)], trip, trips.REPLIES, 3),
    "order of replies": (app_of(ask_twice), [OrderPlaced()], step, ONE_EACH, 2),
    "order of replies to an ordered saga": (app_of(ask_twice, **ordered), [OrderPlaced()], step, ONE_EACH, 2),
    "ordered": (app_of(nothing, create=start_anyhow, **ordered), THREE, history, {}, 1),
    "history": (app_of(nothing, create=start_anyhow), THREE, history, {}, 6),
    "order of undoing": (app_of(reject_the_third, create=start_anyhow, compensate=undo_by_note), THREE, notes, {}, 6),
    "business table": (with_handler(write_note), SHIPS, notes, {}, 6),
    "business table, through another connection": (noting_on_the_side(), SHIPS, notes, {}, 6),
    "order of sends": (with_handler(release), SHIPS, lambda h: h.sent(ReleaseStock), {}, 6),
    "order of all sends": (app_of(ask_twice), [OrderPlaced()], lambda h: h.sent(), ONE_EACH, 2),
    "number of sends": (app_of(release_some), [OrderPlaced()], lambda h: len(h.sent(ReleaseStock)), EITHER, 2),
    "two messages with one id": (racing_duplicates(), SHIPS[:2], lambda h: h.sent(Ping), {}, 2),
    "ids that are data": (app_of(note_an_id), [OrderPlaced()], step, EITHER, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_the_final_states_are_those_of_brute_force(name):
    *case, count = CASES[name]
    expected = brute_force(*case)
    assert explored(*case) == expected
    assert len(expected) == count


@pytest.mark.parametrize(
    "version",
    [
        lambda h: h.state(Order, 7).saga_version,
        lambda h: query(h, "SELECT saga_version FROM order_sagas"),
    ],
    ids=["attribute", "sql"],
)
def test_the_version_is_state_once_it_is_read(version):
    # The two replies leave the same row and the same sends, but for the version.
    replies = {ChargeCard: [[Ping()] * 2, [Ping()] * 3]}
    assert explored(app_of(ask_once), [OrderPlaced()], version, replies) == {"3", "4"}


def query(h, sql):
    with h.session() as session:
        return session.scalar(text(sql))


def test_a_longer_timeout_can_beat_a_shorter_one_since_both_may_be_due():
    def fired_in(set_together):
        def transition(self, order, message, ctx):
            if ctx.is_new:
                order.step = ""
                ctx.set_timeout("long", Pong(), after=timedelta(minutes=15))
                ctx.send(ReserveStock())
            if isinstance(message, OrderPlaced if set_together else StockReserved):
                ctx.set_timeout("short", Ping(), after=timedelta(minutes=10))
            order.step += {Ping: "s", Pong: "l", StockReserved: "."}.get(type(message), "")

        return explored(app_of(transition), [OrderPlaced()], step, ONE_EACH)

    assert fired_in(set_together=True) == {"'.sl'", "'s.l'", "'sl.'", "'.ls'", "'l.s'", "'ls.'"}
    assert fired_in(set_together=False) == {"'.sl'", "'.ls'", "'l.s'"}
