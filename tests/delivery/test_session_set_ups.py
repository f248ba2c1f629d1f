"""What an application sets on its sessions and connections applies as in a plain `Session`, and to one delivery."""

import psycopg
import pytest
import sqlalchemy
from sqlalchemy import JSON, create_engine, event
from sqlalchemy.ext.mutable import MutableList
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from relayer_sagas import Saga, SagaState
from tests.delivery.shop import Counting, Ping, Step, fail, open_shop
from tests.support.apps import SyncApp

sizes = pytest.mark.parametrize("size", [1, 16])


class Base(DeclarativeBase):
    pass


class Tags(MutableList):
    def add(self, tag):
        self.append(tag)


class Basket(SagaState, Base):
    __tablename__ = "baskets"
    __table_args__ = ({"schema": "shop"},)
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    tags: Mapped[list] = mapped_column(Tags.as_mutable(JSON), default=list)


class Line(Base):
    __tablename__ = "lines"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    data: Mapped[dict] = mapped_column(JSON)


class Baskets(Saga[Basket, Step]):
    def __init__(self, then=None):
        self.then = then

    def create(self, message, ctx):
        return Basket(id=message.order_id)

    def transition(self, basket, message, ctx):
        if self.then:
            self.then(basket, ctx)


@pytest.fixture
def engine(postgres_url):
    engine = create_engine(postgres_url)
    yield engine
    engine.dispose()


def fill(app, builder, *steps):
    builder.build()
    app.execute("CREATE SCHEMA shop; CREATE SCHEMA north")
    app.create_tables()
    app.execute("CREATE TABLE north.baskets (LIKE shop.baskets INCLUDING ALL)")
    app.post(*steps)
    app.run_until_idle()
    assert app.dead_letters.find() == []
    return [app.scalars(f"SELECT id FROM {schema}.baskets ORDER BY id") for schema in ("shop", "north")]


@sizes
def test_options_that_a_delivery_gives_its_connection_apply_to_it_alone(engine, size):
    def route(step, ctx, call_next):
        if step.name == "north":
            ctx.session.connection(execution_options={"schema_translate_map": {"shop": "north"}})
        call_next()

    app = SyncApp(engine)
    builder = app.consumer("baskets").use(route).saga(Baskets()).batch(size)
    assert fill(app, builder, Step(1, "north"), Step(2), Step(3, "north"), Step(4)) == [[2, 4], [1, 3]]


@sizes
def test_a_sessionmakers_execution_options_apply_to_states(engine, size):
    options = {"schema_translate_map": {"shop": "north"}}
    if sqlalchemy.__version__ < "2.1":  # its sessions take none
        maker = sessionmaker(engine.execution_options(**options))
    else:
        maker = sessionmaker(engine, execution_options=options)
    app = SyncApp(engine)
    served = SyncApp(maker)
    served.scalars, served.execute, served.create_tables = app.scalars, app.execute, app.create_tables
    app.consumer("baskets").saga(Baskets()).build()
    assert fill(served, served.consumer("baskets").saga(Baskets()).batch(size), Step(1), Step(2)) == [[], [1, 2]]


@sizes
def test_a_new_states_default_has_its_mutable_class(engine, size):
    app = SyncApp(engine)
    fill(app, app.consumer("baskets").saga(Baskets(lambda basket, ctx: basket.tags.add("a"))).batch(size), Step(1))
    assert app.scalars("SELECT tags FROM shop.baskets") == [["a"]]


def test_a_value_that_a_later_delivery_edits_is_stored_as_it_was(postgres_url):
    shared = {}

    def add_line(basket, ctx):
        shared["id"] = basket.id
        ctx.session.add(Line(id=basket.id, data=shared))

    app = SyncApp(engine := create_engine(postgres_url, connect_args={"cursor_factory": psycopg.ClientCursor}))
    fill(app, app.consumer("baskets").saga(Baskets(add_line)).batch(16), Step(1), Step(2), Step(3))
    assert app.scalars("SELECT data FROM lines ORDER BY id") == [{"id": 1}, {"id": 2}, {"id": 3}]
    engine.dispose()


def test_a_failed_attempt_tells_rollback_listeners_and_closes_the_applications_session(engine):
    seen = []

    class Closing(Session):
        def close(self):
            seen.append("close")
            super().close()

    maker = sessionmaker(engine, class_=Closing)
    event.listen(maker, "after_rollback", lambda session: seen.append("rollback"))
    app = SyncApp(maker)
    open_shop(app, app.consumer("pings").handler(fail).saga(Counting()).retry([]))
    app.post(Ping())
    app.run_until_idle()
    assert seen[:2] == ["rollback", "close"]
