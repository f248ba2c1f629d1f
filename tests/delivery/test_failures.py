"""What a failed attempt means for its message."""

import asyncio
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import literal, select, text

from relayer_sagas import Action, DatabaseUnavailableError, Envelope, Outcome, SagaNotFoundError, SagaStatus
from tests.delivery.shop import (
    AT_ONCE,
    HOUR,
    Counting,
    Note,
    Order,
    Ping,
    Pong,
    Step,
    dead_letter,
    deliver,
    fail,
    make_due,
    note,
    notes,
    open_shop,
    outbox,
)
from tests.support.apps import SyncApp, sleep
from tests.support.processes import wait_until


def test_by_default_a_message_is_retried_five_times_ever_later_then_dead_lettered(app):
    started = []

    def handler(ping: Ping, ctx):
        started.append((ctx.attempt, ctx.now))
        raise ValueError("no stock")

    pipeline = open_shop(app, app.consumer("pings").handler(handler))
    assert deliver(pipeline, Ping()) is Outcome.RETRYING
    for delay in (0.1, 1, 10, 60, 600):
        [row] = outbox(app)
        assert started[-1][1] <= row.due_at - timedelta(seconds=delay) <= datetime.now(UTC)
        make_due(app)
        app.run_until_idle()
    assert [attempt for attempt, _ in started] == [1, 2, 3, 4, 5, 6]
    assert (dead_letter(app).attempts, outbox(app)) == (6, [])


def test_a_retry_waits_in_the_database_and_jitter_spreads_it(apps):
    app, restarted = apps(), apps()
    open_shop(app, app.consumer("pings").handler(fail).retry([HOUR], jitter=0.5))
    app.post(*[Ping()] * 12)
    assert (app.run_until_idle(), app.run_until_idle()) == (12, 0)
    waits = [(row.due_at - row.created_at) / HOUR for row in outbox(app)]
    assert 0.5 <= min(waits) < max(waits) - 0.1 and max(waits) < 1.52
    restarted.consumer("pings").handler(note).build()
    make_due(app)
    assert (restarted.run_until_idle(), len(notes(app))) == (12, 12)


def test_the_first_rule_that_matches_decides(app, caplog):
    errors = {each.__name__: each for each in (KeyError, IndexError, OSError, TypeError, ValueError)}

    def handler(ping: Ping, ctx):
        raise errors[ping.text]("on purpose")

    builder = app.consumer("pings").handler(handler).retry([HOUR]).on_error(KeyError, Action.RETRY)
    pipeline = open_shop(
        app, builder.on_error(LookupError, Action.DISCARD).on_error((OSError, TypeError), Action.DEAD_LETTER)
    )
    assert {name: deliver(pipeline, Ping(name), id=name) for name in errors} == {
        "KeyError": Outcome.RETRYING,
        "IndexError": Outcome.DISCARDED,
        "OSError": Outcome.DEAD_LETTERED,
        "TypeError": Outcome.DEAD_LETTERED,
        "ValueError": Outcome.RETRYING,
    }
    assert "IndexError for pings is discarded" in caplog.text
    assert {deliver(pipeline, Ping(name), id=name) for name in errors} == {Outcome.DUPLICATE}


def test_an_exhausted_message_can_be_discarded(app):
    open_shop(app, app.consumer("pings").handler(fail).retry([AT_ONCE]).when_exhausted(Action.DISCARD))
    app.post(Ping())
    assert (app.run_until_idle(), outbox(app), app.dead_letters.find()) == (2, [], [])


