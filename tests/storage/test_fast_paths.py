"""What a delivery does to save time must not show."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy
from pydantic import BaseModel
from sqlalchemy import JSON, DateTime, Numeric, String, TypeDecorator, event, func, inspect
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, reconstructor

from relayer_sagas import Envelope, Outcome, Saga, SagaState, SagaStatus, message
from tests.delivery.accounts import Account, Act, Ledger


class Base(DeclarativeBase):
    pass


class Reversed(TypeDecorator):
    impl = String
    cache_ok = True

    def process_bind_param(self, value, dialect):
        if value == "refuse":
            raise ValueError("not this one")
        return value[::-1]

    def process_result_value(self, value, dialect):
        return value[::-1]


class Encoded(TypeDecorator):
    impl = String
    cache_ok = True

    def bind_expression(self, value):
        return func.upper(value)

    def column_expression(self, column):
        return func.lower(column)


VALUES = {
    "word": "stressed",
    "quiet": "hush",
    "price": Decimal("0.10"),
    "ratio": 0.1,
    "extras": {"a": [1, None]},
    "token": UUID(int=7),
    "at": datetime(2030, 1, 2, tzinfo=UTC),
    "raw": b"\x00\xff",
}


class Columns(SagaState):
    id: Mapped[int] = mapped_column("the id, 100%", primary_key=True, autoincrement=False)
    word: Mapped[str]
    quiet: Mapped[str]
    price: Mapped[Decimal]
    ratio: Mapped[float] = mapped_column(Numeric(asdecimal=False))
    extras: Mapped[dict] = mapped_column(JSON)
    token: Mapped[UUID]
    at: Mapped[datetime] = mapped_column(DateTime(timezone=True))
    raw: Mapped[bytes]


class Plain(Columns, Base):
    __tablename__ = "plain"


class Converted(Columns, Base):
    __tablename__ = "converted"
    word: Mapped[str] = mapped_column(Reversed)  # never NULL, so its type need not read one
    quiet: Mapped[str] = mapped_column(Encoded)


class Rebuilt(Columns, Base):
    __tablename__ = "rebuilt"

    @reconstructor
    def on_load(self):
        self.loaded_word = self.word


class Defaulted(Columns, Base):
    __tablename__ = "defaulted"
    colour: Mapped[str | None] = mapped_column(server_default="red")


@message("touch", key="id")
class Touch(BaseModel):
    id: int = 1
    word: str | None = None
    colour: str | None = None


def serve(app, state, look):
    class Looking(Saga[state, Touch]):
        def create(self, touch, ctx):
            return state(id=touch.id, **VALUES)

        def transition(self, row, touch, ctx):
            look(row, ctx)
            row.word = touch.word or row.word
            row.colour = touch.colour

    pipeline = app.consumer("looking").saga(Looking()).retry([]).build()
    app.create_tables()
    return lambda **fields: pipeline.deliver(Envelope.of(Touch(**fields)))


each_driver = pytest.mark.parametrize(
    ("api", "driver"), [("sync", "psycopg"), ("async", "psycopg_async"), ("async", "asyncpg")]
)


@each_driver
@pytest.mark.parametrize("state", [Plain, Converted])
def test_a_state_comes_back_as_the_orm_would_load_it(postgres_apps, direct_postgres_url, driver, state):
    seen = []

    def look(row, ctx):
        values = {name: getattr(row, name) for name in VALUES}
        seen.append((values, row.saga_status, inspect(row).persistent, ctx.session.get(state, 1) is row))

    url = direct_postgres_url.replace("psycopg", driver)
    touch = serve(postgres_apps(url), state, look)
    assert [touch(), touch(word="drawer"), touch()] == [Outcome.APPLIED] * 3
    assert seen[1:] == [
        (VALUES, SagaStatus.ACTIVE, True, True),
        (VALUES | {"word": "drawer"}, SagaStatus.ACTIVE, True, True),
    ]
    assert type(seen[2][1]) is SagaStatus


@each_driver
def test_a_migration_of_a_columns_type_costs_a_running_application_nothing(postgres_apps, direct_postgres_url, driver):
    url = direct_postgres_url.replace("psycopg", driver)
    touch = serve(postgres_apps(url), Plain, lambda row, ctx: None)
    before = [touch() for _ in range(8)]  # by now the statements are prepared
    postgres_apps(url).execute("ALTER TABLE plain ALTER word TYPE varchar(40)")
    assert [*before, touch(), touch()] == [Outcome.APPLIED] * 10


def test_a_reconstructor_runs(postgres_app):
    seen = []
    touch = serve(postgres_app, Rebuilt, lambda row, ctx: seen.append(getattr(row, "loaded_word", None)))
    touch(), touch()
    assert seen == [None, "stressed"]


def test_a_new_state_gets_the_servers_defaults_and_its_listeners(postgres_app):
    touch, inserted = serve(postgres_app, Defaulted, lambda row, ctx: None), []
    touch(id=1)
    assert postgres_app.scalars("SELECT colour FROM defaulted") == ["red"]

    event.listen(Defaulted, "after_insert", lambda mapper, connection, row: inserted.append(row.id), once=True)
    touch(id=2, colour="blue")
    assert inserted == [2]


def test_a_new_state_that_breaks_another_unique_rule_fails_with_that_error(postgres_app):
    touch = serve(postgres_app, Plain, lambda row, ctx: None)
    postgres_app.execute("CREATE UNIQUE INDEX one_token ON plain (token)")
    assert [touch(id=1), touch(id=2)] == [Outcome.APPLIED, Outcome.DEAD_LETTERED]
    assert "one_token" in postgres_app.dead_letters.find()[0].error


def test_a_value_that_its_type_refuses_fails_only_that_delivery(postgres_app):
    touch = serve(postgres_app, Converted, lambda row, ctx: None)
    outcomes = [touch(), touch(word="refuse"), touch(word="fine")]
    assert outcomes == [Outcome.APPLIED, Outcome.DEAD_LETTERED, Outcome.APPLIED]
    assert "not this one" in postgres_app.dead_letters.find()[0].error


@pytest.mark.parametrize("name", ["before_cursor_execute", "do_execute"])
def test_a_listener_added_at_any_time_sees_every_statement(postgres_app, name):
    touch, statements = serve(postgres_app, Plain, lambda row, ctx: None), []
    touch(), touch()
    engine = getattr(postgres_app.engine, "sync_engine", postgres_app.engine)
    event.listen(engine, name, lambda **call: statements.append(call["statement"]), named=True)
    touch(word="again")
    assert [("relayer_inbox" in each, "UPDATE plain" in each) for each in statements] == [(True, False), (False, True)]


def test_a_saga_that_keeps_conflicting_is_locked_first_until_it_cools(postgres_app):
    is_locked = []

    class Contended(Ledger):
        def transition(self, account, act, ctx):
            is_locked.append(not postgres_app.scalars("SELECT id FROM accounts FOR UPDATE SKIP LOCKED"))
            if act.do == "race" and not is_locked[-1]:
                postgres_app.execute("UPDATE accounts SET saga_version = saga_version + 1")
            account.total += 1

    ledger = postgres_app.consumer("ledger").saga(Contended()).build()
    postgres_app.create_tables()

    def attempts(do):
        is_locked.clear()
        assert ledger.deliver(Envelope.of(Act(account=1, do=do))) is Outcome.APPLIED
        return list(is_locked)

    attempts("add")
    assert [attempts("race") for _ in range(6)] == [[False, True]] * 5 + [[True]]
    assert [attempts("add") for _ in range(40)][-1] == [False]
    assert postgres_app.sagas.get(Account, 1).total == 47


@pytest.mark.parametrize(
    ("setting", "version", "orm_calls"),
    [("1", "2.1.0", []), ("0", "2.1.0", ["load", "flush"]), ("1", "2.2.0", ["load", "flush"])],
    ids=["on", "turned off", "untested SQLAlchemy"],
)
def test_the_orm_does_the_work_when_the_fast_paths_are_off(postgres_apps, monkeypatch, setting, version, orm_calls):
    monkeypatch.setenv("RELAYER_FAST_PATHS", setting)
    monkeypatch.setattr(sqlalchemy, "__version__", version)
    app, calls = postgres_apps(), []
    touch = serve(app, Plain, lambda row, ctx: None)
    touch()
    # Not listeners, which would turn them off too.
    for name, method in {"load": "_execute_internal", "flush": "_flush"}.items():
        real = getattr(Session, method)
        monkeypatch.setattr(Session, method, lambda *a, name=name, real=real, **k: calls.append(name) or real(*a, **k))
    touch(word="again")
    assert calls == orm_calls
    assert app.sagas.get(Plain, 1).word == "again"
