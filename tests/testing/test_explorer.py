from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from sqlalchemy import text

from relayer_sagas import Action, Relayer, Saga, SagaDocument
from relayer_sagas.testing import HarnessError, explore, replay
from relayer_sagas.testing.exploration import explorer
from tests.testing import trips
from tests.testing.shop import (
    CARD,
    NOWHERE,
    ChargeCard,
    Checkout,
    Note,
    Order,
    OrderPlaced,
    PaymentCaptured,
    PaymentOverdue,
    Ping,
    Pong,
    ReleaseStock,
    Ship,
    app_of,
    notes,
    paid_or_undone,
    shop,
)
from tests.testing.test_flaws import KeepsLateMoney

MINUTE = timedelta(minutes=1)
POLLS = {ChargeCard: [Pong(), PaymentCaptured()]}


def polling(on_poll):
    def transition(self, order, message, ctx):
        if isinstance(message, PaymentCaptured):
            ctx.complete()
        elif isinstance(message, Pong):
            ctx.set_timeout("poll", Ping(), after=MINUTE)
        elif on_poll(order, ctx):
            ctx.reject("enough")
        else:
            ctx.send(ChargeCard(), id=str(uuid4()))

    return app_of(transition)


def statuses(app, replies=POLLS, **options):
    seen = set()
    report = explore(app, [OrderPlaced()], lambda h: seen.add(h.state(Order, 7).saga_status), replies, **options)
    assert report.ok and report.exhaustive, report
    return seen


def test_a_report_tells_the_story_and_prints_a_call_that_replays_it():
    app, replies = shop(KeepsLateMoney()), CARD
    report = explore(app, start=[OrderPlaced()], check=paid_or_undone, replies=replies)
    assert report.trace[:6] == [
        "checkout gets OrderPlaced(id=7): sends ReserveStock(id=7)",
        "warehouse gets ReserveStock(id=7): sends StockReserved(id=7)",
        "checkout gets StockReserved(id=7): sends ChargeCard(id=7); sets the timeout 'payment'",
        "ChargeCard(id=7) is answered with PaymentCaptured(id=7)",
        "the timeout 'payment' fires after 15 min; checkout gets PaymentOverdue(id=7): rejects the saga (unpaid)",
        "checkout gets PaymentCaptured(id=7), late: sends nothing",
    ]
    with pytest.raises(AssertionError, match=r"(?s)10\. checkout finishes compensating.*replay\("):
        assert report.ok, report
    call = report.partition("To replay it as a test:")[2].strip()
    with pytest.raises(AssertionError, match="money was not given back"):
        eval(call, globals(), {"app": app, "replies": replies})
    eval(call, globals(), {"app": shop(Checkout()), "replies": replies})


def test_a_loop_ends_though_it_generates_ids_and_timestamps():
    def stamp(order, ctx):
        order.step = f"{uuid4()} {ctx.idempotency_key} {ctx.now} {ctx.now + MINUTE} {datetime.now(UTC).isoformat()}"

    assert statuses(polling(stamp)) == {"completed"}


def test_a_saga_that_decides_by_the_clock_is_followed_until_it_does():
    def is_late(order, ctx):
        if ctx.is_new:
            order.step = ctx.now.isoformat()
        return ctx.now - datetime.fromisoformat(order.step) > 3 * MINUTE

    assert statuses(polling(is_late)) == {"completed", "rejected"}


def test_a_saga_that_decides_by_its_version_is_followed_until_it_does():
    assert statuses(polling(lambda order, ctx: (order.saga_version or 0) > 6)) == {"completed", "rejected"}


def test_a_generated_id_keeps_its_relation_to_the_reply_that_it_awaits():
    def transition(self, order, message, ctx):
        if ctx.is_new:
            ctx.send(ChargeCard())
            order.step = ctx.send(ChargeCard())
        elif ctx.envelope.causation_id == order.step:
            ctx.complete()
        else:
            ctx.reject("the stale reply came first")

    assert statuses(app_of(transition), {ChargeCard: [Pong()]}) == {"completed", "rejected"}


