"""The baseline: inbox, outbox and a versioned state row, as a careful team writes them with the ORM."""

import uuid
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import BigInteger, Engine, Text, create_engine, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, declared_attr, mapped_column

from tests.benchmarks.integers import Integers
from tests.benchmarks.trial import options, trial


class Base(DeclarativeBase):
    pass


class Versioned:
    version: Mapped[int] = mapped_column()

    @declared_attr.directive
    def __mapper_args__(cls):
        return {"version_id_col": cls.version}


class Inbox(Base):
    __tablename__ = "inbox"
    message_id: Mapped[uuid.UUID] = mapped_column(primary_key=True)


class Outbox(Base):
    __tablename__ = "outbox"
    sequence: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    message_id: Mapped[uuid.UUID] = mapped_column(default=uuid.uuid4)
    body: Mapped[str] = mapped_column(Text)


def is_new(session: Session, message_id: uuid.UUID) -> bool:
    if session.bind.dialect.name == "mysql":
        return session.execute(insert(Inbox).values(message_id=message_id).prefix_with("IGNORE")).rowcount == 1
    admit = insert(Inbox).values(message_id=message_id).on_conflict_do_nothing()
    return session.scalar(admit.returning(Inbox.message_id)) is not None


def deliver_one(engine: Engine, workload: Integers, Order: type) -> bool:
    with Session(engine) as session, session.begin():
        row = session.scalar(select(Outbox).order_by(Outbox.sequence).limit(1).with_for_update(skip_locked=True))
        if row is None:
            return False
        if is_new(session, row.message_id):
            step = workload.Step.model_validate_json(row.body)
            order = session.get(Order, step.order_id)
            if order is None:
                order = Order(**workload.new_order_fields(step))
                session.add(order)
            if workload.take_step(order, step, lambda: session):
                session.add(Outbox(body=step.model_dump_json()))
        session.delete(row)
        return True


def main() -> None:
    args = options(concurrency=4).parse_args()
    with trial(args) as run:
        Order = run.workload.map_order(Versioned)
        run.create_tables()
        engine = create_engine(run.url, pool_size=args.concurrency, isolation_level="READ COMMITTED")
        Base.metadata.create_all(engine)
        with Session(engine) as session, session.begin():
            session.add_all(Outbox(body=body) for body in run.workload.first_bodies(args.sagas))

        def drain(_: int) -> None:
            while deliver_one(engine, run.workload, Order):
                pass

        run.start()
        with ThreadPoolExecutor(args.concurrency) as pool:
            list(pool.map(drain, range(args.concurrency)))
        run.stop()
        run.report("handwritten")
        engine.dispose()


if __name__ == "__main__":
    main()
