import re
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial

import pytest
from pydantic import BaseModel, Field
from sqlalchemy import event

from relayer_sagas import (
    ConfigurationError,
    DeliveryError,
    Envelope,
    EnvelopeHook,
    HookFailure,
    Outcome,
    SagaDocument,
    SagaHook,
    current_saga,
    message,
)
from relayer_sagas.app.wiring import wiring_of
from tests.sagas.trips import Note, collect_notes, error_of, no_retry, rows_in
from tests.support import servers
from tests.support.apps import Barrier, Event, together
from tests.support.processes import wait_until


class Cart(SagaDocument, name="cart"):
    items: list[str] = Field(default_factory=list)

    def __len__(self):
        return len(self.items)


class Wishlist(SagaDocument, name="wishlist"):
    items: list[str] = Field(default_factory=list)


@message("carts.added")
class Added(BaseModel):
    item: str


@message("carts.checked_out")
class CheckedOut(BaseModel):
    pass


@message("carts.viewed")
class Viewed(BaseModel):
    pass


def shop(message, ctx):
    if saga := current_saga():
        if isinstance(message, Added):
            saga.set_state(type(saga.state)(items=[*saga.state.items, message.item]))
        else:
            saga.complete()


def serve(app, act=shop, configure=no_retry, document=Cart):
    def handle(message: Added | CheckedOut | Viewed, ctx):
        act(message, ctx)

    consumer = app.consumer(document.__name__).handler(handle).hook(SagaHook(document, Added | CheckedOut))
    pipeline = configure(consumer).build()
    app.create_tables()

    def deliver(*messages, key="7", **fields):
        messages = (Added(item=each) if isinstance(each, str) else each for each in messages)
        return [pipeline.deliver(Envelope.of(each, correlation_id=key, **fields)) for each in messages][-1]

    return deliver


def stored(app, key="7", document=Cart):
    cart = app.sagas.get(document, key)
    return cart.items, cart.saga_version, cart.saga_status


def test_two_correlated_messages_advance_one_row_to_version_two(app):
    serve(app)("tea", "jam")
    assert (stored(app), rows_in(app, "documents")) == ((["tea", "jam"], 2, "active"), 1)
    assert [entry.message.item for entry in app.sagas.history(Cart, 7)] == ["tea", "jam"]


def test_two_document_types_with_one_key_are_two_sagas(app):
    serve(app)("tea", CheckedOut())
    serve(app, document=Wishlist)("jam")
    assert (stored(app), stored(app, document=Wishlist)) == ((["tea"], 2, "completed"), (["jam"], 1, "active"))


def test_edits_in_place_are_saved_and_reading_writes_nothing(app):
    def act(message, ctx):
        if message.item:
            current_saga(Cart).state.items.append(message.item)
        assert current_saga(Wishlist) is None

    deliver = serve(app, act)
    assert (deliver(""), app.sagas.get(Cart, 7)) == (Outcome.APPLIED, None)
    deliver("tea", "", "jam")
    assert stored(app) == (["tea", "jam"], 2, "active")


def test_a_state_that_is_falsy_can_be_set(app):
    serve(app, lambda message, ctx: current_saga().set_state(Cart(items=message.item.split())))("tea", "")
    assert stored(app) == ([], 2, "active")


def test_a_handler_that_raises_saves_nothing_and_releases_its_scope(app):
    seen, kept = [], []

    def act(message, ctx):
        seen.append(list(current_saga().state.items))
        current_saga().state.items.append(message.item)
        kept.append((current_saga(), copy_context()))
        assert message.item != "poison"

    serve(app, act)("tea", "poison", "jam")
    assert (seen, stored(app)) == ([[], ["tea"], ["tea"]], (["tea", "jam"], 2, "active"))
    assert current_saga() is None
    for scope, context in kept:
        assert context.run(current_saga) is None
        with pytest.raises(DeliveryError, match="has ended"):
            scope.complete()


@pytest.mark.parametrize("earlier", [[], ["tea"]], ids=["new", "stored"])
def test_a_savepoint_takes_back_edits_and_set_state(app, earlier):
    def act(message, ctx):
        saga, savepoint = current_saga(), ctx.session.begin_nested()
        saga.state.items.append("edited")
        saga.set_state(Cart(items=["replaced"]))
        savepoint.rollback()
        saga.state.items.append(message.item)

    serve(app, act)(*earlier, "jam")
    assert stored(app)[0] == [*earlier, "jam"]


@pytest.mark.parametrize("completes_first", [False, True])
def test_set_state_with_complete_raises_and_writes_nothing_even_if_caught(app, completes_first):
    def act(message, ctx):
        calls = [partial(current_saga().set_state, Cart(items=["tea"])), current_saga().complete]
        calls.pop(completes_first)()
        with pytest.raises(DeliveryError):
            calls.pop()()

    assert serve(app, act)("tea") is Outcome.DEAD_LETTERED
    assert "set_state() and complete() cannot both" in error_of(app)
    assert rows_in(app, "documents") == rows_in(app, "history") == 0


def test_with_no_key_an_unmapped_type_or_a_completed_saga_the_handler_runs_with_no_scope(app):
    has_scope = []

    def act(message, ctx):
        has_scope.append(current_saga() is not None)
        shop(message, ctx)

    deliver = serve(app, act)
    assert deliver("keyless", key=None) is Outcome.APPLIED
    assert deliver(Viewed(), "tea", CheckedOut(), "late") is Outcome.APPLIED
    assert (has_scope, stored(app)) == ([False, False, True, True, False], (["tea"], 2, "completed"))


def test_the_last_applied_message_changes_nothing_after_its_inbox_row_is_gone(app):
    deliver = serve(app)
    deliver("tea", id="once")
    app.execute("DELETE FROM relayer_inbox")
    assert deliver("tea", id="once") is Outcome.DUPLICATE
    assert stored(app) == (["tea"], 1, "active")


