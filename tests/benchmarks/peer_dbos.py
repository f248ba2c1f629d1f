"""DBOS at its fastest: workflows called directly, with no queue.

Mode "transaction" gives our guarantee: an ORM write that commits with its checkpoint.
Mode "step" gives less: one raw statement outside the checkpoint, which a crash applies twice.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS, SQLAlchemyDatasource
from sqlalchemy import URL, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tests.benchmarks.workload import PAUSE, STEPS, libpq, options, report, scratch_database

SAVE = "INSERT INTO orders VALUES (%s, 1) ON CONFLICT (id) DO UPDATE SET steps = orders.steps + 1"


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    steps: Mapped[int]


def transaction_step(url: URL, concurrency: int) -> Callable[[int], None]:
    database = SQLAlchemyDatasource.create(libpq(url), engine=create_engine(url, pool_size=concurrency))

    @database.transaction(isolation_level="READ COMMITTED")
    def step(order_id: int) -> None:
        session = database.sql_session()
        order = session.get(Order, order_id)
        if order is None:
            order = Order(id=order_id, steps=0)
            session.add(order)
        order.steps += 1

    return step


def plain_step(url: URL, concurrency: int) -> Callable[[int], None]:
    engine = create_engine(url, pool_size=concurrency, isolation_level="AUTOCOMMIT")

    @DBOS.step()
    def step(order_id: int) -> None:
        with engine.connect() as connection:
            connection.exec_driver_sql(SAVE, (order_id,))

    return step


MODES = {"transaction": transaction_step, "step": plain_step}


def time_one(saga: Callable[[int], None], order_id: int) -> float:
    """A direct call, on this thread: it has no worker to wake."""
    time.sleep(PAUSE)
    started = time.perf_counter()
    saga(order_id)
    return time.perf_counter() - started


def main() -> None:
    args = options(concurrency=8, modes=list(MODES))
    with scratch_database(args.url) as url:
        # A plain engine skips the ping that DBOS's own makes on each checkout.
        engine = create_engine(url, pool_size=args.concurrency + 4)
        Base.metadata.create_all(engine)
        database = {"system_database_url": libpq(url), "system_database_engine": engine}
        DBOS(config={"name": "bench", "log_level": "ERROR", **database})
        step = MODES[args.mode](url, args.concurrency)

        @DBOS.workflow()
        def saga(order_id: int) -> None:
            for _ in range(STEPS):
                step(order_id)

        DBOS.launch()
        if args.latency:
            seconds = [time_one(saga, order_id) for order_id in range(args.sagas)]
        else:
            started = time.perf_counter()
            with ThreadPoolExecutor(args.concurrency) as pool:
                list(pool.map(saga, range(args.sagas)))
            seconds = time.perf_counter() - started
        report(f"dbos {args.mode}", url, args.sagas, seconds)
        DBOS.destroy()


if __name__ == "__main__":
    main()
