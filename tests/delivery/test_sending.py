"""`app.send` inside the application's own transaction."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from uuid import UUID

import pytest
from sqlalchemy import event, text
from sqlalchemy.exc import DBAPIError, IntegrityError

from relayer_sagas import ConfigurationError, Envelope, MessageError, Outcome, RelayerError, message
from tests.delivery.shop import (
    HOUR,
    Counting,
    Note,
    Ping,
    Pong,
    Step,
    deliver,
    make_due,
    note,
    notes,
    once,
    open_shop,
    outbox,
)
from tests.support.processes import wait_until


@pytest.fixture
def shop(app):
    open_shop(app)
    return app


def delivered(app):
    app.run_until_idle()
    return notes(app)


def listen(session, name, listener):
    event.listen(getattr(session, "sync_session", session), name, listener)


def test_a_send_commits_with_the_callers_work_and_does_no_io_before(shop):
    with shop.session() as session, session.begin():
        session.add(Note(text="mine"))
        sent = shop.send(session, Pong())
        assert session.scalar(text("SELECT count(*) FROM relayer_outbox")) == 0
    assert UUID(sent).version == 7
    assert [row.message_id for row in outbox(shop)] == [sent]
    assert delivered(shop) == ["mine", "pong"]


def test_a_reused_session_sends_only_what_each_committed_transaction_sent(shop):
    with shop.session() as session:
        for ending in ("rollback", "commit", "close", "commit", "reset", "commit"):
            shop.send(session, Pong(ending))
            getattr(session, ending)()
        session.commit()
    assert delivered(shop) == ["commit"] * 3


def test_a_commit_whose_last_flush_fails_sends_nothing(shop):
    with shop.session() as session:
        shop.send(session, Pong())
        session.add(Note(text=None))
        with pytest.raises(IntegrityError):
            session.commit()
        session.rollback()
        session.commit()
    assert outbox(shop) == []


def test_a_savepoint_that_rolls_back_takes_its_sends_at_any_depth(shop):
    with shop.session() as session, session.begin():
        with session.begin_nested() as savepoint:
            shop.send(session, Pong("first, undone"))
            savepoint.rollback()
        shop.send(session, Pong("before"))
        with session.begin_nested() as outer:
            with session.begin_nested():
                shop.send(session, Pong("released into one that is undone"))
            outer.rollback()
        with session.begin_nested():
            shop.send(session, Pong("kept"))
            with suppress(IntegrityError), session.begin_nested():
                shop.send(session, Pong("its flush fails"))
                session.add(Note(text=None))
        shop.send(session, Pong("after"))
    assert delivered(shop) == ["before", "kept", "after"]


def test_a_released_savepoint_is_undone_with_its_transaction(shop):
    with shop.session() as session:
        with session.begin_nested():
            session.add(Note(text="mine"))
            shop.send(session, Pong())
        session.rollback()
    assert delivered(shop) == []


@pytest.mark.parametrize("name", ["before_flush", "after_flush", "before_commit"])
def test_a_session_listener_can_send(shop, name):
    for has_sent, has_savepoint in [(False, False), (True, False), (False, True), (True, True)]:
        with shop.session() as session, session.begin():
            if has_sent:
                shop.send(session, Pong("earlier"))
            listen(session, name, once(lambda session, *_: shop.send(session, Pong("heard"))))
            if has_savepoint:
                with session.begin_nested():
                    session.add(Note(text="mine"))
            else:
                session.add(Note(text="mine"))
    assert sorted(delivered(shop)) == ["earlier"] * 2 + ["heard"] * 4 + ["mine"] * 4


def test_a_listener_that_sends_after_the_commit_is_told_that_it_is_too_late(shop):
    with shop.session() as session:
        listen(session, "after_commit", once(lambda session: shop.send(session, Pong())))
        session.add(Note(text="mine"))
        with pytest.raises(RelayerError, match="commit"):
            session.commit()
    assert outbox(shop) == []


def test_work_never_commits_without_the_sends_that_could_not_be_written(shop):
    shop.execute("ALTER TABLE relayer_outbox RENAME TO elsewhere")
    with shop.session() as session:
        session.add(Note(text="mine"))
        shop.send(session, Pong())
        with pytest.raises((DBAPIError, ConfigurationError)):
            session.commit()
        with suppress(Exception):
            session.commit()
    assert notes(shop) == []


def test_a_send_makes_one_row_for_each_consumer_and_an_id_applies_once_for_each(app):
    app.consumer("second").handler(note).build()
    open_shop(app, app.consumer("first").handler(note))
    app.post(Ping(), Ping(), id="42")
    assert sorted(row.consumer for row in outbox(app)) == ["first", "first", "second", "second"]
    assert delivered(app) == ["ping", "ping"]
    app.post(Ping(), id="42")
    assert delivered(app) == ["ping", "ping"]
    assert outbox(app) == []


def test_the_same_id_from_another_source_or_tenant_is_another_message(shop):
    for options in ({}, {"source": "stripe"}, {"tenant": "acme"}, {"source": "stripe"}):
        shop.post(Pong(), id="42", **options)
    assert delivered(shop) == ["pong"] * 3


def test_the_envelope_arrives_as_it_was_sent(app):
    seen = []

    def look(ping: Ping, ctx):
        seen.append((ping, ctx.envelope))

    open_shop(app, app.consumer("looks").handler(look))
    awkward = "'; \\ \" %s :name $1 \N{SNOWMAN}"
    fields = {"id": awkward, "source": awkward, "tenant": awkward, "correlation_id": awkward}
    fields["headers"] = {"nul\0": "a\0b", "lone": "\ud800"}
    app.post(Ping("a\0b" + awkward), **fields)
    app.run_until_idle()
    assert seen == [(Ping("a\0b" + awkward), Envelope.of(Ping("a\0b" + awkward), **fields))]


def test_a_sagas_sends_carry_its_key_and_a_handlers_inherit_it(app):
    seen = []

    def reply(ping: Ping, ctx):
        seen.append(ctx.envelope)
        ctx.send(Pong())

    app.consumer("replies").handler(reply).build()
    orders = open_shop(app, app.consumer("orders").saga(Counting(lambda order, step, ctx: ctx.send(Ping()))))
    deliver(orders, Step(7), id="first", tenant="acme", correlation_id="other")
    with app.worker(consumers=["replies"]):
        wait_until(lambda: [row.consumer for row in outbox(app)] == ["pongs"])
    [ping], [pong] = seen, outbox(app)
    assert (ping.correlation_id, ping.causation_id, ping.tenant) == ("7", "first", "acme")
    assert (pong.correlation_id, pong.causation_id, pong.tenant) == ("7", ping.id, "acme")


def test_a_scheduled_send_waits_until_its_time_in_any_zone(shop):
    tokyo, now = timezone(timedelta(hours=9)), datetime.now(UTC)
    shop.post(Pong("after"), after=HOUR)
    shop.post(Pong("at"), at=(now + HOUR).astimezone(timezone(timedelta(hours=-5))))
    shop.post(Pong("past"), at=(now - HOUR).astimezone(tokyo))
    assert delivered(shop) == ["past"]
    after, at = outbox(shop)
    assert after.due_at - after.created_at == HOUR
    assert at.due_at == now + HOUR
    make_due(shop)
    assert delivered(shop) == ["past", "after", "at"]


@message("shop.vip-ping")
@dataclass
class VipPing(Ping):
    pass


@dataclass
class UndecoratedPing(Ping):
    pass


def test_a_subclass_reaches_only_consumers_of_its_own_name(app):
    def greet(ping: VipPing, ctx):
        ctx.session.add(Note(text="vip"))

    app.consumer("vips").handler(greet).build()
    open_shop(app, app.consumer("pings").handler(note))
    app.post(VipPing())
    assert delivered(app) == ["vip"]


def test_a_refused_send_names_the_cause_and_leaves_the_transaction_usable(apps):
    app = apps(max_body_size=100, max_headers_size=50)
    open_shop(app, app.consumer("orders").saga(Counting()))
    refusals = [
        (Ping(), {}, r"Nothing would receive Ping.*consumer"),
        (UndecoratedPing(), {}, r"UndecoratedPing.*@message"),
        (Pong("x" * 100), {}, "max_body_size"),
        (Pong(), {"headers": {"long": "x" * 50}}, "max_headers_size"),
        (Pong(), {"id": ""}, "id"),
        (Pong(), {"id": "a\0b"}, "id"),
        (Pong(), {"correlation_id": "x" * 256}, "255"),
        (Step(None), {}, "order_id"),
        (Pong(), {"at": datetime(2030, 1, 1)}, "naive|zone|aware"),  # noqa: DTZ001
        (Pong(), {"after": 5}, "timedelta"),
        (Pong(), {"after": timedelta.max}, "after"),
        (Pong(), {"after": HOUR, "at": datetime.now(UTC)}, "after"),
    ]
    with app.session() as session, session.begin():
        for refused, options, cause in refusals:
            with pytest.raises(MessageError, match=cause):
                app.send(session, refused, **options)
        app.send(session, Pong())
    assert delivered(app) == ["pong"]


def test_a_body_may_be_exactly_4_mib_and_no_more(app):
    sizes = []

    def measure(ping: Ping, ctx):
        sizes.append(len(ctx.envelope.body))

    pipeline = open_shop(app, app.consumer("measures").handler(measure))
    largest = "x" * (4 * 2**20 - len(Envelope.of(Ping("")).body))
    app.post(Ping(largest))
    with pytest.raises(MessageError, match="4,194,304"):
        app.post(Ping(largest + "x"))
    with pytest.raises(MessageError, match="4,194,304"):
        deliver(pipeline, Ping(largest + "x"))
    with pytest.raises(MessageError, match="65,536"):
        app.post(Ping(), headers={"long": "x" * 2**16})
    app.run_until_idle()
    assert sizes == [4 * 2**20]


def test_a_message_that_took_a_low_number_and_commits_late_is_still_delivered(server_app):
    app = server_app
    open_shop(app)

    def overtake(session):
        assert session.scalar(text("SELECT count(*) FROM relayer_outbox")) == 1
        app.post(Pong("fast"))
        assert delivered(app) == ["fast"]

    with app.session() as slow, slow.begin():
        app.send(slow, Pong("slow"))
        listen(slow, "before_commit", overtake)
    assert [row.seq for row in outbox(app)] == [1]
    assert delivered(app) == ["fast", "slow"]


def test_app_send_on_a_deliverys_session_belongs_to_that_delivery(app):
    def forward(ping: Ping, ctx):
        app.send(ctx.session, Pong(ping.text))
        if ping.text == "undone":
            ctx.discard("changed my mind")

    pipeline = open_shop(app, app.consumer("forwards").handler(forward))
    assert [deliver(pipeline, Ping(text)) for text in ("undone", "kept")] == [Outcome.DISCARDED, Outcome.APPLIED]
    assert delivered(app) == ["kept"]
