"""Ways in which a change to a state could be dropped while its message counts as applied."""

import json

import pytest
from sqlalchemy import Text, TypeDecorator, select
from sqlalchemy.orm import DeclarativeBase, Mapped, load_only, mapped_column

from relayer_sagas import Outcome, Saga, SagaDocument, SagaHook, SagaState, current_saga
from tests.delivery.shop import Counting, Order, Ping, Pong, Step, dead_letter, deliver, notes, once, open_shop
from tests.sagas.test_states import counting, serve
from tests.support.apps import blocking


class Base(DeclarativeBase):
    pass


class JsonText(TypeDecorator):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return json.dumps(value)

    def process_result_value(self, value, dialect):
        return json.loads(value)


class Tagged(SagaState, Base):
    __tablename__ = "tagged"
    id: Mapped[int] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)
    tags: Mapped[list[int]] = mapped_column(JsonText, default=list)


class Quoted(SagaState, Base):
    __tablename__ = "quoted"
    id: Mapped[int] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)
    word: Mapped[str] = mapped_column(Text().with_variant(JsonText(), "postgresql"), default="")


class Diary(SagaDocument, name="diary"):
    entries: list[str] = []  # noqa: RUF012


class Diaries(Saga[Diary, Step]):
    def create(self, message, ctx):
        return Diary()

    def transition(self, diary, message, ctx):
        entries = diary.entries
        ctx.session.begin_nested().rollback()
        entries.append(message.name)

    def on_rejected(self, diary, ctx):
        diary.entries.append(ctx.reason)


def test_a_savepoint_that_rolls_back_leaves_a_documents_other_fields_attached(app):
    deliver(serve(app, Diaries()), Step(1))
    assert app.sagas.get(Diary, 1).entries == ["step"]


def test_saving_a_handlers_document_does_not_undo_its_rejection(app):
    def screen(ping: Ping, ctx):
        current_saga().state.entries.append("screened")
        app.sagas.reject(Diary, 1, "fraud", session=ctx.real.session if app.is_async else ctx.session)

    screening = app.consumer("screening").handler(screen).hook(SagaHook(Diary, Ping)).build()
    deliver(serve(app, Diaries()), Step(1))
    deliver(screening, Ping(), correlation_id="1")
    app.run_until_idle()
    diary = app.sagas.get(Diary, 1)
    assert (diary.saga_status, diary.entries) == ("rejected", ["step", "screened", "fraud"])


def test_edits_inside_a_value_of_the_applications_own_type_are_saved(app):
    pipeline = serve(app, counting(Tagged, then=lambda state, ctx: state.tags.append(state.count)))
    assert [deliver(pipeline, Step(1)) for _ in range(3)] == [Outcome.APPLIED] * 3
    assert app.sagas.get(Tagged, 1).tags == [1, 2, 3]


@pytest.mark.parametrize("api", ["sync"])
def test_a_batch_writes_through_the_type_that_a_column_has_on_this_database(app):
    saga = counting(Quoted, then=lambda state, ctx: setattr(state, "word", f"word {state.count}"))
    app.consumer("quoted").saga(saga).batch(8).build()
    app.create_tables()
    for _ in range(2):
        app.post(*map(Step, range(8)))
        app.run_until_idle()
    assert [app.sagas.get(Quoted, key).word for key in range(8)] == ["word 2"] * 8


@pytest.mark.parametrize(
    "drop",
    [
        lambda session, order: session.refresh(order),
        lambda session, order: session.expire_all(),
        lambda session, order: session.expunge(order),
    ],
    ids=["refresh", "expire", "expunge"],
)
def test_a_later_handler_cannot_drop_a_transition_and_keep_its_sends(app, drop):
    def audit(step: Step, ctx):
        if step.name == "flush first":
            ctx.session.flush()
        drop(ctx.session, next(iter(ctx.session)))

    saga = Counting(lambda order, step, ctx: ctx.send(Pong(step.name)))
    pipeline = open_shop(app, app.consumer("orders").saga(saga).handler(audit).retry([]))
    assert deliver(pipeline, Step(1, "flush first")) is Outcome.APPLIED
    assert deliver(pipeline, Step(1)) is Outcome.DEAD_LETTERED
    app.run_until_idle()
    assert (app.sagas.get(Order, 1).count, notes(app)) == (1, ["flush first"])
    assert "call session.flush() first" in dead_letter(app).error


@pytest.mark.parametrize("api", ["sync"])
def test_a_handler_that_expires_its_session_drops_nothing_of_the_others_in_its_batch(app):
    def start_afresh(ping: Ping, ctx):
        ctx.session.expire_all()

    open_shop(app, app.consumer("orders").saga(Counting()).handler(start_afresh).retry([]).batch(8))
    for _ in range(2):
        app.post(Step(1), Ping(), Step(2), Ping(), Step(3), Ping())
        app.run_until_idle()
    assert ([app.sagas.get(Order, key).count for key in (1, 2, 3)], app.dead_letters.find()) == ([2, 2, 2], [])


def test_a_load_that_leaves_out_the_version_loses_no_update(server_apps):
    other, app = server_apps(), server_apps()
    rival = open_shop(other, other.consumer("orders").saga(Counting()))
    overtake = once(lambda: blocking(deliver, rival, Step(1)))

    class Frugal(Counting):
        def load(self, message, ctx):
            order = ctx.session.scalar(select(Order).options(load_only(Order.count)))
            overtake()
            return order

    pipeline = open_shop(app, app.consumer("orders").saga(Frugal()))
    assert [deliver(rival, Step(1)), deliver(pipeline, Step(1))] == [Outcome.APPLIED] * 2
    assert app.sagas.get(Order, 1).count == 3
