"""States that are declared with SQLModel."""

import enum
import uuid
import warnings
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import field_validator
from sqlalchemy import JSON, Column, create_engine
from sqlalchemy.orm import registry, sessionmaker
from sqlmodel import Field, Relationship, Session, SQLModel, select

from relayer_sagas import ConfigurationError, Envelope, Flow, Outcome, Relayer, Saga, SagaState, message, step
from relayer_sagas.sqlmodel import FlowModel, SagaModel, TenantSagaModel
from relayer_sagas.testing import Harness
from tests.delivery.shop import once
from tests.support.apps import Barrier, SyncApp, together
from tests.support.operating import operations_of


class Base(SQLModel, registry=registry()):
    pass


class Stage(enum.Enum):
    OPEN = "open"
    PAID = "paid"


class Basket(Base, SagaModel, table=True):
    id: uuid.UUID = Field(primary_key=True)
    stage: Stage = Stage.OPEN
    total: Decimal = Field(default=Decimal(0), max_digits=8, decimal_places=2)
    tags: list[str] = Field(default_factory=list, sa_column=Column(JSON))
    items: list["Item"] = Relationship(back_populates="basket", cascade_delete=True)


class Item(Base, table=True):
    id: int | None = Field(default=None, primary_key=True)
    basket_id: uuid.UUID = Field(foreign_key="basket.id")
    basket: Basket = Relationship(back_populates="items")


class Signup(Base, FlowModel, table=True):
    model_config = {"validate_assignment": True}
    email: str = Field(primary_key=True)
    name: str = ""

    @field_validator("name")
    @classmethod
    def tidy(cls, name):
        return name.title()


class Desk(Base, TenantSagaModel, table=True):
    id: int = Field(primary_key=True)
    neighbours: int = 0


@message("baskets.added", key="basket")
class Added(SQLModel):
    basket: uuid.UUID
    tag: str = "tea"


@message("signups.asked", key="email")
class Asked(SQLModel):
    email: str


@message("desks.taken", key="id")
class Taken(SQLModel):
    id: int


class Shopping(Saga[Basket, Added]):
    def __init__(self, during=lambda: None):
        self.during = during

    def create(self, message, ctx):
        return Basket(id=message.basket)

    def transition(self, basket, message, ctx):
        self.during()
        basket.items.append(Item())
        basket.total += Decimal("1.10")
        basket.tags.append(message.tag)
        if message.tag == "pay":
            basket.stage = Stage.PAID
            ctx.complete()
        elif message.tag == "wait":
            ctx.set_timeout("payment", Added(basket=basket.id, tag="overdue"), after=timedelta(days=1))
        elif message.tag == "overdue":
            ctx.reject("overdue")

    def compensate(self, basket, message, ctx):
        basket.total -= Decimal("1.10")


class SigningUp(Flow[Signup, Asked]):
    def create(self, message, ctx):
        return Signup(email=message.email)

    @step(transaction=False)
    def look_up(self, signup, ctx):
        signup.name = "kim lee"

    @step
    def greet(self, signup, ctx):
        signup.name += " jr"


class Seating(Saga[Desk, Taken]):
    def create(self, message, ctx):
        return Desk(id=message.id)

    def transition(self, desk, message, ctx):
        desk.neighbours = len(ctx.session.scalars(select(Desk).where(Desk.id != desk.id)).all())


A, B = uuid.uuid4(), uuid.uuid4()


@pytest.mark.parametrize("batch", [1, 8])
def test_a_saga_keeps_its_columns_its_relationships_and_its_version(app, batch):
    app.consumer("baskets").saga(Shopping()).batch(batch).build()
    app.create_tables()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="(?i).*pydantic")
        for tag in ("tea", "pay"):
            app.post(Added(basket=A, tag=tag), Added(basket=B))
            app.run_until_idle()
        basket = app.sagas.get(Basket, A)
        shown = basket.model_dump(mode="json")
    assert (basket.is_completed, basket.saga_version, len(app.scalars(select(Item)))) == (True, 2, 4)
    assert shown.pop("saga_updated_at").endswith("Z")
    assert shown == {"id": str(A), "stage": "paid", "total": "2.20", "tags": ["tea", "pay"], "saga_status": "completed"}