def test_a_failure_that_a_retry_mends_is_no_flaw():
    def transition(self, order, message, ctx):
        if ctx.attempt < 3:
            raise ConnectionError
        ctx.complete()

    assert statuses(app_of(transition), {}) == {"completed"}


def test_a_held_message_that_nothing_releases_reaches_its_limit():
    def transition(self, order, message, ctx):
        if not ctx.is_new:
            ctx.postpone()
        ctx.send(Ping())

    report = explore(app_of(transition), [OrderPlaced()])
    assert "postponed for longer than its limit" in report.problem
    assert report.steps == ["OrderPlaced", "Ping", "Ping expires"]
    rejecting = app_of(transition, lambda consumer: consumer.hold_early(MINUTE, then=Action.REJECT))
    assert statuses(rejecting, {}) == {"rejected"}


def test_the_trace_to_a_dead_letter_leaves_out_replies_that_play_no_part():
    def transition(self, order, message, ctx):
        if not ctx.is_new:
            ctx.dead_letter("no\x1b[2J\nway")
        ctx.send(ChargeCard())
        ctx.send(Ping())

    report = explore(app_of(transition), [OrderPlaced()], replies={ChargeCard: [None]})
    assert report.steps == ["OrderPlaced", "Ping"]
    assert "\x1b" not in report and "\nway" not in report


def test_past_its_budget_it_says_so_and_samples_by_seed():
    def sampled(seed):
        seen = []
        check = lambda h: seen.append(h.sent(trips.Cancel | trips.Refused))  # noqa: E731
        report = explore(app, [trips.Requested(1)], check, trips.REPLIES, max_states=5, samples=4, seed=seed)
        assert (report.ok, report.exhaustive, report.states) == (True, False, 5)
        assert "NOT EXHAUSTIVE" in report and f"4 random orders were tried too (seed={seed})" in report
        return seen

    app = trips.travel_agency("car", "bed")
    assert sampled(1) == sampled(1) != sampled(2)


def test_a_flaw_beyond_the_budget_is_found_by_sampling():
    report = explore(shop(KeepsLateMoney()), [OrderPlaced()], paid_or_undone, CARD, max_states=3)
    assert not report.ok and "not surely the shortest" in report


def test_a_saga_that_counts_forever_meets_a_budget_and_the_check_is_reported_unreached():
    def transition(self, order, message, ctx):
        order.step += "."
        ctx.send(Ping())

    for budget in ({"max_steps": 12}, {"max_steps": 12, "max_states": 5}):
        report = explore(app_of(transition), [OrderPlaced()], paid_or_undone, **budget)
        assert not (report.ok or report.exhaustive) and "never reached" in report.problem, report


def test_messages_that_multiply_forever_do_not_get_the_whole_budget(monkeypatch):
    def transition(self, order, message, ctx):
        ctx.send(Ping())
        ctx.send(Ping())

    monkeypatch.setattr(explorer, "_PATIENCE", 50)
    report = explore(app_of(transition), [OrderPlaced()], max_steps=30)
    assert "never reached: no order came to rest within max_steps=30" in report.problem and report.states <= 60, report


def test_a_story_that_is_only_long_is_searched_to_its_end(monkeypatch):
    def transition(self, order, message, ctx):
        order.step += "."
        ctx.complete() if order.step.count(".") == 60 else ctx.send(Ping())

    monkeypatch.setattr(explorer, "_PATIENCE", 10)
    assert statuses(app_of(transition), {}) == {"completed"}


def test_deliveries_that_find_no_new_state_count_against_the_budget():
    replies = {ChargeCard: [Pong()] * 60}
    app = app_of(lambda self, order, message, ctx: ctx.send(ChargeCard()) if ctx.is_new else ctx.complete())
    assert explore(app, [OrderPlaced()], replies=replies, max_states=7).exhaustive
    report = explore(app, [OrderPlaced()], replies=replies, max_states=5, samples=1)
    assert not report.exhaustive and "stopped at 50 deliveries, which is what max_states=5 allows" in report, report


