"""Two deliveries at once: every way to lose an update is found, and no way to prevent one raises an alarm."""

from dataclasses import dataclass

import pytest
from sqlalchemy import JSON, ForeignKey, delete, func, select, text, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from relayer_sagas import AsyncRelayer, Relayer, Saga, SagaDocument, SagaHook, SagaState, current_saga, message
from relayer_sagas.testing import explore, replay
from tests.testing.shop import NOWHERE
from tests.testing.twins import found_and_mended

pytestmark = [pytest.mark.direct_connection, pytest.mark.not_on_mysql("no explorer")]


class Base(DeclarativeBase):
    pass


class Depot(Base):
    __tablename__ = "depots"
    id: Mapped[int] = mapped_column(primary_key=True)


class Stock(Base):
    __tablename__ = "stock"
    sku: Mapped[str] = mapped_column(primary_key=True)
    left: Mapped[int]
    buyers: Mapped[list[int]] = mapped_column(JSON, default=list)


class VersionedStock(Base):
    __tablename__ = "versioned_stock"
    sku: Mapped[str] = mapped_column(primary_key=True)
    left: Mapped[int]
    version: Mapped[int] = mapped_column()
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Sale(SagaState, Base):
    __tablename__ = "sales"
    id: Mapped[int] = mapped_column(primary_key=True)
    sku: Mapped[str] = mapped_column(ForeignKey("stock.sku"), default="mug")
    note: Mapped[str] = mapped_column(default="")
    stock: Mapped[Stock] = relationship()


@message("stock.buy", key="id")
@dataclass
class Buy:
    id: int


def stock_up(h):
    with h.session() as session:
        session.add_all([Depot(id=1), Depot(id=2), Stock(sku="mug", left=5), VersionedStock(sku="mug", left=5)])


def two_are_gone(h):
    with h.session() as session:
        assert session.get(Stock, "mug").left + session.get(VersionedStock, "mug").left == 8, "an update was lost"


BUYING = {"start": [Buy(1), Buy(2)], "setup": stock_up, "check": two_are_gone, "metadata": Base.metadata}


def handling(take, configure=lambda consumer: consumer):
    def buy(command: Buy, ctx):
        take(ctx.session, command.id)

    app = Relayer(NOWHERE)
    configure(app.consumer("stock").handler(buy)).build()
    return app


def unlocked(session, id):
    session.get(Stock, "mug").left -= 1


def locked(session, id):
    session.get(Stock, "mug", with_for_update=True).left -= 1


def locked_too_late(session, id):
    stock = session.get(Stock, "mug")
    session.execute(select(Stock).with_for_update()).all()  # which leaves the loaded object as it was
    stock.left -= 1


def refreshed_under_a_lock(session, id):
    session.refresh(stock := session.get(Stock, "mug"), with_for_update=True)
    stock.left -= 1


def in_plain_sql(session, id):
    left = session.connection().scalar(text('SELECT "left" FROM stock'))
    session.execute(text('UPDATE stock SET "left" = :left'), {"left": left - 1})


def in_one_statement(session, id):
    if session.get(Stock, "mug").left:
        session.execute(update(Stock).values(left=Stock.left - 1))


def compared_and_set(session, id):
    while True:
        left = session.scalar(select(Stock.left))
        if session.execute(update(Stock).where(Stock.left == left).values(left=left - 1)).rowcount:
            return


def versioned(session, id):
    session.get(VersionedStock, "mug").left -= 1


def under_each_ones_own_lock(session, id):
    session.get(Depot, id, with_for_update=True)
    unlocked(session, id)


def under_one_lock(session, id):
    session.get(Depot, 1, with_for_update=True)
    unlocked(session, id)


def under_an_idle_update(session, id):
    session.execute(update(Depot).where(Depot.id == 1).values(id=1))
    unlocked(session, id)


def under_a_shared_lock(session, id):
    session.get(Depot, 1, with_for_update={"read": True})
    unlocked(session, id)


def after_deleting_nothing(session, id):
    session.execute(delete(Depot).where(Depot.id == 100))
    unlocked(session, id)


def after_adding_another(session, id):
    session.add(Stock(sku=f"cup {id}", left=0))
    session.flush()
    unlocked(session, id)


TWINS = [
    (under_a_shared_lock, under_one_lock),
    (after_deleting_nothing, locked),
    (after_adding_another, locked),
    (unlocked, locked),
    (locked_too_late, refreshed_under_a_lock),
    (in_plain_sql, in_one_statement),
    (in_plain_sql, compared_and_set),
    (unlocked, versioned),
    (under_each_ones_own_lock, under_one_lock),
    (unlocked, under_an_idle_update),
]


@pytest.mark.parametrize(("flawed", "mended"), TWINS)
def test_a_lost_update_is_found_and_each_cure_passes(flawed, mended):
    report = found_and_mended(handling(flawed), handling(mended), {"overlap": True}, **BUYING)
    assert report.steps == ["Buy overlaps Buy #2"]
    replay(handling(mended), report.steps, **BUYING, overlap=True)


def test_the_trace_names_both_deliveries_and_the_table():
    assert explore(handling(unlocked), **BUYING, overlap=True).trace == [
        "stock gets Buy(id=1). At the same time, and committing first, after that one has read stock: "
        "stock gets Buy(id=2)"
    ]


