"""What makes a saga one saga: its key, however it is spelled, and the columns that the library keeps."""

from uuid import UUID

import pytest
from pydantic import BaseModel
from sqlalchemy import JSON, String, TypeDecorator, Uuid
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import ConfigurationError, Relayer, Saga, SagaDocument, SagaState, SagaStatus, message
from tests.sagas.test_tenants import Tour
from tests.sagas.trips import MINUTE, Alarm, Logging, Start, Trip, Trips, error_of, no_retry, serve

ID = "0b7e3c52-9a41-4d6f-8c3b-5f2a1e9d7c60"


class Base(DeclarativeBase):
    log: Mapped[list[str]] = mapped_column(JSON, default=list)


class ByUuid(SagaState, Base):
    __tablename__ = "by_uuid"
    id: Mapped[UUID] = mapped_column(primary_key=True)


class ByUuidText(SagaState, Base):
    __tablename__ = "by_uuid_text"
    id: Mapped[str] = mapped_column(Uuid(as_uuid=False), primary_key=True)


class Lowered(TypeDecorator):
    impl = String
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value.lower()


class ByEmail(SagaState, Base):
    __tablename__ = "by_email"
    id: Mapped[str] = mapped_column(Lowered, primary_key=True)


class Seat(SagaState, Base):
    __tablename__ = "seats"
    flight: Mapped[str] = mapped_column(primary_key=True)
    row: Mapped[int] = mapped_column(primary_key=True)


class Diary(SagaDocument, name="diary"):
    id: object = None
    log: list[str] = []  # noqa: RUF012


@message("identity.order", key="id")
class Order(BaseModel):
    id: int | str
    name: str


@message("identity.booked", key=("flight", "row"))
class Booked(BaseModel):
    flight: str
    row: int | str
    name: str


@pytest.mark.parametrize(
    ("state", "stored", "spellings"),
    [
        (Trip, 7, [7, "7", "007"]),
        (ByUuid, UUID(ID), [ID, ID.upper(), ID.replace("-", "")]),
        (ByUuidText, ID, [ID.upper(), ID, ID.replace("-", "")]),
        (ByEmail, "ada@example.com", ["ada@example.com", "Ada@Example.com", "ADA@example.com"]),
        (Diary, None, [7, "7", 7]),
        (Diary, None, [ID, ID.upper(), ID]),
    ],
    ids=["integer", "uuid", "uuid as text", "the column's own rule", "document", "document by uuid"],
)
@pytest.mark.parametrize("api", ["sync"])
def test_spellings_of_a_key_share_one_saga_one_history_and_one_set_of_timers(app, clock, state, stored, spellings):
    class Spelled(Logging, Saga[state, Order | Alarm]):
        def create(self, message, ctx):
            return state(id=stored)

    names = ["set pay 10", "set pay 20", "set ship 30"]
    serve(app, Spelled(), no_retry)(*(Order(id=key, name=name) for key, name in zip(spellings, names, strict=True)))
    clock.advance(app, MINUTE)

    for key in spellings:
        assert app.sagas.get(state, key).log == [*names, "pay after 20", "ship after 30"]
        assert len(app.sagas.history(state, key)) == 5


def test_a_composite_key_is_a_tuple(app):
    class Seats(Logging, Saga[Seat, Booked]):
        def create(self, message, ctx):
            return Seat(flight=message.flight, row=message.row)

    serve(app, Seats())(Booked(flight="a", row=1, name="hold"), Booked(flight="a", row="01", name="pay"))
    assert [entry.message.name for entry in app.sagas.history(Seat, ("a", 1))] == ["hold", "pay"]


@pytest.mark.parametrize(
    ("state", "kind", "text"),
    [
        (Seat, Order, r"key of Order is \(id\), but the primary key of Seat is \(flight, row\)"),
        (Trip, Booked, r"key of Booked is \(flight, row\), but the primary key of Trip is \(id\)"),
        (Tour, Booked, "Leave tenant_id out"),
    ],
)
def test_a_key_with_the_wrong_number_of_fields_is_refused_unless_load_is_overridden(state, kind, text):
    class Mismatched(Logging, Saga[state, kind | Alarm]):
        pass

    class Searching(Mismatched):
        def load(self, message, ctx):
            return None

    app = Relayer("sqlite://")
    with pytest.raises(ConfigurationError, match=text):
        app.consumer("trips").saga(Mismatched()).build()
    app.consumer("trips").saga(Searching()).build()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("id", 2, "primary key was changed"), ("saga_status", SagaStatus.COMPENSATING, "saga_status was assigned")],
)
def test_a_transition_cannot_assign_the_key_or_the_status(app, name, value, cause):
    class Meddling(Trips):
        def transition(self, trip, message, ctx):
            if not ctx.is_new:
                setattr(trip, name, value)

    serve(app, Meddling(), no_retry)(Start(), "meddle")
    assert cause in error_of(app)
    assert app.sagas.get(Trip, 1).saga_version == 1