def test_an_endless_branch_beside_one_that_ends_is_not_exhaustive():
    def count(order, ctx):
        order.step += "."

    report = explore(polling(count), [OrderPlaced()], replies=POLLS, max_steps=10)
    assert report.ok and not report.exhaustive and "still going after max_steps=10" in report


def test_setup_can_start_from_a_saga_in_mid_flight_and_the_check_may_write():
    def setup(h):
        h.given(Order(id=7, step="paying"), timeouts={"payment": (PaymentOverdue(), MINUTE)})

    def check(h):
        seen.add((h.state(Order, 7).saga_status, len(notes(h))))
        with h.session() as session:
            session.add(Note(text="from the check"))

    seen = set()
    assert explore(shop(), [PaymentCaptured()], check, setup=setup).exhaustive
    assert seen == {("completed", 0), ("rejected", 0)}


TRIGGER = {
    "sqlite": ["CREATE TRIGGER echo AFTER INSERT ON notes BEGIN INSERT INTO echoes (note) VALUES (new.id); END"],
    "postgresql": [
        "CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN INSERT INTO echoes (note) VALUES (new.id); RETURN new; END'",
        "CREATE TRIGGER echo AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION echo()",
    ],
}


@pytest.mark.direct_connection
@pytest.mark.not_on_mysql("no explorer")
def test_going_back_fires_no_trigger_breaks_no_foreign_key_and_rewinds_sequences(url):
    def note(event: Ship, ctx):
        ctx.session.add(Note(text=str(event.id)))

    def setup(h):
        echoes = (
            "CREATE TABLE echoes (note integer REFERENCES notes ON DELETE RESTRICT, "
            "twice integer GENERATED ALWAYS AS (note * 2) STORED)"
        )
        with h.session() as session:
            for sql in (echoes, *TRIGGER[h.app.engine.name]):
                session.execute(text(sql))

    def check(h):
        with h.session() as session:
            assert sorted(session.scalars(text("SELECT twice FROM echoes"))) == [2, 4, 6]
        seen.add("".join(notes(h)))

    app, seen = shop(), set()
    app.consumer("notes").handler(note).build()
    report = explore(app, [Ship(1), Ship(2), Ship(3)], check, setup=setup, url=url)
    assert report.exhaustive and len(seen) == 6, report


class Cart(SagaDocument, name="cart"):
    items: str = ""


class Filling(Saga[Cart, Ping | Pong]):
    def create(self, message, ctx):
        return Cart()

    def transition(self, cart, message, ctx):
        cart.items += type(message).__name__
        if cart.items == "PingPong":
            ctx.complete()


def carts():
    app = Relayer(NOWHERE)
    app.consumer("carts").saga(Filling()).build()
    return app


def test_a_document_that_is_left_active_is_found():
    report = explore(carts(), [Ping(), Pong()])
    assert report.steps == ["Pong", "Ping"] and "Cart 7 is still active" in report.problem


def test_replies_that_were_never_asked_for_are_pointed_out():
    report = explore(shop(), [OrderPlaced()], replies=CARD | {Ship: [None], ReleaseStock: [None]})
    assert report.ok and "Replies are listed for Ship, which nothing sent" in report


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"start": OrderPlaced()}, "is a list of messages"),
        ({"start": [Ship()]}, "nothing to explore"),
        ({"start": [ChargeCard()], "replies": {ChargeCard: lambda command: Pong()}}, "must be a list"),
        ({"start": [ChargeCard()], "replies": {ChargeCard: []}}, "must be a list"),
        ({"start": [OrderPlaced()], "check": True}, "is a function"),
        ({"start": [OrderPlaced()], "setup": lambda h: h.conflict(Ping)}, "one order only"),
        ({"start": [OrderPlaced()], "max_states": 0}, "whole number"),
    ],
)
def test_misuse_names_the_fix(arguments, complaint):
    with pytest.raises(HarnessError, match=complaint):
        explore(shop(), **arguments)


def test_a_replay_that_no_longer_fits_says_what_could_happen():
    with pytest.raises(HarnessError, match=r"Step 2, 'Ping', cannot happen. These could: 'ReserveStock'"):
        replay(shop(), ["OrderPlaced", "Ping"], start=[OrderPlaced()])
