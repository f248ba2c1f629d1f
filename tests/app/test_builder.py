"""Every check of `build()`. None of them needs a connection."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from relayer_sagas import Action, ConfigurationError, MessageError, Relayer, Saga, SagaState, XminSagaState, message
from tests.delivery.shop import Counting, CountingByQuery, Note, Order, Ping, Pong, Step, note, notes, open_shop
from tests.support.apps import SyncApp


class Base(DeclarativeBase):
    pass


class Unmapped(SagaState):
    pass


class Refund(SagaState, Base):
    __tablename__ = "refunds"
    id: Mapped[int] = mapped_column(primary_key=True)


class Namesake(SagaState, Base):
    __tablename__ = "namesakes"
    __saga_name__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


class Watched(XminSagaState, Base):
    __tablename__ = "watched"
    id: Mapped[int] = mapped_column(primary_key=True)


@message("shop.ping")
@dataclass
class OtherPing:
    pass


def saga_of(state, messages=Ping):
    class Some(Saga[state, messages]):
        def transition(self, state, message, ctx):
            pass

    return Some()


class Unparameterised(Saga):
    def transition(self, state, message, ctx):
        pass


class Compensating(Counting):
    def compensate(self, state, message, ctx):
        pass


class Awaiting(Counting):
    async def on_late(self, state, message, ctx):
        pass


class AwaitingCallable:
    async def __call__(self, ping: Ping, ctx):
        pass


def unannotated(ping, ctx): ...
def without_context(ping: Ping): ...
def of_text(text: str, ctx): ...
def of_unknown(ping: "Missing", ctx): ...  # noqa: F821
def of_other_ping(ping: OtherPing, ctx): ...
async def awaiting(ping: Ping, ctx, third=None): ...


def yielding(ping: Ping, ctx):
    yield Pong()


REFUSALS = {
    "nothing": (lambda c: c, r"\.saga\(\.\.\.\) or \.handler"),
    "unmapped state": (lambda c: c.saga(saga_of(Unmapped)), r"Unmapped is not mapped.*SagaState, Base"),
    "no version": (lambda c: c.saga(saga_of(Note)), r"no version column.*SagaState"),
    "xmin on sqlite": (lambda c: c.saga(saga_of(Watched)), "needs PostgreSQL"),
    "saga class": (lambda c: c.saga(Counting), r"\.saga\(Counting\(\)\)"),
    "not a saga": (lambda c: c.saga(note), "Saga subclass"),
    "no parameters": (lambda c: c.saga(Unparameterised()), r"Unparameterised\(Saga\["),
    "two states": (lambda c: c.saga(Counting()).saga(saga_of(Refund)), "Order, Refund"),
    "two sagas for a type": (lambda c: c.saga(Counting()).saga(CountingByQuery()), "two sagas for 'shop.step'"),
    "compensation without history": (lambda c: c.saga(Compensating()).history(False), r"history\(False\)"),
    "no annotation": (lambda c: c.handler(unannotated), "Annotate its first parameter"),
    "no context": (lambda c: c.handler(without_context), r"\(message, ctx\)"),
    "not a function": (lambda c: c.handler("note"), r"\(message, ctx\)"),
    "not a message": (lambda c: c.handler(of_text), "@message"),
    "unknown annotation": (lambda c: c.handler(of_unknown), "Missing"),
    "generator": (lambda c: c.handler(yielding), r"yielding.*generator"),
    "one wire name twice": (lambda c: c.handler(note).handler(of_other_ping), "both named 'shop.ping'"),
    "outside after inside": (lambda c: c.handler(note).handler(note, transaction=False), "Register it first"),
    "async handler": (lambda c: c.handler(awaiting), "awaiting is async. Use AsyncRelayer"),
    "async partial": (lambda c: c.handler(partial(awaiting, third=1)), "AsyncRelayer"),
    "async callable": (lambda c: c.handler(AwaitingCallable()), "AsyncRelayer"),
    "async saga method": (lambda c: c.saga(Awaiting()), "on_late is async"),
    "async middleware": (lambda c: c.handler(note).use(awaiting), "AsyncRelayer"),
    "async on_dead_letter": (lambda c: c.handler(note).on_dead_letter(awaiting), "AsyncRelayer"),
    "async settle": (lambda c: c.handler(note).settle(awaiting), "AsyncRelayer"),
    "middleware's arguments": (lambda c: c.handler(note).use(note), "call_next"),
    "on_dead_letter's arguments": (lambda c: c.handler(note).on_dead_letter(note), "message, error, ctx"),
    "settle's arguments": (lambda c: c.handler(note).settle(without_context), "envelope, outcome"),
    "reject on error": (lambda c: c.handler(note).on_error(KeyError, Action.REJECT), "needs a saga"),
    "reject when exhausted": (lambda c: c.handler(note).when_exhausted(Action.REJECT), "needs a saga"),
    "retry when exhausted": (lambda c: c.handler(note).when_exhausted(Action.RETRY), "more delays"),
    "not an error": (lambda c: c.handler(note).on_error(KeyError(), Action.DISCARD), "exception class"),
    "not an action": (lambda c: c.handler(note).on_error(KeyError, "drop"), "Action.DEAD_LETTER"),
    "delays in seconds": (lambda c: c.handler(note).retry([1]), "timedelta"),
    "one bare delay": (lambda c: c.handler(note).retry(timedelta(1)), "list of timedeltas"),
    "negative delay": (lambda c: c.handler(note).retry([timedelta(-1)]), "retry delay"),
    "jitter": (lambda c: c.handler(note).retry(jitter=2), "from 0 to 1"),
    "no time": (lambda c: c.handler(note).time_limit(timedelta(0)), "time limit"),
    "locking": (lambda c: c.handler(note).locking("hopeful"), "'optimistic' or 'pessimistic'"),
    "batch": (lambda c: c.handler(note).batch(0), "from 1 to"),
}


@pytest.fixture
def app():
    app = SyncApp("sqlite://")
    yield app
    app.close()


@pytest.mark.parametrize("case", REFUSALS)
def test_a_wrong_consumer_is_refused_with_the_fix_and_leaves_nothing_registered(app, case):
    compose, fix = REFUSALS[case]
    builder = compose(app.consumer("shop"))
    with pytest.raises(ConfigurationError, match=fix):
        builder.build()
    with pytest.raises(MessageError, match="Nothing would receive"):
        app.post(Ping())
    assert app.consumer("shop").handler(note).build().name == "shop"


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 101, None])
def test_a_consumers_name_is_short_printable_text(app, name):
    with pytest.raises(ConfigurationError, match="1 to 100 printable"):
        app.consumer(name).handler(note).build()


def test_consumers_wire_names_and_saga_names_are_unique_in_an_application(app):
    app.consumer("shop").handler(note).saga(Counting()).build()
    with pytest.raises(ConfigurationError, match="already a consumer named 'shop'"):
        app.consumer("shop").handler(note).build()
    with pytest.raises(ConfigurationError, match=r"Ping and OtherPing are both named 'shop\.ping'"):
        app.consumer("other").handler(of_other_ping).build()
    with pytest.raises(ConfigurationError, match="__saga_name__"):
        app.consumer("other").saga(saga_of(Namesake)).build()
    Relayer("sqlite://").consumer("shop").handler(of_other_ping).build()


def test_a_built_consumer_cannot_be_changed(app):
    builder = app.consumer("shop").handler(note)
    builder.build()
    for change in (builder.build, builder.ordered, lambda: builder.handler(note)):
        with pytest.raises(ConfigurationError, match="already built"):
            change()


def test_a_consumer_that_was_never_built_stops_the_worker(app):
    open_shop(app)
    app.consumer("forgotten").handler(note)
    for start in (app.worker().run, app.run_until_idle):
        with pytest.raises(ConfigurationError, match=r"'forgotten'.*\.build\(\)"):
            start()


def test_state_and_outbox_must_share_an_engine():
    maker = sessionmaker(create_engine("sqlite://"), binds={Order: create_engine("sqlite://")})
    with pytest.raises(ConfigurationError, match="Order to a different engine"):
        Relayer(maker).consumer("orders").saga(Counting()).build()


def test_an_autocommit_engine_is_refused():
    at_creation = create_engine("sqlite://", isolation_level="AUTOCOMMIT")
    for engine in (at_creation, create_engine("sqlite://").execution_options(isolation_level="AUTOCOMMIT")):
        with pytest.raises(ConfigurationError, match="Remove isolation_level"):
            Relayer(engine).consumer("pings").handler(note).build()


@pytest.mark.parametrize(
    "options",
    [{"schema": ""}, {"schema": "100%"}, {"max_body_size": 0}, {"max_headers_size": "1"}, {"inbox_retention": 7}],
    ids=str,
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        Relayer("sqlite://", **options)


def test_a_handler_may_be_any_callable_with_a_union_or_a_postponed_annotation(app):
    @message("shop.local")
    @dataclass
    class Local:
        pass

    class Clerk:
        def __call__(self, message: Ping | Step, ctx):
            ctx.session.add(Note(text=f"called with {type(message).__name__}"))

        def method(self, message: "Ping", ctx: "NotImported"):  # noqa: F821
            ctx.session.add(Note(text="method"))

    def with_text(text, message: "Local", ctx):
        ctx.session.add(Note(text=text))

    open_shop(app, app.consumer("all").handler(Clerk()).handler(Clerk().method).handler(partial(with_text, "partial")))
    app.post(Ping(), Step(1), Local())
    app.run_until_idle()
    assert notes(app) == ["called with Ping", "method", "called with Step", "partial"]
