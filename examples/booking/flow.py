"""The whole booking: success, sold out and vendor down."""

from datetime import timedelta

from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, mapped_column

from examples.booking.base import URL, Base
from examples.booking.vendors import SoldOut, airline, hotels, rentals
from relayer_sagas import Action, AsyncContext, AsyncFlow, AsyncRelayer, FlowState, message, step


class Trip(FlowState, Base):
    __tablename__ = "trips"
    id: Mapped[int] = mapped_column(primary_key=True)


@message("trips.requested", key="trip_id")
class TripRequested(BaseModel):
    trip_id: int


class Booking(AsyncFlow[Trip, TripRequested]):
    async def create(self, message: TripRequested, ctx: AsyncContext) -> Trip:
        return Trip(id=message.trip_id)

    @step(transaction=False)
    async def flight(self, trip: Trip, ctx: AsyncContext) -> None:
        await airline.book(trip.id, key=ctx.idempotency_key)

    @flight.undo
    async def cancel_flight(self, trip: Trip, ctx: AsyncContext) -> None:
        await airline.cancel(booked_with=ctx.step_key)

    @step(transaction=False)
    async def hotel(self, trip: Trip, ctx: AsyncContext) -> None:
        await hotels.book(trip.id, key=ctx.idempotency_key)

    @hotel.undo
    async def cancel_hotel(self, trip: Trip, ctx: AsyncContext) -> None:
        await hotels.cancel(booked_with=ctx.step_key)

    @step(transaction=False)
    async def car(self, trip: Trip, ctx: AsyncContext) -> None:
        await rentals.book(trip.id, key=ctx.idempotency_key)

    @car.undo
    async def cancel_car(self, trip: Trip, ctx: AsyncContext) -> None:
        await rentals.cancel(booked_with=ctx.step_key)


app = AsyncRelayer(URL)
trips = app.consumer("booking").saga(Booking()).retry([timedelta(seconds=0.1)] * 2)
trips.on_error(SoldOut, Action.REJECT).when_exhausted(Action.REJECT).build()


async def book(request: TripRequested) -> Trip:
    async with AsyncSession(app.engine) as session, session.begin():
        app.send(session, request)
    return await app.sagas.wait(Trip, request.trip_id)
