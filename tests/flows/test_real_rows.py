"""Flows on states and sessions as applications declare them."""

import enum
from contextlib import closing

from sqlalchemy import Computed, Enum, ForeignKey, PickleType, create_engine, event, true, update
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, sessionmaker, with_loader_criteria

from relayer_sagas import Flow, FlowState, step
from tests.flows.travel import Requested
from tests.support.apps import SyncApp, blocking


class Base(DeclarativeBase):
    pass


class Seat:
    def __init__(self, number):
        self.number = number


class Cabin(enum.Enum):
    ECONOMY = 1
    FIRST = 2


class Order(FlowState, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    org: Mapped[str] = mapped_column(default="acme")
    is_vip: Mapped[bool] = mapped_column(server_default=true())
    net: Mapped[int] = mapped_column(default=0)
    total: Mapped[int] = mapped_column(Computed("net * 2", persisted=True))
    seats: Mapped[list] = mapped_column(PickleType, default=lambda: [Seat(1)])
    spares: Mapped[list] = mapped_column(PickleType, default=lambda: [Seat(2)])
    cabin: Mapped[Cabin] = mapped_column(Enum(Cabin), default=Cabin.ECONOMY)
    items: Mapped[list["Item"]] = relationship(lazy="selectin")


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    order_id: Mapped[int] = mapped_column(ForeignKey("orders.id"))


class Ordering(Flow[Order, Requested]):
    def __init__(self, act=None):
        self.act, self.calls = act, []

    def create(self, message, ctx):
        return Order(id=message.trip_id)


class Calling(Ordering):
    @step(transaction=False)
    def call(self, order, ctx):
        self.calls.append("call")
        self.act(order)


def run(app, consumer):
    consumer.retry([]).build()
    app.create(Base.metadata)
    app.post(Requested())
    app.run_until_idle()
    assert app.dead_letters.find() == []
    return app.sagas.get(Order, 1)


def test_a_condition_sees_the_state_as_it_is_stored(app):
    class Conditional(Ordering):
        @step(when=lambda order: order.is_vip)
        def by_server_default(self, order, ctx):
            ctx.session.add(Item(order_id=order.id))

        @step(when=lambda order: order.items, transaction=False)
        def by_relationship(self, order, ctx):
            order.net = 600

        @step(when=lambda order: order.total > 1000)
        def by_computed_column(self, order, ctx):
            self.calls.append("approval")

    flow = Conditional()
    assert (run(app, app.consumer("orders").saga(flow)).is_completed, flow.calls) == (True, ["approval"])


def test_objects_with_no_equality_are_no_conflict_and_their_edits_are_saved(app):
    def act(order):
        order.seats[0].number, order.cabin = 7, Cabin.FIRST
        blocking(app.execute, update(Order).values(net=1, saga_version=Order.saga_version + 1))

    flow = Calling(act)
    order = run(app, app.consumer("orders").saga(flow))
    assert (order.seats[0].number, order.cabin, order.net, flow.calls) == (7, Cabin.FIRST, 1, ["call"])


def test_an_outside_steps_copy_is_loaded_under_the_deliverys_filter(url):
    sessions = sessionmaker(engine := create_engine(url))

    @event.listens_for(sessions, "do_orm_execute")
    def by_org(execution):
        if execution.is_select and not execution.is_column_load:
            criteria = with_loader_criteria(Order, Order.org == execution.session.info.get("org"))
            execution.statement = execution.statement.options(criteria)

    def as_acme(message, ctx, call_next):
        ctx.session.info["org"] = "acme"
        call_next()

    with closing(SyncApp(sessions)) as app:
        assert run(app, app.consumer("orders").saga(Calling(lambda order: None)).use(as_acme)).is_completed
    engine.dispose()
