"""The async counterparts of `tests.delivery.shop`."""

import asyncio

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncSession

from relayer_sagas import AsyncSaga
from tests.delivery.shop import OUTBOX, Base, Note, Order, Pong, Step


class Counting(AsyncSaga[Order, Step]):
    def __init__(self, then=None):
        self.then = then

    async def create(self, message, ctx):
        return Order(id=message.order_id)

    async def transition(self, state, message, ctx):
        state.count += 1
        if self.then:
            await self.then(state, message, ctx)


async def note_pong(pong: Pong, ctx):
    ctx.session.add(Note(text=pong.text))


async def open_shop(app, builder=None):
    pipeline = builder and builder.build()
    app.consumer("pongs").handler(note_pong).build()
    await app.create_tables()
    async with app.engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    return pipeline


async def post(app, *messages):
    async with AsyncSession(app.engine) as session, session.begin():
        for message in messages:
            app.send(session, message)


async def notes(app):
    async with app.engine.connect() as connection:
        return list(await connection.scalars(select(Note.text).order_by(Note.id)))


async def outbox(app):
    async with app.engine.connect() as connection:
        return list(await connection.execute(select(OUTBOX).order_by(OUTBOX.c.seq)))


async def until_idle(app):
    async with asyncio.timeout(30):
        while await outbox(app):
            await asyncio.sleep(0.02)
