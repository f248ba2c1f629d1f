import asyncio
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, func, select, text
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from relayer_sagas import ConfigurationError, Envelope, Outcome, Relayer, Saga, SagaNotFoundError, XminSagaState
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.testing import Harness, HarnessError, explore
from tests.support.internals import database_of
from tests.support.postgres import connect, with_parts
from tests.testing.shop import (
    CARD,
    NOWHERE,
    PATIENCE,
    ChargeCard,
    Note,
    Order,
    OrderPlaced,
    PaymentCaptured,
    PaymentOverdue,
    Ping,
    Pong,
    ReleaseStock,
    ReserveStock,
    StockReserved,
    app_of,
    async_shop,
    notes,
    paid_or_undone,
    shop,
)

SECOND = timedelta(seconds=1)


def time_out(app, url=None):
    with Harness(app, url) as h:
        h.stub(ChargeCard, lambda command: None)
        h.send(OrderPlaced())
        h.advance(PATIENCE - SECOND)
        assert (h.state(Order, 7).saga_status, h.pending()) == ("active", [PaymentOverdue()])
        h.advance(SECOND)
        assert h.state(Order, 7).saga_status == "rejected"
        assert h.sent() == [OrderPlaced(), ReserveStock(), StockReserved(), ChargeCard(), ReleaseStock()]
        assert [entry.message for entry in h.history(Order, 7)] == [OrderPlaced(), StockReserved(), PaymentOverdue()]
        assert (notes(h), h.dead_letters(), h.state(Order, 8)) == (["reserved 7"], [], None)


@pytest.mark.parametrize("make", [shop, async_shop])
def test_a_timeout_fires_when_the_clock_reaches_it_and_each_harness_starts_empty(make):
    app, threads = make(), set(threading.enumerate())
    time_out(app)
    time_out(app)
    assert not [each for each in set(threading.enumerate()) - threads if each.name == "relayer-harness"]


def test_the_same_plain_calls_work_inside_an_async_test():
    async def reply(command):
        await asyncio.sleep(0)
        return PaymentCaptured(command.id)

    async def test():
        app = async_shop()
        time_out(app)
        with Harness(app) as h:
            h.stub(ChargeCard, reply)
            async with AsyncSession(app.engine) as session, session.begin():
                app.send(session, OrderPlaced(1))
            await app.run_until_idle()
            h.send(OrderPlaced(2))
            assert h.state(Order, 1).is_completed and (await app.sagas.get(Order, 2)).is_completed

        async def check(h):
            paid_or_undone(h)
            seen.add((await app.sagas.get(Order, 7)).saga_status)

        seen = set()
        assert explore(app, start=[OrderPlaced()], check=check, replies=CARD).exhaustive
        assert seen == {"completed", "rejected"}

    asyncio.run(test())


def test_the_application_is_left_exactly_as_it_was(sqlite_url):
    app = shop(configure=lambda consumer: consumer.retry(delays=[SECOND], jitter=0.5), bind=sqlite_url)
    app.create_tables()

    def picture():
        wiring = wiring_of(app)
        parts = [app, wiring, wiring.environment.router, wiring.catalog, wiring.registry]
        parts += wiring.registry.consumers.values()
        copies = [{k: v.copy() if type(v) in (dict, list) else v for k, v in vars(part).items()} for part in parts]
        return copies, dict(vars(Order)), app.engine

    def spy(event: OrderPlaced, ctx):
        seen.append(event)

    seen = []
    explore(app, start=[OrderPlaced()], replies=CARD)  # SQLAlchemy adds to a class on its first use
    before = picture()
    with pytest.raises(ZeroDivisionError), Harness(app) as h:
        throwaway = Path(app.engine.url.database)
        app.consumer("spy").handler(spy).build()
        h.stub(ReserveStock)
        h.conflict(OrderPlaced)
        h.send(OrderPlaced())
        raise ZeroDivisionError
    explore(app, start=[OrderPlaced()], replies=CARD)
    assert (picture(), seen) == (before, [OrderPlaced()])
    assert not throwaway.parent.exists()
    assert app.sagas.get(Order, 7) is None
    app.close()


