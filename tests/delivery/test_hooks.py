import asyncio
from contextvars import ContextVar

import pytest
from sqlalchemy import select
from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas import (
    AsyncRelayer,
    ConfigurationError,
    Envelope,
    EnvelopeHook,
    HookFailure,
    Outcome,
    Relayer,
)
from tests.sagas.trips import MINUTE, Base, Note, Start, Trip, collect_notes, error_of, rows_in

BEFORE = ["a before", "b before", "c before", "a prepare", "b prepare", "c prepare"]
AFTER = ["a after", "b after", "c after"]
ABANDON = ["a abandon", "b abandon", "c abandon"]


class Recording(EnvelopeHook):
    def __init__(self, name, record):
        self.name, self.record = name, record

    def before_dispatch(self, envelope, ctx):
        self.record(f"{self.name} before", ctx)

    def prepare_scope(self, envelope, ctx):
        self.record(f"{self.name} prepare", ctx)

    def after_dispatch(self, envelope, ctx):
        self.record(f"{self.name} after", ctx)

    def abandon_scope(self, envelope, ctx):
        self.record(f"{self.name} abandon", ctx)


def serve(app, acts=None, policy=HookFailure.DEAD_LETTER):
    """Three hooks around a handler that adds trip 1. `acts` says what else happens at a call."""
    calls = []

    def record(call, ctx):
        calls.append(call)
        (acts or {}).get(call, lambda ctx: None)(ctx)

    def handle(start: Start, ctx):
        ctx.session.add(Trip(id=start.id))
        record("handler", ctx)

    consumer = app.consumer("trips").handler(handle).retry(delays=[MINUTE])
    for name in "abc":
        consumer.hook(Recording(name, record), on_failure=policy)
    pipeline = consumer.build()
    app.create(Base.metadata)
    return pipeline, calls


def trips(app):
    return app.scalars(select(Trip.id).order_by(Trip.id))


def fail(ctx):
    raise LookupError("broken")


def test_phases_run_in_registration_order_and_not_for_a_duplicate(app):
    (pipeline, calls), start = serve(app), Envelope.of(Start())
    assert [pipeline.deliver(start), pipeline.deliver(start)] == [Outcome.APPLIED, Outcome.DUPLICATE]
    assert calls == [*BEFORE, "handler", *AFTER]


@pytest.mark.parametrize("policy", HookFailure)
@pytest.mark.parametrize("failing", ["b before", "b prepare", "handler"])
def test_a_failure_before_the_after_hooks_fails_the_attempt_and_abandons_every_hook(app, clock, failing, policy):
    acts = {failing: fail}
    pipeline, calls = serve(app, acts, policy)
    assert pipeline.deliver(Envelope.of(Start())) is Outcome.RETRYING
    whole = [*BEFORE, "handler", *AFTER]
    assert (calls, trips(app)) == ([*whole[: whole.index(failing) + 1], *ABANDON], [])

    acts.clear()
    calls.clear()
    clock.advance(app, MINUTE)
    assert (calls, trips(app)) == (whole, [1])


def test_a_failed_after_hook_dead_letters_by_default_without_running_the_handler_again(app, clock):
    pipeline, calls = serve(app, {"b after": fail})
    assert pipeline.deliver(Envelope.of(Start())) is Outcome.DEAD_LETTERED
    clock.advance(app, 60 * MINUTE)
    assert calls == [*BEFORE, "handler", "a after", "b after", *ABANDON]
    assert (trips(app), error_of(app)) == ([], "LookupError: broken")


@pytest.mark.parametrize("how", ["raises", "breaks a constraint"])
def test_under_complete_only_the_failed_after_hooks_own_work_is_undone(app, clock, caplog, how):
    def write(key):
        def act(ctx):
            ctx.send(Note(text=str(key)))
            ctx.session.add(Trip(id=key))
            if key == 3:
                ctx.session.flush()
                fail(ctx) if how == "raises" else ctx.session.execute(Trip.__table__.insert().values(id=1))

        return act

    notes = collect_notes(app)
    pipeline, calls = serve(app, {"a after": write(2), "b after": write(3), "c after": write(4)}, HookFailure.COMPLETE)
    assert pipeline.deliver(Envelope.of(Start())) is Outcome.APPLIED
    clock.advance(app, 60 * MINUTE)
    assert (calls, trips(app), notes) == ([*BEFORE, "handler", *AFTER], [1, 2, 4], ["2", "4"])
    assert "completed without it" in caplog.text


