"""Sets both services up, places orders, and shows how far they have come."""

import asyncio

import click
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from examples.services import orders, warehouse


@click.group()
def main() -> None:
    pass


@main.command()
def setup() -> None:
    """Create both services' tables, topics and queues."""

    async def set_up_warehouse() -> None:
        await warehouse.app.create_tables()
        async with warehouse.app.engine.begin() as connection:
            await connection.run_sync(warehouse.Base.metadata.create_all)
        await warehouse.app.run_until_idle()
        await warehouse.app.close()

    asyncio.run(set_up_warehouse())
    orders.app.create_tables()
    orders.app.run_until_idle()


@main.command()
@click.argument("count", type=click.IntRange(min=1))
@click.option("--first", default=1, help="The first order's number.")
def place(count: int, first: int) -> None:
    """Place orders. Every fifth is for a country that the warehouse refuses."""
    with Session(orders.app.engine) as session, session.begin():
        for number in range(first, first + count):
            placed = orders.OrderPlaced(order_id=number, country="NL" if number % 5 else "AQ")
            orders.app.send(session, placed, id=f"order-{number}")


@main.command()
def show() -> None:
    """Count the sagas by status, and the warehouse's movements by kind."""

    async def show_movements() -> None:
        kind = warehouse.Movement.kind
        async with warehouse.app.engine.connect() as connection:
            for name, count in await connection.execute(select(kind, func.count()).group_by(kind).order_by(kind)):
                click.echo(f"warehouse: {count} {name}")
        await warehouse.app.close()

    status = orders.Order.saga_status
    with Session(orders.app.engine) as session:
        for name, count in session.execute(select(status, func.count()).group_by(status).order_by(status)):
            click.echo(f"orders: {count} {name}")
    asyncio.run(show_movements())


if __name__ == "__main__":
    main()