def test_a_session_class_keeps_its_behaviour_but_not_its_engine():
    real = create_engine(NOWHERE.replace("postgresql", "postgresql+psycopg"))

    class Routing(Session):
        def get_bind(self, *args, **kwargs):
            return real

    def note(event: Ping, ctx):
        ctx.session.add(Note(text=f"{isinstance(ctx.session, Routing)} {ctx.session.info['who']}"))

    app = Relayer(sessionmaker(real, class_=Routing, info={"who": "me"}))
    app.consumer("notes").handler(note).build()
    with Harness(app, metadata=Note.metadata) as h:
        h.send(Ping())
        assert notes(h) == ["True me"]


def test_a_stub_replaces_every_consumer_even_of_a_message_that_is_already_waiting():
    def audit(command: ReserveStock, ctx):
        raise AssertionError

    app = shop()
    app.consumer("audit").handler(audit).build()
    with Harness(app) as h:
        h.send(ReserveStock(1), after=SECOND)
        h.stub(ReserveStock, lambda command: [ReleaseStock(command.id), ChargeCard(command.id)])
        h.send(ReserveStock(2), tenant="acme")
        h.advance(SECOND)
        assert h.sent(ReleaseStock | ChargeCard) == [ReleaseStock(2), ChargeCard(2), ReleaseStock(1), ChargeCard(1)]
        assert [envelope.tenant for envelope in h.envelopes(ChargeCard)] == ["acme", None]
        assert notes(h) == []


def test_routes_and_sources_reach_no_broker():
    from relayer_sagas.transports.rabbitmq import RabbitMQ
    from tests.support.processes import free_port

    broker = RabbitMQ(f"amqp://127.0.0.1:{free_port()}/")
    app = shop(configure=lambda consumer: consumer.source(broker.queue("checkout")))
    app.route(ChargeCard, broker.topic("payments"))
    with Harness(app) as h:
        h.send(Envelope.of(OrderPlaced(), id="event-1"))
        assert app.run_until_idle() == 0
        assert (h.sent(ChargeCard), h.pending()) == ([ChargeCard()], [PaymentOverdue()])


def test_messages_are_delivered_in_the_order_of_sending_and_timers_at_their_own_time():
    def log(event: Ping | Pong, ctx):
        seen.append((event.id, (ctx.now - start).total_seconds()))

    app, seen, start = Relayer(NOWHERE), [], datetime(2030, 1, 1, tzinfo=UTC)
    app.consumer("log").handler(log).build()
    with Harness(app, now=start) as h:
        h.send(Ping(1), after=9 * SECOND)
        h.send(Ping(2), at=start + 3 * SECOND)
        h.send(Pong(3), run=False)
        h.send(Ping(4))
        assert h.advance(60 * SECOND) == 2
        assert (seen, h.now) == ([(3, 0), (4, 0), (2, 3), (1, 9)], start + 60 * SECOND)


def fail(self, order, message, ctx):
    ctx.send(ReleaseStock())
    raise KeyError("boom")


def test_a_handlers_exception_is_raised_in_the_test():
    app = app_of(fail)
    with Harness(app) as h:
        with pytest.raises(KeyError, match="boom"):
            h.send(OrderPlaced())
        h.send(OrderPlaced(8), run=False)
        with pytest.raises(KeyError, match="boom"):
            app.run_until_idle()


def test_the_clock_drives_retries_without_jitter_to_a_dead_letter():
    app = app_of(fail, lambda consumer: consumer.retry(delays=[10 * SECOND, 60 * SECOND], jitter=1))
    with Harness(app, raise_errors=False) as h:
        h.send(OrderPlaced())
        assert [h.advance(n * SECOND) for n in (9.999, 0.001, 59.999, 0.001)] == [0, 1, 0, 1]
        [letter] = h.dead_letters()
        assert (letter.attempts, letter.error_type, h.sent(ReleaseStock)) == (3, "KeyError", [])


