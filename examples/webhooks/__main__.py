"""Plays the provider against the application, in this process and on a throwaway database."""

import asyncio
import json
import secrets

import httpx

from examples.webhooks.web import create_api, sign


async def main() -> None:
    secret = secrets.token_hex()
    api = create_api("sqlite://", secret)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://billing")
    async with api.router.lifespan_context(api), client, asyncio.timeout(60):

        async def pay(event_id: str, cents: int) -> None:
            body = json.dumps({"id": event_id, "type": "payment.succeeded", "invoice": "A-1", "cents": cents}).encode()
            answer = await client.post("/webhooks/payments", content=body, headers={"X-Signature": sign(secret, body)})
            print(f"webhook {event_id} for {cents} cents: {answer.status_code}")

        await pay("evt_1", 4000)
        answer = await client.put("/invoices/A-1", json={"cents": 10000})
        print(f"invoice A-1 for 10000 cents, after its first payment: {answer.status_code}")
        await asyncio.gather(pay("evt_1", 4000), pay("evt_1", 4000))
        await asyncio.gather(pay("evt_2", 6000), pay("evt_2", 6000))
        while not (invoice := (await client.get("/invoices/A-1")).json()).get("settled"):
            await asyncio.sleep(0.05)
        print(f"Five webhooks, two payments: {invoice}")


if __name__ == "__main__":
    asyncio.run(main())
