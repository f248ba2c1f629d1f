"""The web application. A request waits for its trip's outcome, and holds no connection meanwhile."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, HTTPException, Path

from examples.booking.flow import TripRequested, app, book
from relayer_sagas import SagaStuckError


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    try:
        await app.create_tables()
        async with app.worker():
            yield
    finally:
        await app.close()


def create_api() -> FastAPI:
    api = FastAPI(lifespan=lifespan)

    @api.put("/trips/{trip_id}")
    async def book_trip(trip_id: Annotated[int, Path(gt=0, lt=2**31)]) -> dict[str, str]:
        """Asking again books nothing more, and gives the same answer."""
        try:
            trip = await book(TripRequested(trip_id=trip_id))
        except (TimeoutError, SagaStuckError):
            raise HTTPException(504, "The booking is still under way. Ask again later.") from None
        if not trip.is_completed:
            raise HTTPException(409, f"The {trip.saga_step} could not be booked. Nothing else is kept.")
        return {"status": "booked"}

    return api
