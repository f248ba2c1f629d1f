"""Families of flows on two workers, with failures and cancellations at whatever moment they happen to strike."""

import os
import random
from collections import Counter
from contextlib import closing
from datetime import timedelta

import pytest
from sqlalchemy import select

from relayer_sagas import Action, Flow, step
from tests.flows.test_children import Leg, LegOrdered
from tests.flows.travel import Base, Cancelled, Cancelling, Line, Mail, Requested, SoldOut, Trip, lines, mail, queued
from tests.support.apps import SyncApp
from tests.support.processes import wait_until

TRIPS = range(1, 1 + int(os.environ.get("RELAYER_TEST_FAMILIES", 15)))


class World:
    """An outside service that knows a booking by its key, and sometimes books without saying so."""

    def __init__(self):
        self.booked, self.cancelled, self.chance, self.cancel = {}, set(), random.Random(1), None

    def book(self, owner, trip_id, ctx):
        luck = self.chance.random()
        if luck < 0.02 and ctx.idempotency_key not in self.booked:
            raise SoldOut
        assert ctx.idempotency_key not in self.cancelled
        self.booked[ctx.idempotency_key] = owner
        if luck > 0.93:
            self.cancel(trip_id)
        elif luck > 0.8:
            raise OSError

    def undo(self, ctx):
        self.cancelled.add(ctx.step_key)


class Trips(Flow[Trip, Requested]):
    def __init__(self, world):
        self.world = world

    def create(self, message, ctx):
        return Trip(id=message.trip_id)

    @step(parallel=True, transaction=False)
    def flight(self, trip, ctx):
        self.world.book(("trip", trip.id), trip.id, ctx)
        ctx.send(Mail("booked"), cancel_on_reject=True)

    @step(parallel=True)
    def legs(self, trip, ctx):
        trip.count += 1
        for number in range(3):
            ctx.start(LegOrdered(trip.id * 10 + number))

    @step(transaction=False)
    def hotel(self, trip, ctx):
        self.world.book(("trip", trip.id), trip.id, ctx)

    @flight.undo
    @hotel.undo
    def cancel(self, trip, ctx):
        self.world.undo(ctx)

    @legs.undo
    def unplan(self, trip, ctx):
        trip.count -= 1
        assert set(ctx.session.scalars(select(Leg.saga_status).where(Leg.id // 10 == trip.id))) <= {
            "completed",
            "rejected",
        }

    def on_rejected(self, trip, ctx):
        ctx.session.add(Line(text=f"rejected {trip.id}"))


class Legs(Flow[Leg, LegOrdered]):
    def __init__(self, world):
        self.world = world

    def create(self, message, ctx):
        return Leg(id=message.leg_id)

    @step(transaction=False)
    def book(self, leg, ctx):
        self.world.book(("leg", leg.id), leg.id // 10, ctx)

    @book.undo
    def cancel(self, leg, ctx):
        self.world.undo(ctx)

    @step
    def confirm(self, leg, ctx):
        pass


def compose(url, world, batch):
    app = SyncApp(url)
    for consumer in (
        app.consumer("trips").saga(Trips(world)).saga(Cancelling()),
        app.consumer("legs").saga(Legs(world)),
    ):
        consumer.retry([timedelta(0)]).on_error(SoldOut, Action.REJECT).on_error(AssertionError, Action.DEAD_LETTER)
        consumer.when_exhausted(Action.REJECT).batch(batch).build()
    app.consumer("mail").handler(mail).build()
    return closing(app)


@pytest.mark.parametrize("batch", [1, 8])
def test_every_flow_ends_and_a_rejected_one_keeps_nothing(url, batch):
    world = World()
    with compose(url, world, batch) as one, compose(url, world, batch) as other:
        one.create(Base.metadata)
        world.cancel = lambda key: one.post(Cancelled(key)) if key % 2 else one.sagas.reject(Trip, key, "cancelled")
        with one.worker(), other.worker():
            one.post(*map(Requested, TRIPS))
            wait_until(lambda: not queued(one), timeout=100 + len(TRIPS), interval=0.2)
        assert one.dead_letters.find() == []
        trips, legs = one.scalars(select(Trip)), one.scalars(select(Leg))
        endings = Counter(text for text in lines(one) if text != "booked")
    status = {("trip", each.id): each.saga_status for each in trips} | {
        ("leg", each.id): each.saga_status for each in legs
    }
    assert (set(status.values()), len(trips)) == ({"completed", "rejected"}, len(TRIPS))
    assert all((key in world.cancelled) == (status[owner] == "rejected") for key, owner in world.booked.items())
    assert endings == Counter(f"rejected {each.id}" for each in trips if not each.is_completed)
    assert all(each.count == each.is_completed for each in trips)
    assert all(status["leg", each.id * 10 + n] == "completed" for each in trips if each.is_completed for n in range(3))
