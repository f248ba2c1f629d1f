"""Stand-ins for three outside services. The trip's id decides how each behaves."""

import asyncio


class SoldOut(Exception):
    pass


class Vendor:
    """Sold out where the trip's id is a multiple of `sold_out`. For a multiple of `down`, it books and then fails."""

    def __init__(self, name: str, sold_out: int, down: int) -> None:
        self.name, self.sold_out, self.down = name, sold_out, down
        self.bookings: dict[str, int] = {}  # the trip, by idempotency key

    async def book(self, trip: int, key: str) -> None:
        await asyncio.sleep(0.002)
        if trip % self.sold_out == 0:
            raise SoldOut(f"no {self.name}")
        self.bookings[key] = trip
        if trip % self.down == 0:
            raise TimeoutError(f"the {self.name} vendor did not answer")

    async def cancel(self, booked_with: str) -> None:
        await asyncio.sleep(0.002)
        self.bookings.pop(booked_with, None)


airline, hotels, rentals = Vendor("flight", 11, 13), Vendor("hotel", 7, 17), Vendor("car", 5, 9)