def test_action_reject_rolls_the_transition_back_and_needs_an_active_saga(app):
    def decline(order, step, ctx):
        if step.name == "declined":
            ctx.send(Pong())
            raise PermissionError

    pipeline = open_shop(app, app.consumer("orders").saga(Counting(decline)).on_error(PermissionError, Action.REJECT))
    outcomes = [deliver(pipeline, step) for step in (Step(1), Step(1, "declined"), Step(2, "declined"))]
    assert outcomes == [Outcome.APPLIED, Outcome.REJECTED, Outcome.DEAD_LETTERED]
    app.run_until_idle()
    order = app.sagas.get(Order, 1)
    assert (order.count, order.saga_status, app.sagas.get(Order, 2), notes(app)) == (1, SagaStatus.REJECTED, None, [])


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_the_four_verbs_roll_back_past_any_except_and_any_rule(app, caught):
    verbs = {
        "retry": (lambda ctx: ctx.retry(after=HOUR), Outcome.RETRYING),
        "postpone": (lambda ctx: ctx.postpone(), Outcome.POSTPONED),
        "dead_letter": (lambda ctx: ctx.dead_letter("a person must look"), Outcome.DEAD_LETTERED),
        "discard": (lambda ctx: ctx.discard("spam"), Outcome.DISCARDED),
    }
    went_on = []

    def handler(ping: Ping, ctx):
        note(ping, ctx)
        ctx.send(Pong())
        with suppress(caught):
            verbs[ping.text][0](ctx)
        went_on.append(ping)

    pipeline = open_shop(app, app.consumer("pings").handler(handler).on_error(BaseException, Action.DISCARD))
    assert [deliver(pipeline, Ping(verb)) for verb in verbs] == [outcome for _, outcome in verbs.values()]
    retried, postponed = outbox(app)
    assert (retried.attempts, retried.due_at - retried.created_at, postponed.attempts) == (1, HOUR, 0)
    assert dead_letter(app).error.startswith("a person must look")
    assert notes(app) == [] and bool(went_on) == (caught is BaseException)


def test_ctx_retry_spends_attempts_so_it_cannot_loop_for_ever(app):
    def handler(ping: Ping, ctx):
        ctx.retry(after=AT_ONCE)

    open_shop(app, app.consumer("pings").handler(handler).retry([HOUR, HOUR]))
    app.post(Ping())
    assert (app.run_until_idle(), dead_letter(app).attempts) == (3, 3)


def test_a_body_that_does_not_decode_is_dead_lettered_at_once_with_its_bytes(app):
    told = []
    builder = app.consumer("orders").saga(Counting()).on_error(Exception, Action.DISCARD)
    pipeline = open_shop(app, builder.on_dead_letter(lambda *args: told.append(args)))
    bodies = [b"", b"\xff\xfe\0", b"{", b"[]", b'{"order_id": "seven"}', b'{"order_id": null}', b"[" * 100_000]
    envelopes = [Envelope(str(number), "shop.step", body) for number, body in enumerate(bodies)]
    assert {pipeline.deliver(envelope) for envelope in envelopes} == {Outcome.DEAD_LETTERED}
    found = [(each.envelope, each.attempts, each.error_type) for each in app.dead_letters.find()]
    assert found == [(envelope, 1, "DecodeError") for envelope in envelopes]
    assert told == []


def test_an_unknown_type_or_a_newer_version_is_retried(app):
    pipeline = open_shop(app, app.consumer("pings").handler(note).retry([AT_ONCE]))
    envelopes = [Envelope.of(Pong()), replace(Envelope.of(Ping()), version=2)]
    assert {pipeline.deliver(envelope) for envelope in envelopes} == {Outcome.RETRYING}
    app.run_until_idle()
    assert [(each.attempts, each.error_type) for each in app.dead_letters.find()] == [(2, "UnknownMessageError")] * 2


def test_a_message_that_cannot_start_its_saga_goes_to_the_failure_policy(app):
    strict = app.consumer("strict").saga(Counting()).on_error(SagaNotFoundError, Action.DEAD_LETTER).build()
    patient = open_shop(app, app.consumer("patient").saga(Counting()).retry([AT_ONCE]))
    assert deliver(strict, Step(7, "reply")) is Outcome.DEAD_LETTERED
    assert "no Order saga" in dead_letter(app).error and "'7'" in dead_letter(app).error
    assert [deliver(patient, step) for step in (Step(7, "reply"), Step(7))] == [Outcome.RETRYING, Outcome.APPLIED]
    app.run_until_idle()
    assert app.sagas.get(Order, 7).count == 2


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


