"""DBOS at its fastest: workflows called directly, with no queue.

Mode "transaction" gives our guarantee: an ORM write that commits with its checkpoint.
Mode "step" gives less: one raw statement outside the checkpoint, which a crash applies twice.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS, SQLAlchemyDatasource
from sqlalchemy import create_engine

from tests.benchmarks.trial import Trial, options, trial
from tests.benchmarks.workload import PAUSE, STEPS, libpq


def transaction_step(run: Trial, Order: type, concurrency: int) -> Callable[..., None]:
    database = SQLAlchemyDatasource.create(libpq(run.url), engine=create_engine(run.url, pool_size=concurrency))

    @database.transaction(isolation_level="READ COMMITTED")
    def step(message) -> None:
        session = database.sql_session()
        order = session.get(Order, message.order_id)
        if order is None:
            order = Order(**run.workload.new_order_fields(message))
            session.add(order)
        run.workload.take_step(order, message, lambda: session)

    return step


def plain_step(run: Trial, Order: type, concurrency: int) -> Callable[..., None]:
    engine = create_engine(run.url, pool_size=concurrency, isolation_level="AUTOCOMMIT")
    save = run.workload.SAVE.removesuffix(" RETURNING steps")

    @DBOS.step()
    def step(message) -> None:
        with engine.connect() as connection:
            connection.exec_driver_sql(save, run.workload.save_parameters(message)).close()

    return step


MODES = {"transaction": transaction_step, "step": plain_step}


def time_one(saga: Callable[[str], None], body: str) -> float:
    """A direct call, on this thread: it has no worker to wake."""
    time.sleep(PAUSE)
    started = time.perf_counter()
    saga(body)
    return time.perf_counter() - started


def main() -> None:
    parser = options(concurrency=8, modes=list(MODES))
    parser.add_argument("--latency", action="store_true", help="time single sagas")
    args = parser.parse_args()
    with trial(args) as run:
        Order = run.workload.map_order()
        run.create_tables()
        # A plain engine skips the ping that DBOS's own makes on each checkout.
        engine = create_engine(run.url, pool_size=args.concurrency + 4)
        database = {"system_database_url": libpq(run.url), "system_database_engine": engine}
        DBOS(config={"name": "bench", "log_level": "ERROR", **database})
        step = MODES[args.mode](run, Order, args.concurrency)

        @DBOS.workflow()
        def saga(body: str) -> None:
            message = run.workload.Step.model_validate_json(body)
            for _ in range(STEPS):
                step(message)

        DBOS.launch()
        bodies, latencies = run.workload.first_bodies(args.sagas), None
        if args.latency:
            latencies = [time_one(saga, body) for body in bodies]
        else:
            run.start()
            with ThreadPoolExecutor(args.concurrency) as pool:
                list(pool.map(saga, bodies))
            run.stop()
        run.report(f"dbos {args.mode}", latencies)
        DBOS.destroy()


if __name__ == "__main__":
    main()