def test_of_two_deliveries_from_one_version_one_runs_again(server_apps):
    both, app = Barrier(2), server_apps()
    app.consumer("first").saga(Shopping()).build()
    app.create_tables()
    app.post(Added(basket=A))
    app.run_until_idle()
    pipelines = [server_apps().consumer("baskets").saga(Shopping(once(both.wait))).build() for _ in range(2)]
    racing = (lambda each=each: each.deliver(Envelope.of(Added(basket=A))) for each in pipelines)
    assert together(*racing) == [Outcome.APPLIED] * 2
    assert app.sagas.get(Basket, A).total == Decimal("3.30")


def test_a_flow_passes_the_models_validators_and_tells_keys_apart(app):
    app.consumer("signups").saga(SigningUp()).build()
    app.create_tables()
    app.post(Asked(email="kim@example.org"), Asked(email="Kim@example.org"))
    app.run_until_idle()
    found = [(each.name, each.is_completed, each.saga_step) for each in app.scalars(select(Signup))]
    assert found == [("Kim Lee Jr", True, None)] * 2


def test_a_delivery_sees_only_its_own_tenant(app):
    app.consumer("desks").saga(Seating()).build()
    app.create_tables()
    for id, tenant in [(1, "acme"), (1, "globex"), (2, "acme")]:
        app.post(Taken(id=id), tenant=tenant)
        app.run_until_idle()
    found = app.scalars(select(Desk).order_by(Desk.tenant_id, Desk.id))
    assert [(each.tenant_id, each.neighbours) for each in found] == [("acme", 0), ("acme", 1), ("globex", 0)]


def test_an_operator_can_check_edit_reject_and_erase_one(app):
    app.consumer("baskets").saga(Shopping()).build()
    app.create_tables()
    app.post(Added(basket=A))
    app.run_until_idle()
    operations = operations_of(app)
    assert operations.check().ok
    operations.edit("basket", A, {"total": "5.10", "stage": "PAID", "tags": '["x"]'}, "by hand")
    operations.reject("basket", A, "cancelled")
    app.run_until_idle()
    assert operations.saga("basket", A).saga.state == {"id": str(A), "stage": "paid", "total": "4.00", "tags": ["x"]}
    operations.erase("basket", A)
    assert app.scalars(select(Item)) == []


def test_the_harness_runs_it_and_takes_one_in_mid_flight():
    app = Relayer("sqlite://")
    app.consumer("baskets").saga(Shopping()).build()
    with Harness(app) as harness:
        harness.given(Basket(id=A, total=Decimal(7)))
        harness.send(Added(basket=A, tag="wait"))
        harness.advance(timedelta(days=2))
        assert (app.sagas.get(Basket, A).saga_status, app.sagas.get(Basket, A).total) == ("rejected", 7)


def test_with_sqlmodels_session_a_handler_has_exec(url):
    def count(message: Taken, ctx):
        seen.append(ctx.session.exec(select(Item)).all())

    seen, engine = [], create_engine(url)
    app = SyncApp(sessionmaker(engine, class_=Session))
    app.consumer("counting").handler(count).build()
    app.create(Base.metadata)
    app.post(Taken(id=1))
    app.run_until_idle()
    engine.dispose()
    assert seen == [[]]


class Mixed(SagaState, Base, table=True):
    id: int = Field(primary_key=True)


class Plain(Base, table=True):
    id: int = Field(primary_key=True)


class NoTable(SagaModel):
    id: int


class Frozen(Base, SagaModel, table=True):
    model_config = {"frozen": True}
    id: int = Field(primary_key=True)


@pytest.mark.parametrize(
    ("base", "state", "fix"),
    [
        *((Saga, each, r"\(SagaModel, table=True\)") for each in (Mixed, Plain, NoTable)),
        (Saga, Frozen, "Remove frozen"),
        (Flow, Desk, r"\(FlowModel, table=True\)"),
    ],
)
def test_a_state_that_cannot_work_is_refused_when_its_consumer_is_built(base, state, fix):
    class Doing(base[state, Taken]):
        def create(self, message, ctx): ...

        if base is Saga:

            def transition(self, state, message, ctx): ...

    with pytest.raises(ConfigurationError, match=fix):
        Relayer("sqlite://").consumer("any").saga(Doing()).build()
