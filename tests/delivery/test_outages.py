"""An outage spends no attempt, and the inbox says whether a commit went through."""

import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import make_url, select

from relayer_sagas import Action, DatabaseUnavailableError, Outcome, SagaStatus
from tests.delivery.shop import (
    Counting,
    Order,
    Ping,
    Pong,
    Step,
    dead_letter,
    deliver,
    fail,
    note,
    notes,
    once,
    open_shop,
    outbox,
)
from tests.support.apps import Apps
from tests.support.processes import wait_until
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(postgres_url):
    with Proxy(postgres_url) as proxy:
        yield proxy


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_lost_reply_to_the_last_attempts_commit_applies_once_and_rejects_nothing(proxy, server_apps, is_queued):
    app, lost = server_apps(proxy.url), []

    def lose_reply(order, step, ctx):
        if step.name == "unlucky":
            ctx.send(Pong())
            lost.append(proxy.lose_commit_reply())

    pipeline = open_shop(app, app.consumer("orders").saga(Counting(lose_reply)).retry([]).when_exhausted(Action.REJECT))
    deliver(pipeline, Step(1))
    if is_queued:
        app.post(Step(1, "unlucky"))
    else:
        assert deliver(pipeline, Step(1, "unlucky")) in (Outcome.APPLIED, Outcome.DUPLICATE)
    app.run_until_idle()
    order = app.sagas.get(Order, 1)
    assert [event.is_set() for event in lost] == [True]
    assert (order.count, order.saga_status, notes(app), app.dead_letters.find()) == (2, SagaStatus.ACTIVE, ["pong"], [])


def test_a_lost_reply_to_a_dead_letters_commit_makes_one_dead_letter(proxy, server_apps):
    app, lost = server_apps(proxy.url), []

    def tell(ping, error, ctx):
        ctx.send(Pong())
        lost.append(proxy.lose_commit_reply())

    pipeline = open_shop(app, app.consumer("pings").handler(fail).retry([]).on_dead_letter(tell))
    deliver(pipeline, Ping())
    app.run_until_idle()
    assert ([event.is_set() for event in lost], dead_letter(app).attempts, notes(app)) == ([True], 1, ["pong"])


def test_a_connection_cut_in_a_handler_spends_no_attempt_whatever_the_handler_raises(proxy, server_apps):
    app, cut = server_apps(proxy.url), once(proxy.cut)

    def handler(ping: Ping, ctx):
        note(ping, ctx)
        cut()
        try:
            ctx.session.execute(select(1))
        except Exception:
            raise ValueError from None

    pipeline = open_shop(app, app.consumer("pings").handler(handler).on_error(Exception, Action.DEAD_LETTER))
    assert (deliver(pipeline, Ping()), notes(app)) == (Outcome.APPLIED, ["ping"])


def test_a_worker_starts_on_a_pool_whose_connections_an_earlier_outage_closed(proxy, server_apps):
    app = server_apps(proxy.url)
    open_shop(app, app.consumer("pings").handler(note))
    app.post(Ping())
    assert proxy.cut()
    with app.worker():
        wait_until(lambda: notes(app))
    assert notes(app) == ["ping"]


@pytest.mark.parametrize("then_fails", [False, True])
def test_deliver_raises_in_an_outage_so_that_the_caller_does_not_acknowledge(proxy, server_apps, then_fails):
    app, settled = server_apps(proxy.url), []
    go_down = once(lambda: (proxy.refuse(), proxy.cut(), then_fails and 1 / 0))

    def handler(ping: Ping, ctx):
        note(ping, ctx)
        go_down()

    builder = app.consumer("pings").handler(handler).retry([]).settle(lambda _, outcome: settled.append(outcome))
    pipeline = open_shop(app, builder)
    with pytest.raises(DatabaseUnavailableError):
        deliver(pipeline, Ping(), id="1")
    proxy.accept()
    deliver(pipeline, Ping(), id="1")
    assert (settled, notes(app)) == ([Outcome.APPLIED], ["ping"])


def test_a_busy_sqlite_file_is_an_outage(sqlite_url, api):
    with Apps(f"{sqlite_url}?timeout=0.01", api, "") as apps:
        app = apps()
        pipeline = open_shop(app, app.consumer("pings").handler(note).retry([]))
        app.post(Ping("queued"))
        with closing(sqlite3.connect(make_url(sqlite_url).database)) as writer:
            writer.execute("BEGIN IMMEDIATE")
            for use in (app.run_until_idle, lambda: deliver(pipeline, Ping())):
                with pytest.raises(DatabaseUnavailableError, match="locked"):
                    use()
        assert [row.attempts for row in outbox(app)] == [0]
        assert (app.run_until_idle(), notes(app)) == (1, ["queued"])


def test_replay_and_discard_on_a_busy_sqlite_file_raise_an_outage_and_keep_the_dead_letter(sqlite_url, api):
    with Apps(f"{sqlite_url}?timeout=0.01", api, "") as apps:
        app = apps()
        deliver(open_shop(app, app.consumer("pings").handler(fail).retry([])), Ping())
        letter = dead_letter(app)
        with closing(sqlite3.connect(make_url(sqlite_url).database)) as writer:
            writer.execute("BEGIN IMMEDIATE")
            for change in (app.dead_letters.replay, app.dead_letters.discard):
                with pytest.raises(DatabaseUnavailableError, match="locked"):
                    change(letter.id)
        assert dead_letter(app).id == letter.id
