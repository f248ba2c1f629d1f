"""The baseline: inbox, outbox and a versioned state row, as a careful team writes them with the ORM."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel
from sqlalchemy import BigInteger, Engine, create_engine, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tests.benchmarks.workload import STEPS, options, report, scratch_database


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    steps: Mapped[int]
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Inbox(Base):
    __tablename__ = "inbox"
    message_id: Mapped[uuid.UUID] = mapped_column(primary_key=True)


class Outbox(Base):
    __tablename__ = "outbox"
    sequence: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    message_id: Mapped[uuid.UUID] = mapped_column(default=uuid.uuid4)
    body: Mapped[str]


class Step(BaseModel):
    order_id: int


def deliver_one(engine: Engine) -> bool:
    with Session(engine) as session, session.begin():
        row = session.scalar(select(Outbox).order_by(Outbox.sequence).limit(1).with_for_update(skip_locked=True))
        if row is None:
            return False
        admit = insert(Inbox).values(message_id=row.message_id).on_conflict_do_nothing()
        if session.scalar(admit.returning(Inbox.message_id)):
            step = Step.model_validate_json(row.body)
            order = session.get(Order, step.order_id)
            if order is None:
                order = Order(id=step.order_id, steps=0)
                session.add(order)
            order.steps += 1
            if order.steps < STEPS:
                session.add(Outbox(body=Step(order_id=order.id).model_dump_json()))
        session.delete(row)
        return True


def drain(engine: Engine) -> None:
    while deliver_one(engine):
        pass


def main() -> None:
    args = options(concurrency=4)
    with scratch_database(args.url) as url:
        engine = create_engine(url, pool_size=args.concurrency)
        Base.metadata.create_all(engine)
        with Session(engine) as session, session.begin():
            session.add_all(Outbox(body=Step(order_id=n).model_dump_json()) for n in range(args.sagas))
        started = time.perf_counter()
        with ThreadPoolExecutor(args.concurrency) as pool:
            list(pool.map(drain, [engine] * args.concurrency))
        report("handwritten", url, args.sagas, time.perf_counter() - started)
        engine.dispose()


if __name__ == "__main__":
    main()
