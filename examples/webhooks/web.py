"""The web application. A request only stores a message; the worker in the lifespan does the rest."""

import hmac
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, ValidationError
from sqlalchemy.ext.asyncio import AsyncSession

from examples.webhooks.billing import Invoice, InvoiceIssued, PaymentReceived, create_app
from relayer_sagas import MessageError

MAX_WEBHOOK_BYTES = 64 * 1024

Cents = Annotated[int, Field(gt=0, le=10**12)]


class NewInvoice(BaseModel):
    cents: Cents


class Event(BaseModel):
    """What every event of the provider's has."""

    id: str
    type: str


class PaymentEvent(Event):
    invoice: str
    cents: Cents


def sign(secret: str, body: bytes) -> str:
    return hmac.new(secret.encode(), body, "sha256").hexdigest()


def create_api(url: str, secret: str) -> FastAPI:
    app = create_app(url)

    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        try:
            await app.create_tables()
            async with app.worker():
                yield
        finally:
            await app.close()

    api = FastAPI(lifespan=lifespan)

    @api.exception_handler(MessageError)
    async def refuse(request: Request, error: MessageError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 422)

    @api.put("/invoices/{number}", status_code=202)
    async def issue_invoice(number: str, invoice: NewInvoice) -> None:
        async with AsyncSession(app.engine) as session, session.begin():
            app.send(session, InvoiceIssued(number=number, cents=invoice.cents))

    @api.get("/invoices/{number}")
    async def show_invoice(number: str) -> dict[str, int | bool]:
        invoice = await app.sagas.get(Invoice, number)
        if invoice is None:
            raise HTTPException(404, "There is no such invoice.")
        return {"cents_due": invoice.cents_due, "cents_paid": invoice.cents_paid, "settled": invoice.is_completed}

    @api.post("/webhooks/payments", status_code=202)
    async def receive_webhook(request: Request, x_signature: Annotated[str, Header()] = "") -> None:
        body = await _read(request)
        if not hmac.compare_digest(x_signature.encode(), sign(secret, body).encode()):
            raise HTTPException(401, "The signature does not match.")
        try:
            if Event.model_validate_json(body).type != "payment.succeeded":
                return
            event = PaymentEvent.model_validate_json(body)
        except ValidationError as error:
            raise HTTPException(422, error.errors(include_input=False, include_url=False)) from None
        # The provider's event id is the message's id, so a repeat is a duplicate. The answer comes after the commit:
        # if that fails, the provider sees an error and sends the event again.
        async with AsyncSession(app.engine) as session, session.begin():
            app.send(session, PaymentReceived(number=event.invoice, cents=event.cents), id=event.id, source="provider")

    return api


def from_environment() -> FastAPI:
    if not (secret := os.environ.get("WEBHOOKS_SECRET")):
        raise SystemExit("Set WEBHOOKS_SECRET to the key with which the provider signs its webhooks.")
    return create_api(os.environ.get("WEBHOOKS_URL", "sqlite:///webhooks.db"), secret)


async def _read(request: Request) -> bytes:
    """Anyone can call this endpoint, so the body is bounded before its signature is known."""
    body = b""
    async with aclosing(request.stream()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > MAX_WEBHOOK_BYTES:
                raise HTTPException(413, f"A webhook is at most {MAX_WEBHOOK_BYTES} bytes.")
    return body