def test_the_clock_drives_held_messages():
    with Harness(shop(configure=lambda consumer: consumer.hold_early(5 * SECOND))) as h:
        h.send(PaymentCaptured(1))
        h.send(PaymentCaptured(2))
        h.send(OrderPlaced(1))
        assert h.state(Order, 1).is_completed
        h.advance(4.999 * SECOND)
        assert (h.pending(), h.dead_letters()) == ([PaymentCaptured(2)], [])
        with pytest.raises(SagaNotFoundError, match="key '2'"):
            h.advance(0.001 * SECOND)
        assert [letter.error_type for letter in h.dead_letters()] == ["SagaNotFoundError"]


def test_an_ordered_consumer_waits_behind_a_retry():
    with Harness(shop(configure=lambda consumer: consumer.ordered())) as h:
        h.fail_before_commit(OrderPlaced)
        h.send(OrderPlaced())
        h.send(PaymentCaptured())
        assert h.pending() == [OrderPlaced(), PaymentCaptured()]
        h.advance(SECOND)
        assert h.state(Order, 7).is_completed


@pytest.mark.parametrize("make", [shop, async_shop])
def test_faults_leave_each_effect_applied_once(make):
    with Harness(make()) as h:
        h.conflict(OrderPlaced, times=2)
        h.fail_before_commit(ReserveStock, consumer="warehouse")
        h.send(OrderPlaced())
        assert (h.sent(ReserveStock), h.sent(StockReserved), notes(h)) == ([ReserveStock()], [], [])
        h.advance(SECOND)
        assert h.redeliver(ReserveStock) == [Outcome.DUPLICATE]
        assert (h.sent(StockReserved), notes(h)) == ([StockReserved()], ["reserved 7"])


def test_a_conflict_reruns_the_code_and_spends_no_attempt():
    attempts = []
    with Harness(app_of(lambda self, order, message, ctx: attempts.append(ctx.attempt))) as h:
        h.conflict(OrderPlaced)
        h.send(OrderPlaced())
        assert (attempts, h.state(Order, 7).saga_version) == ([1, 1], 1)


def test_a_fault_that_never_strikes_fails_the_test():
    with pytest.raises(HarnessError, match="fault for Ping was still waiting"), Harness(shop()) as h:
        h.conflict(Ping)


def test_a_saga_that_sends_to_itself_forever_meets_a_budget():
    app = app_of(lambda self, order, message, ctx: ctx.send(Ping()))
    with Harness(app, max_deliveries=20) as h, pytest.raises(HarnessError, match=r"19 of shop\.Ping.*forever"):
        h.send(OrderPlaced())


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda h: h.stub(ChargeCard, PaymentCaptured()), "A stub is a function"),
        (lambda h: h.advance(5), "must be a timedelta"),
        (lambda h: h.advance(-SECOND), "zero or more"),
        (lambda h: h.redeliver(Ping), "No Ping has been sent"),
        (lambda h: h.conflict(Ping, consumer="chekout"), "There are: checkout, warehouse"),
        (lambda h: h.send(Envelope("1", "unknown", b"")), "No consumer or stub knows"),
        (lambda h: Harness(h.app).__enter__(), "already in a harness"),
        (lambda h: Harness(h.app).sent(), "not open"),
        (lambda h: Harness(h.app, now=datetime.fromisoformat("2030-01-01")), "time zone"),
        (lambda h: (h.stub(Ping, h.send), h.send(Ping())), "cannot drive the harness"),
    ],
)
def test_misuse_names_the_fix(misuse, complaint):
    with Harness(shop()) as h, pytest.raises(HarnessError, match=complaint):
        misuse(h)