def test_any_exception_can_be_retried_and_dead_lettered(app, caplog):
    errors = [
        ValueError("nul \0 and lone \ud800 and \x1b[2J\nforged line"),
        ValueError("x" * 1_000_000),
        UnprintableError(),
        ExceptionGroup("several", [ValueError("\0")]),
        SystemExit(3),
        asyncio.CancelledError(),
        DatabaseUnavailableError("some other database"),
        ConnectionResetError(),
        TimeoutError(),
    ]

    def handler(ping: Ping, ctx):
        raise errors[int(ping.text)]

    open_shop(app, app.consumer("pings").handler(handler).retry([AT_ONCE]))
    app.post(*(Ping(str(number)) for number in range(len(errors))))
    assert app.run_until_idle() == 2 * len(errors)
    found = app.dead_letters.find()
    assert [each.error_type for each in found] == [type(error).__name__ for error in errors]
    assert max(len(each.error) for each in found) < 100_000
    assert "\x1b" not in "".join(caplog.messages) and "\nforged" not in "".join(caplog.messages)


@pytest.mark.not_on_mysql("its drivers send any object as text")
def test_a_statement_that_the_driver_refuses_is_not_taken_for_an_outage(app):
    def handler(ping: Ping, ctx):
        ctx.session.execute(select(Note).where(Note.text == literal(object())))

    assert deliver(open_shop(app, app.consumer("pings").handler(handler).retry([])), Ping()) is Outcome.DEAD_LETTERED


def test_sys_exit_in_a_callback_ends_nothing(app):
    builder = app.consumer("pings").handler(fail).retry([]).on_dead_letter(lambda *_: sys.exit(1))
    assert deliver(open_shop(app, builder.settle(lambda *_: sys.exit(1))), Ping()) is Outcome.DEAD_LETTERED


def test_a_handler_that_outlasts_the_time_limit_commits_nothing_and_spends_an_attempt(app):
    def slow(ping: Ping, ctx):
        note(ping, ctx)
        sleep(0.3)

    open_shop(app, app.consumer("pings").handler(slow).time_limit(timedelta(seconds=0.2)).retry([HOUR]))
    app.post(Ping())
    assert app.run_until_idle() == 1
    [row] = outbox(app)
    assert (row.attempts, notes(app)) == (1, []) and row.last_error.startswith("TimeLimitError")


@pytest.mark.parametrize(("stalls", "limit", "kept"), [(1, 1.0, ["told"]), (9, 0.2, [])], ids=["once", "always"])
def test_a_callback_that_meets_a_stall_is_called_again_but_not_for_ever(app, stalls, limit, kept):
    calls = []

    def tell(ping, error, ctx):
        calls.append(ping)
        note(Ping("told"), ctx)
        if len(calls) <= stalls:
            sleep(limit + 0.1)

    builder = app.consumer("pings").handler(fail).retry([]).time_limit(timedelta(seconds=limit))
    assert deliver(open_shop(app, builder.on_dead_letter(tell)), Ping()) is Outcome.DEAD_LETTERED
    assert notes(app) == kept and len(calls) <= 3


def test_the_server_ends_a_statement_at_the_time_limit(postgres_app):
    def slow(ping: Ping, ctx):
        ctx.session.execute(text("SELECT pg_sleep(600)"))

    builder = postgres_app.consumer("pings").handler(slow).time_limit(timedelta(seconds=0.3)).retry([])
    assert deliver(open_shop(postgres_app, builder), Ping()) is Outcome.DEAD_LETTERED
    assert dead_letter(postgres_app).error_type == "TimeLimitError"
    assert postgres_app.scalars("SHOW statement_timeout") == ["0"]


def test_a_connection_that_the_server_ended_for_idling_counts_as_the_time_limit(postgres_url):
    app = SyncApp(postgres_url)

    def idle(ping: Ping, ctx):
        pid = ctx.session.scalar(text("SELECT pg_backend_pid()"))
        wait_until(lambda: not app.scalars(f"SELECT 1 FROM pg_stat_activity WHERE pid = {pid}"), interval=0.2)
        note(ping, ctx)

    open_shop(app, app.consumer("pings").handler(idle).time_limit(timedelta(seconds=0.2)).retry([]))
    app.post(Ping())
    assert app.run_until_idle() == 1
    assert dead_letter(app).error_type == "TimeLimitError"
    app.close()
