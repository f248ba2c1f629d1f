"""Books thirty trips at once, each twice, and audits the vendors' books against the answers."""

import asyncio
import logging
from collections import Counter

import httpx

from examples.booking.vendors import airline, hotels, rentals
from examples.booking.web import create_api

TRIPS = range(1, 31)


async def main() -> None:
    logging.getLogger("relayer_sagas").setLevel(logging.ERROR)
    api = create_api()
    client = httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://travel")
    async with api.router.lifespan_context(api), client:
        answers = await asyncio.gather(*(client.put(f"/trips/{trip}") for trip in [*TRIPS, *TRIPS]))
    for text, count in Counter(f"{each.status_code} {each.text}" for each in answers[: len(TRIPS)]).items():
        print(f"{count:>3} {text}")
    vendors = (airline, hotels, rentals)
    possible = [trip for trip in TRIPS if all(trip % each.sold_out and trip % each.down for each in vendors)]
    problems = [f"the {each.name} books differ" for each in vendors if sorted(each.bookings.values()) != possible]
    if [each.status_code for each in answers] != [200 if trip in possible else 409 for trip in TRIPS] * 2:
        problems.append("an answer is wrong")
    if problems:
        raise SystemExit(f"The audit failed: {'; '.join(problems)}.")
    print(f"The audit passed: each vendor holds one booking for each of {len(possible)} trips, and none for the rest.")


if __name__ == "__main__":
    asyncio.run(main())