def test_tables_that_sqlite_cannot_hold_ask_for_a_url_and_leave_the_application_alone():
    app, metadata = shop(), MetaData()
    database = database_of(app)
    Table("events", metadata, Column("counts", ARRAY(Integer)))
    with pytest.raises(ConfigurationError, match='Pass url="postgresql'), Harness(app, metadata=metadata):
        pass
    assert database_of(app) is database


def test_a_table_in_a_schema_works_on_sqlite():
    table = Table("invoices", MetaData(schema="billing"), Column("id", Integer))
    with Harness(shop(), metadata=table.metadata) as h, h.session() as session:
        assert session.scalar(select(func.count()).select_from(table)) == 0


class XminBase(DeclarativeBase):
    pass


class Tally(XminSagaState, XminBase):
    __tablename__ = "tallies"
    __table_args__ = ({"schema": "billing"},)
    id: Mapped[int] = mapped_column(primary_key=True)
    seen: Mapped[str] = mapped_column(default="")


class Tallying(Saga[Tally, Ping | Pong]):
    def create(self, message, ctx):
        return Tally(id=message.id)

    def transition(self, tally, message, ctx):
        tally.seen += type(message).__name__
        assert ctx.session.scalar(text("SELECT count(*) FROM billing.tallies WHERE id = 99")) == 0


def tallies():
    app = Relayer(NOWHERE, schema="messaging")
    app.consumer("tally").saga(Tallying()).build()
    return app


def test_an_xmin_state_asks_for_a_url():
    with pytest.raises(ConfigurationError, match=r"Tally is an XminSagaState.*url="), Harness(tallies()):
        pass


@pytest.mark.direct_connection
def test_on_postgresql_the_kit_has_a_database_of_its_own_and_drops_it(postgres_url):
    def check(h):
        seen.add((h.state(Tally, 7).seen, h.app.engine.url.database))

    seen = set()
    with connect(postgres_url) as connection:
        connection.execute("CREATE SCHEMA billing; CREATE TABLE billing.tallies AS SELECT 99 AS id")
        assert explore(tallies(), [Ping(), Pong()], check, url=postgres_url, allow_active=True).exhaustive
        assert sorted(order for order, _ in seen) == ["PingPong", "PongPing"]
        assert connection.execute("SELECT * FROM billing.tallies").fetchall() == [(99,)]
        assert not connection.execute("SELECT 1 FROM pg_tables WHERE tablename LIKE 'relayer%'").fetchall()
        assert not connection.execute("SELECT 1 FROM pg_database WHERE datname = %s", [seen.pop()[1]]).fetchall()


@pytest.mark.direct_connection
@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_an_async_application_is_explored_on_postgresql_from_an_async_test(postgres_url, driver):
    async def check(h):
        paid_or_undone(h)
        assert notes(h) == ["reserved 7"]
        seen.add((await h.app.sagas.get(Order, 7)).saga_status)

    async def test():
        return explore(async_shop(), [OrderPlaced()], check, CARD, url=url)

    seen, url = set(), with_parts(postgres_url, drivername=f"postgresql+{driver}")
    report = asyncio.run(test())
    assert report.exhaustive and seen == {"completed", "rejected"}, report


def test_what_was_taken_from_the_application_before_a_harness_follows_it_in_and_out(sqlite_url):
    app, seen = Relayer(sqlite_url), []

    def note(event: OrderPlaced, ctx):
        seen.append(ctx.session.bind.url)
        ctx.dead_letter("noted")

    pipeline, letters = app.consumer("notes").handler(note).build(), app.dead_letters
    app.create_tables()
    with Harness(app):
        pipeline.deliver(Envelope.of(OrderPlaced()))
        inner = app.consumer("inner").handler(note).build()
        assert (len(letters.find()), seen) == (1, [app.engine.url])
    assert letters.find() == []
    pipeline.deliver(Envelope.of(OrderPlaced()))
    assert seen[1] == app.engine.url != seen[0]
    with pytest.raises(ConfigurationError, match="built inside a harness"):
        inner.deliver(Envelope.of(OrderPlaced()))
    app.close()