def test_two_equal_messages_overlap_too():
    report = explore(handling(unlocked), **BUYING | {"start": [Buy(1), Buy(1)]}, overlap=True)
    assert report.steps == ["Buy overlaps Buy #2"]


@pytest.mark.parametrize(
    ("configure", "start", "passes"),
    [
        (lambda consumer: consumer.concurrency_limit(1), [Buy(1), Buy(2)], True),
        (lambda consumer: consumer.concurrency_limit(2), [Buy(1), Buy(2)], False),
        (lambda consumer: consumer.ordered(), [Buy(1), Buy(1)], True),
        (lambda consumer: consumer.ordered(), [Buy(1), Buy(2)], False),
    ],
)
def test_only_what_workers_would_run_at_once_overlaps(configure, start, passes):
    assert explore(handling(unlocked, configure), **BUYING | {"start": start}, overlap=True).ok is passes


def test_an_advisory_lock_keeps_the_other_out(postgres_url):
    def take(session, id):
        session.execute(select(func.pg_advisory_xact_lock(1)))
        unlocked(session, id)

    found_and_mended(handling(unlocked), handling(take), {"overlap": True}, **BUYING, url=postgres_url)


def test_counting_and_then_inserting_sells_one_too_many():
    def take(session, id, *, locks=False):
        if locks:
            session.get(Stock, "mug", with_for_update=True)
        if session.scalar(select(func.count()).select_from(Depot)) < 3:
            session.add(Depot(id=10 + id))

    def at_most_three(h):
        with h.session() as session:
            assert session.query(Depot).count() == 3

    twins = handling(take), handling(lambda session, id: take(session, id, locks=True))
    found_and_mended(*twins, {"overlap": True}, **BUYING | {"check": at_most_three})


def selling(take, configure=lambda consumer: consumer):
    class Selling(Saga[Sale, Buy]):
        def create(self, message, ctx):
            return Sale(id=message.id)

        def transition(self, sale, message, ctx):
            sale.note += "."  # which the next query flushes
            take(sale, ctx)

    app = Relayer(NOWHERE)
    configure(app.consumer("sales").saga(Selling())).build()
    return app


def with_sales(h):
    stock_up(h)
    for id in (1, 2):
        h.given(Sale(id=id))


def through_the_relationship(sale, ctx):
    sale.stock.left -= 1


@pytest.mark.parametrize("setup", [stock_up, with_sales], ids=["new", "stored"])
@pytest.mark.parametrize(
    "configure", [lambda each: each, lambda each: each.locking("pessimistic")], ids=["", "pessimistic"]
)
def test_two_sagas_lose_an_update_though_each_writes_its_own_state_first(url, setup, configure):
    flawed, mended = (selling(lambda sale, ctx, f=each: f(ctx.session, 0), configure) for each in (unlocked, locked))
    found_and_mended(flawed, mended, {"overlap": True}, **BUYING | {"setup": setup}, allow_active=True, url=url)


def test_a_row_that_is_reached_through_the_state_is_lost_too_but_not_by_one_saga():
    app, arguments = selling(through_the_relationship), {"setup": with_sales, "allow_active": True, "overlap": True}
    assert not explore(app, **BUYING | arguments).ok
    assert explore(app, **BUYING | arguments | {"start": [Buy(1), Buy(1)]}).exhaustive


def test_async_handlers_overlap(url):
    def handling_async(take):
        async def buy(command: Buy, ctx):
            await ctx.session.run_sync(take, command.id)

        app = AsyncRelayer(NOWHERE)
        app.consumer("stock").handler(buy).build()
        return app

    found_and_mended(handling_async(unlocked), handling_async(locked), {"overlap": True}, **BUYING, url=url)


def test_a_flaw_that_needs_no_overlap_is_shown_without_one():
    def never(h):
        raise AssertionError

    assert explore(handling(unlocked), **BUYING | {"check": never}, overlap=True).steps == ["Buy", "Buy"]


def test_a_handlers_own_sessions_overlap():
    def outside(take):
        def buy(command: Buy, ctx):
            with Session(app.engine) as session:
                session.add(Depot(id=10 + command.id))
                session.commit()
                take(session, command.id)
                session.commit()

        app = Relayer(NOWHERE)
        app.consumer("stock").handler(buy, transaction=False).build()
        return app

    found_and_mended(outside(unlocked), outside(locked), {"overlap": True}, **BUYING)


class Cart(SagaDocument, name="overlapping cart"):
    count: int = 0


def test_one_saga_keeps_its_deliveries_apart_only_if_they_change_it():
    def hooked(added):
        def buy(command: Buy, ctx):
            if added:
                current_saga(Cart).state.count += added
            unlocked(ctx.session, 1)

        app = Relayer(NOWHERE)
        app.consumer("carts").handler(buy).hook(SagaHook(Cart, Buy)).build()
        return app

    setup = lambda h: (stock_up(h), h.given(Cart(), key=1))  # noqa: E731
    arguments = BUYING | {"start": [Buy(1), Buy(1)], "setup": setup, "allow_active": True}
    report = found_and_mended(hooked(0), hooked(1), {"overlap": True}, **arguments)
    replay(hooked(1), report.steps, **arguments)