def test_a_document_that_no_longer_validates_dead_letters_its_message_and_stays(apps):
    class StricterCart(SagaDocument, name="cart"):
        items: list[int] = Field(default_factory=list)

    old, new = apps(), apps()
    serve(old)("tea")
    assert serve(new, configure=lambda consumer: consumer, document=StricterCart)("jam") is Outcome.DEAD_LETTERED
    assert "items" in error_of(new)
    assert stored(old) == (["tea"], 1, "active")


@pytest.mark.parametrize(("policy", "rows"), [(HookFailure.DEAD_LETTER, 0), (HookFailure.COMPLETE, 1)])
def test_the_document_shares_the_handlers_fate_when_an_after_hook_fails(app, policy, rows):
    class Broken(EnvelopeHook):
        def after_dispatch(self, envelope, ctx):
            raise LookupError

    serve(app, configure=lambda consumer: consumer.hook(Broken(), on_failure=policy))("tea")
    assert rows_in(app, "documents") == rows


def test_a_document_with_a_required_field_is_refused():
    class Invoice(SagaDocument, name="invoice"):
        total: int

    with pytest.raises(ConfigurationError, match="give one to: total"):
        SagaHook(Invoice, Added)


def racing(act):
    """Has the first two attempts both read the document before either goes on."""
    barrier, attempts = Barrier(2), []

    def race(message, ctx):
        attempts.append(current_saga())
        if len(attempts) <= 2:
            barrier.wait()
        act(message, ctx)

    return race, attempts


@pytest.mark.parametrize("earlier", [[], ["tea"]], ids=["new", "stored"])
def test_parallel_messages_have_separate_scopes_and_the_loser_is_rerun_not_merged(server_apps, earlier):
    app, (race, scopes) = server_apps(), racing(shop)
    deliver = serve(app)
    for item in earlier:
        deliver(item)
    outcomes = together(*(partial(serve(server_apps(), race), item) for item in ("jam", "oil")))

    assert outcomes == [Outcome.APPLIED] * 2
    items, version, _ = stored(app)
    assert (sorted(items), version) == (sorted([*earlier, "jam", "oil"]), len(earlier) + 2)
    assert sorted(scope.state.items for scope in scopes[:2]) == [[*earlier, "jam"], [*earlier, "oil"]]
    assert [scope.state.items for scope in scopes[2:]] == [items]


def test_within_one_relayer_a_key_runs_one_at_a_time_and_its_lock_is_freed(server_app):
    app, released, calls = server_app, Event(), []
    queues = wiring_of(app.real).environment.key_locks._queues

    def act(message, ctx):
        calls.append(message.item)
        if message.item != "other":
            released.wait()
        shop(message, ctx)

    def watch():
        wait_until(
            lambda: calls and [len(queue) for queue in list(queues.values())] == [3], what="three at the key lock"
        )
        deliver("other", key="8")
        inside = len(calls)
        released.set()
        return inside

    deliver = serve(app, act)
    assert together(watch, *(partial(deliver, item) for item in "abc"))[0] == 2
    assert (len(calls), stored(app)[1], queues) == (4, 3, {})


def test_four_workers_lose_no_update(server_apps):
    workers, items = [server_apps() for _ in range(4)], [f"item {number:02}" for number in range(60)]
    for worker in workers:
        serve(worker)
    app = workers[0]
    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker.worker(concurrency=2))
        for item in items:
            app.post(Added(item=item), correlation_id="7")
        wait_until(lambda: rows_in(app, "outbox") == 0, timeout=60, what="the queue to drain")
    assert (sorted(stored(app)[0]), stored(app)[1]) == (items, 60)


def test_a_dispatch_that_only_sends_is_checked_against_the_version_that_it_read(server_apps):
    app, other = server_apps(), server_apps()
    add, read, changed = serve(other), Event(), Event()

    def report(message, ctx):
        ctx.send(Note(text=" ".join(current_saga().state.items)))
        read.set()
        changed.wait()

    def change():
        read.wait()
        add("jam")
        changed.set()

    notes = collect_notes(app)
    add("tea")
    together(partial(serve(app, report), CheckedOut()), change)
    app.run_until_idle()
    assert notes == ["tea jam"]


def test_two_concurrent_completions_both_succeed_and_the_row_is_written_once(server_apps):
    app, (race, attempts) = server_apps(), racing(shop)
    serve(app)("tea")
    assert together(*(partial(serve(server_apps(), race), CheckedOut()) for _ in range(2))) == [Outcome.APPLIED] * 2
    assert (stored(app), len(attempts), len(app.sagas.history(Cart, 7))) == ((["tea"], 2, "completed"), 2, 2)


@pytest.mark.parametrize(
    ("conflicts", "outcome", "status"), [(2, Outcome.APPLIED, "completed"), (99, Outcome.DEAD_LETTERED, "active")]
)
def test_a_completion_has_three_attempts(server_app, server_url, conflicts, outcome, status):
    app, calls, writes = server_app, [], []
    deliver = serve(app, lambda message, ctx: (calls.append(message), shop(message, ctx)))
    deliver("tea")

    @event.listens_for(getattr(app.engine, "sync_engine", app.engine), "before_cursor_execute")
    def get_there_first(connection, cursor, statement, *rest):
        if re.match(r"UPDATE (public\.)?relayer_documents SET \w+=", statement):
            writes.append(statement)
            if len(writes) <= conflicts:
                servers.execute(server_url, "UPDATE relayer_documents SET saga_version = saga_version + 1")

    assert deliver(CheckedOut()) is outcome
    assert (len(writes), len(calls), stored(app)) == (3, 2, (["tea"], 4, status))
