"""The shapes that a state class and its key may have."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID, uuid4

import pytest
from sqlalchemy import ARRAY, CHAR, ForeignKey, Integer, String, Text, Uuid, event, func
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

from relayer_sagas import Outcome, Saga, SagaState, XminSagaState, message
from tests.delivery.shop import Ping, Step, dead_letter, deliver, once
from tests.support.apps import Apps, blocking


class Base(DeclarativeBase):
    pass


class DataclassBase(MappedAsDataclass, DeclarativeBase):
    pass


class PostgresBase(DeclarativeBase):
    pass


class WithMapperArguments(SagaState, Base):
    __tablename__ = "with_mapper_arguments"
    __mapper_args__ = {"eager_defaults": False}  # noqa: RUF012
    id: Mapped[int] = mapped_column("order_number", primary_key=True)
    count: Mapped[int] = mapped_column(default=0)


class AsDataclass(SagaState, DataclassBase):
    __tablename__ = "as_dataclass"
    id: Mapped[int] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)


class Parent(SagaState, Base):
    __tablename__ = "parents"
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "parent"}  # noqa: RUF012
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]


class Joined(Parent):
    __tablename__ = "joined"
    __mapper_args__ = {"polymorphic_identity": "joined"}  # noqa: RUF012
    id: Mapped[int] = mapped_column(ForeignKey("parents.id"), primary_key=True)
    count: Mapped[int] = mapped_column(default=0)


class SingleTable(Parent):
    __mapper_args__ = {"polymorphic_identity": "single"}  # noqa: RUF012
    count: Mapped[int] = mapped_column("single_count", default=0, nullable=True)


class Seat(SagaState, Base):
    __tablename__ = "seats"
    show: Mapped[str] = mapped_column(String(255), primary_key=True)
    row: Mapped[str] = mapped_column(String(255), primary_key=True)
    count: Mapped[int] = mapped_column(default=0)


class Named(SagaState, Base):
    __tablename__ = "named"
    id: Mapped[str] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)


class Padded(SagaState, Base):
    __tablename__ = "padded"
    id: Mapped[str] = mapped_column(CHAR(8), primary_key=True)
    count: Mapped[int] = mapped_column(default=0)


class Unique(SagaState, Base):
    __tablename__ = "uniques"
    id: Mapped[UUID] = mapped_column(Uuid, primary_key=True, default=uuid4)
    count: Mapped[int] = mapped_column(default=0)


class Plain(SagaState, Base):
    __tablename__ = "plain"
    id: Mapped[int] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)


class Stamped(SagaState, Base):
    __tablename__ = "stamped"
    id: Mapped[int] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)
    changed_at: Mapped[datetime | None] = mapped_column(onupdate=func.now())


class Listened(SagaState, Base):
    __tablename__ = "listened"
    id: Mapped[int] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)
    doubled: Mapped[int | None]


@event.listens_for(Listened, "before_update")
def double(mapper, connection, state):
    state.doubled = state.count * 2


class Watched(XminSagaState, PostgresBase):
    __tablename__ = "watched"
    id: Mapped[int] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)
    tags: Mapped[list[str]] = mapped_column(ARRAY(Text), default=list)


@message("seats.booked", key=("show", "row"))
@dataclass
class Booked:
    show: str
    row: str


@message("named.called", key="name")
@dataclass
class Called:
    name: str


def counting(state, messages=Step, new=None, then=None):
    class Counting(Saga[state, messages]):
        def create(self, message, ctx):
            return new(message) if new else state(id=message.order_id)

        def transition(self, state, message, ctx):
            state.count += 1
            if then:
                then(state, ctx)

    return Counting()


def serve(app, saga):
    pipeline = app.consumer("sagas").saga(saga).retry([]).build()
    app.create_tables()
    return pipeline


@pytest.mark.parametrize("state", [WithMapperArguments, AsDataclass, Joined, SingleTable])
def test_each_way_to_declare_a_state_is_versioned(app, state):
    pipeline = serve(app, counting(state))
    assert [deliver(pipeline, Step(0)) for _ in range(2)] == [Outcome.APPLIED] * 2
    found = app.sagas.get(state, 0)
    assert (found.count, found.saga_version) == (2, 2)


@pytest.mark.parametrize(
    "state",
    [
        WithMapperArguments,
        AsDataclass,
        Joined,
        SingleTable,
        pytest.param(Watched, marks=pytest.mark.not_on_mysql("xmin")),
    ],
)
def test_each_way_to_declare_a_state_survives_races_to_create_and_to_change_it(server_apps, state):
    rival, overtakes = serve(server_apps(), counting(state)), []
    app = server_apps()
    pipeline = serve(app, counting(state, then=lambda *_: overtakes[-1]()))
    for count in (2, 4):
        overtakes.append(once(lambda: blocking(deliver, rival, Step(1))))
        assert deliver(pipeline, Step(1)) is Outcome.APPLIED
        assert app.sagas.get(state, 1).count == count


def test_a_states_onupdate_columns_listeners_and_sql_expressions_take_effect(app):
    app.consumer("stamped").saga(counting(Stamped)).build()
    app.consumer("listened").saga(counting(Listened)).build()
    by_sql = counting(Plain, then=lambda state, ctx: ctx.is_new or setattr(state, "count", Plain.count + 10))
    serve(app, by_sql)
    app.post(Step(1), Step(1))
    app.run_until_idle()
    assert app.sagas.get(Stamped, 1).changed_at is not None
    assert (app.sagas.get(Listened, 1).doubled, app.sagas.get(Plain, 1).count) == (4, 11)


@pytest.mark.parametrize("table", ["repairs", "admission", "admitted", "sent"])
def test_a_states_names_never_clash_with_those_in_the_librarys_statements(server_app, table):
    columns = ("parts", "now", "pid", "seq", "scope", "state_0", "key_0")
    base = type("Base", (DeclarativeBase,), {})
    body = {name: mapped_column(Text, default="mine") for name in columns}
    body |= {"id": mapped_column(Integer, primary_key=True), "count": mapped_column(Integer, default=0)}
    state = type("State", (SagaState, base), {"__tablename__": table, **body})
    pipeline = serve(server_app, counting(state))
    assert [deliver(pipeline, Step(1)) for _ in range(2)] == [Outcome.APPLIED] * 2, server_app.dead_letters.find()
    found = server_app.sagas.get(state, 1)
    assert (found.count, {getattr(found, name) for name in columns}) == (2, {"mine"})


def test_composite_keys_that_join_to_the_same_text_are_different_sagas(app):
    pipeline = serve(app, counting(Seat, Booked, lambda booked: Seat(show=booked.show, row=booked.row)))
    keys = [("a", "b,c"), ("a,b", "c"), ("a\t", '"'), ("", "")]
    for key in keys * 2:
        assert deliver(pipeline, Booked(*key)) is Outcome.APPLIED
    assert [(app.sagas.get(Seat, key).count, len(app.sagas.history(Seat, key))) for key in keys] == [(2, 2)] * 4


def test_text_keys_are_taken_exactly_as_they_are(app):
    pipeline = serve(app, counting(Named, Called, lambda called: Named(id=called.name)))
    keys = ["", "0", "00", "a", "A", "a ", "a\tb", "%", "\N{GRINNING FACE}" * 255]
    for key in keys:
        assert deliver(pipeline, Called(key)) is Outcome.APPLIED
    app.post(*map(Called, keys))
    app.run_until_idle()
    assert [app.sagas.get(Named, key).count for key in keys] == [2] * len(keys)


def test_a_uuid_in_either_case_is_one_saga(app):
    pipeline = serve(app, counting(Unique, Called, lambda called: Unique(id=UUID(called.name))))
    key = uuid4()
    for spelling in (str(key).upper(), str(key), key.hex):
        assert deliver(pipeline, Called(spelling)) is Outcome.APPLIED
    assert (app.sagas.get(Unique, key).count, len(app.sagas.history(Unique, str(key).upper()))) == (3, 3)


def test_a_key_that_the_database_pads_has_one_history(app):
    pipeline = serve(app, counting(Padded, Called, lambda called: Padded(id=called.name)))
    assert [deliver(pipeline, Called("ab")) for _ in range(3)] == [Outcome.APPLIED] * 3
    assert (app.sagas.get(Padded, "ab").count, len(app.sagas.history(Padded, "ab"))) == (3, 3)


def test_a_default_may_supply_the_key_only_where_the_message_names_none(app):
    pipeline = serve(app, counting(Unique, Called | Ping, lambda message: Unique()))
    assert deliver(pipeline, Ping(), correlation_id=str(uuid4())) is Outcome.APPLIED
    assert deliver(pipeline, Called(str(uuid4()))) is Outcome.DEAD_LETTERED
    assert "left Unique's primary key to its default" in dead_letter(app).error


def test_xmin_sees_a_writer_that_bypasses_the_orm(postgres_app):
    app, meddle = postgres_app, [lambda: None]
    pipeline = serve(app, counting(Watched, then=lambda *_: meddle[-1]()))
    deliver(pipeline, Step(1))
    meddle.append(once(lambda: app.execute("UPDATE watched SET count = count + 100")))
    assert deliver(pipeline, Step(1)) is Outcome.APPLIED
    assert app.sagas.get(Watched, 1).count == 102


def test_xmin_follows_the_deliverys_own_flushes_and_savepoints_and_arrays_are_saved(postgres_app):
    runs = []

    def churn(state, ctx):
        runs.append(state.count)
        for ending in ("commit", "rollback", "commit"):
            savepoint = ctx.session.begin_nested()
            state.tags.append(ending)
            ctx.session.flush()
            getattr(savepoint, ending)()
        state.tags.append("last")

    pipeline = serve(postgres_app, counting(Watched, then=churn))
    assert [deliver(pipeline, Step(1)) for _ in range(2)] == [Outcome.APPLIED] * 2
    assert (runs, postgres_app.sagas.get(Watched, 1).tags) == ([1, 2], ["commit", "commit", "last"] * 2)


def test_xmin_works_past_two_to_the_31st(own_postgres):
    segment = 0xB00  # of the commit log, which has 2**20 transactions in each
    own_postgres.execute("VACUUM FREEZE")
    own_postgres.stop("fast")
    own_postgres._run("pg_resetwal", "-x", str(segment << 20), "-u", str(segment << 20), "-D", "data")
    own_postgres.start()
    for key, (api, driver) in enumerate([("sync", "psycopg"), ("async", "psycopg_async"), ("async", "asyncpg")]):
        with Apps(own_postgres.url.replace("psycopg", driver), api, "") as apps:
            app = apps()
            pipeline = serve(app, counting(Watched))
            assert [deliver(pipeline, Step(key)) for _ in range(2)] == [Outcome.APPLIED] * 2
            assert app.sagas.get(Watched, key).saga_version > 2**31