@pytest.mark.parametrize("policy", HookFailure)
def test_a_failed_abandon_is_logged_and_the_others_still_run(app, caplog, policy):
    pipeline, calls = serve(app, {"handler": fail, "a abandon": fail}, policy)
    assert pipeline.deliver(Envelope.of(Start())) is Outcome.RETRYING
    assert calls == [*BEFORE, "handler", *ABANDON]
    assert "the other hooks still run" in caplog.text


def test_abandon_can_write_nothing(app, caplog):
    def insert(ctx):
        ctx.session.add(Trip(id=2))
        ctx.session.flush()

    collect_notes(app)
    acts = {"handler": fail, "a abandon": lambda ctx: ctx.send(Note(text="")), "b abandon": insert}
    serve(app, acts)[0].deliver(Envelope.of(Start()))
    assert (trips(app), rows_in(app, "outbox")) == ([], 1)
    assert caplog.text.count("the other hooks still run") == 2


@pytest.mark.parametrize("policy", HookFailure)
def test_no_policy_overrides_a_conflict(app, policy):
    def conflict(ctx):
        acts.clear()
        raise StaleDataError

    acts = {"b after": conflict}
    pipeline, calls = serve(app, acts, policy)
    assert pipeline.deliver(Envelope.of(Start())) is Outcome.APPLIED
    assert calls == [*BEFORE, "handler", "a after", "b after", *ABANDON, *BEFORE, "handler", *AFTER]


def test_the_handlers_bad_write_is_not_blamed_on_a_hook(app):
    pipeline, calls = serve(app, policy=HookFailure.COMPLETE)
    pipeline.deliver(Envelope.of(Start()))
    calls.clear()
    assert pipeline.deliver(Envelope.of(Start())) is Outcome.RETRYING
    assert calls == [*BEFORE, "handler", *ABANDON]


def test_a_context_variable_lasts_exactly_one_attempt(app):
    tenant, seen = ContextVar("tenant", default=None), []

    def look(ctx):
        seen.append(tenant.get())

    acts = {
        "a before": look,
        "b prepare": lambda ctx: tenant.set(ctx.envelope.tenant),
        "handler": look,
        "c after": look,
    }
    serve(app, acts)
    app.post(Start(id=1), tenant="north")
    app.post(Start(id=2), tenant="south")
    app.run_until_idle()
    assert (seen, tenant.get()) == ([None, "north", "north", None, "south", "south"], None)


def test_a_cancelled_attempt_abandons_its_hooks(url):
    calls = []

    async def main():
        app, running = AsyncRelayer(url), asyncio.Event()

        async def hang(start: Start, ctx):
            running.set()
            await asyncio.Event().wait()

        pipeline = app.consumer("trips").handler(hang).hook(Recording("a", lambda call, _: calls.append(call))).build()
        await app.create_tables()
        task = asyncio.create_task(pipeline.deliver(Envelope.of(Start())))
        await running.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await app.close()

    asyncio.run(main())
    assert calls == ["a before", "a prepare", "a abandon"]


class AsyncScope(EnvelopeHook):
    async def prepare_scope(self, envelope, ctx):
        pass


class AsyncAfter(EnvelopeHook):
    async def after_dispatch(self, envelope, ctx):
        pass


@pytest.mark.parametrize(
    ("relayer", "hook", "text"),
    [
        (AsyncRelayer, AsyncScope(), "must not be async"),
        (Relayer, AsyncAfter(), "Use AsyncRelayer"),
        (Relayer, AsyncAfter, "must be an instance"),
    ],
)
def test_a_hook_that_cannot_work_is_refused_at_build(relayer, hook, text):
    def handle(start: Start, ctx):
        pass

    with pytest.raises(ConfigurationError, match=text):
        relayer("sqlite://").consumer("trips").handler(handle).hook(hook).build()
