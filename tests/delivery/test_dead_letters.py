from datetime import UTC, datetime

import pytest
from sqlalchemy import text

from relayer_sagas import DeadLetterNotFoundError, Envelope, Outcome
from tests.delivery.shop import AT_ONCE, Ping, Pong, dead_letter, deliver, fail, note, notes, open_shop, outbox
from tests.support.apps import Barrier, together


def test_a_dead_letter_keeps_the_envelope_consumer_traceback_and_attempts(app):
    pipeline = open_shop(app, app.consumer("pings").handler(fail).retry([AT_ONCE]))
    envelope = Envelope.of(
        Ping("stock"), source="s", tenant="t", correlation_id="c", causation_id="d", headers={"h": "\0"}
    )
    before = datetime.now(UTC)
    pipeline.deliver(envelope)
    app.run_until_idle()
    found = dead_letter(app)
    assert (found.envelope, found.consumer, found.attempts) == (envelope, "pings", 2)
    assert found.error.startswith("ValueError: no stock") and ", in fail\n" in found.error
    assert before <= found.failed_at <= datetime.now(UTC)
    assert app.dead_letters.get(str(found.id)) == found


def test_find_filters_and_pages(app):
    first = app.consumer("first").handler(fail).retry([]).build()
    second = open_shop(app, app.consumer("second").handler(fail).retry([]))
    deliver(first, Ping(), id="a", tenant="acme")
    deliver(second, Ping(), id="b")
    deliver(second, Pong(), id="c", tenant="acme")

    def ids(**filters):
        return "".join(each.envelope.id for each in app.dead_letters.find(**filters))

    assert [ids(), ids(consumer="second"), ids(type="shop.ping"), ids(tenant="acme")] == ["abc", "bc", "ab", "ac"]
    assert [ids(consumer="second", tenant="acme"), ids(error_type="ValueError"), ids(consumer="%")] == ["c", "ab", ""]
    assert [ids(limit=2), ids(limit=1, after=app.dead_letters.find()[0].id)] == ["ab", "b"]


def test_a_replay_reaches_only_its_consumer_with_all_its_attempts_and_the_same_idempotency_key(app):
    seen, keys, outage = [], [], [True]

    def charge(ping: Ping, ctx):
        seen.append((ctx.attempt, ctx.idempotency_key))
        if outage:
            raise ConnectionError

    def audit(ping: Ping, ctx):
        keys.append(ctx.idempotency_key)

    app.consumer("audit").handler(audit).build()
    pipeline = open_shop(app, app.consumer("charges").handler(charge).retry([AT_ONCE]))
    app.post(Ping(), id="1")
    app.run_until_idle()
    assert deliver(pipeline, Ping(), id="1") is Outcome.DUPLICATE
    for _ in range(2):
        app.dead_letters.replay(dead_letter(app).id)
        app.run_until_idle()
        outage.clear()
    key = seen[0][1]
    assert seen == [(1, key), (2, key), (1, key), (2, key), (1, key)]
    assert len(keys) == 1 and key not in keys
    assert (app.dead_letters.find(), deliver(pipeline, Ping(), id="1")) == ([], Outcome.DUPLICATE)


def test_a_discarded_dead_letter_is_logged_and_never_comes_back(app, caplog):
    pipeline = open_shop(app, app.consumer("pings").handler(fail).retry([]))
    deliver(pipeline, Ping(), id="first")
    gone = dead_letter(app).id
    app.dead_letters.discard(gone)
    assert "first for pings, is discarded" in caplog.text
    assert deliver(pipeline, Ping(), id="first") is Outcome.DUPLICATE
    deliver(pipeline, Ping(), id="second")
    for act in (app.dead_letters.get, app.dead_letters.replay, app.dead_letters.discard):
        for missing in (gone, "nonsense", 2**70, -1):
            with pytest.raises(DeadLetterNotFoundError):
                act(missing)
    assert dead_letter(app).envelope.id == "second"


def test_of_several_replays_at_once_one_succeeds(app):
    deliver(open_shop(app, app.consumer("pings").handler(fail).retry([])), Ping())
    number, start = dead_letter(app).id, Barrier(4)

    def replay():
        start.wait()
        try:
            app.dead_letters.replay(number)
        except DeadLetterNotFoundError:
            return False
        return True

    assert (sum(together(*[replay] * 4)), len(outbox(app))) == (1, 1)


def test_two_queued_copies_of_a_failing_message_make_one_dead_letter(app):
    open_shop(app, app.consumer("pings").handler(fail).retry([AT_ONCE]))
    app.post(Ping(), Ping(), id="1")
    app.run_until_idle()
    assert (dead_letter(app).attempts, outbox(app)) == (2, [])


def test_on_dead_letter_writes_and_sends_with_the_dead_letter(app):
    def tell(ping, error, ctx):
        note(ping, ctx)
        ctx.send(Pong(repr(error)))

    open_shop(app, app.consumer("pings").handler(fail).retry([AT_ONCE]).on_dead_letter(tell))
    app.post(Ping("stock"))
    app.run_until_idle()
    assert (notes(app), dead_letter(app).attempts) == (["stock", "ValueError('no stock')"], 2)


def test_a_dead_letter_stays_whatever_on_dead_letter_does(app, caplog):
    mishaps = {
        "raises": lambda ctx: 1 / 0,
        "commits": lambda ctx: ctx.session.commit(),
        "bad SQL": lambda ctx: ctx.session.execute(text("SELECT * FROM missing")),
        "discards": lambda ctx: ctx.discard("no"),
    }

    def tell(ping, error, ctx):
        note(ping, ctx)
        ctx.send(Pong())
        mishaps[ping.text](ctx)

    pipeline = open_shop(app, app.consumer("pings").handler(fail).retry([]).on_dead_letter(tell))
    assert {deliver(pipeline, Ping(name)) for name in mishaps} == {Outcome.DEAD_LETTERED}
    app.post(*map(Ping, mishaps))
    app.run_until_idle()
    assert [each.error_type for each in app.dead_letters.find()] == ["ValueError"] * 8
    assert (notes(app), outbox(app)) == ([], []) and "ZeroDivisionError" in caplog.text
