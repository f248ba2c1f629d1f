"""Flaws that only a crash, a repeated reply or a late moment shows. Each is found, replays, and has a mended twin."""

from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import select
from sqlalchemy.orm import Session

from relayer_sagas import Action, AsyncRelayer, Relayer
from relayer_sagas.testing import HarnessError, explore, replay
from tests.testing.shop import (
    NOWHERE,
    CardDeclined,
    ChargeCard,
    Note,
    Order,
    OrderPlaced,
    PaymentCaptured,
    PaymentOverdue,
    Ping,
    Pong,
    RefundCard,
    Ship,
    app_of,
    notes,
)
from tests.testing.twins import found_and_mended

MINUTE = timedelta(minutes=1)
PAID = {ChargeCard: [PaymentCaptured()]}


def charge(session, key, *, remembers):
    if not (remembers and session.scalar(select(Note).filter_by(text=key))):
        session.add(Note(text=key))


def payments(*, remembers, then=lambda ctx: ctx.send(PaymentCaptured()), configure=lambda consumer: consumer):
    def call_provider(command: ChargeCard, ctx):
        with Session(app.engine) as session, session.begin():
            charge(session, ctx.idempotency_key, remembers=remembers)
        then(ctx)

    app = Relayer(NOWHERE)
    configure(app.consumer("payments").handler(call_provider, transaction=False)).build()
    return app


def async_payments(*, remembers):
    from sqlalchemy.ext.asyncio import AsyncSession

    async def call_provider(command: ChargeCard, ctx):
        async with AsyncSession(app.engine) as session, session.begin():
            await session.run_sync(charge, ctx.idempotency_key, remembers=remembers)
        ctx.send(PaymentCaptured())

    app = AsyncRelayer(NOWHERE)
    app.consumer("payments").handler(call_provider, transaction=False).build()
    return app


def charged_once(h):
    assert len(notes(h)) == 1, "charged twice"


CHARGE = {"start": [ChargeCard()], "check": charged_once, "metadata": Note.metadata}


@pytest.mark.direct_connection
@pytest.mark.not_on_mysql("no explorer")
@pytest.mark.parametrize("make", [payments, async_payments])
def test_a_crash_after_an_outside_call_charges_twice(make, url):
    report = found_and_mended(make(remembers=False), make(remembers=True), {"crashes": 1}, url=url, **CHARGE)
    assert report.steps == ["ChargeCard crashes", "ChargeCard"]
    assert report.trace[0] == "payments gets ChargeCard(id=7): its worker dies before the commit"


@pytest.mark.parametrize("crashes", [0, 1, 3])
def test_no_order_has_more_crashes_than_asked_and_none_commits_or_spends_an_attempt(crashes):
    def then(ctx):
        assert ctx.attempt == 1
        ctx.session.add(Note(text="own"))
        ctx.send(PaymentCaptured())

    def check(h):
        assert (notes(h).count("own"), h.sent(PaymentCaptured)) == (1, [PaymentCaptured()])
        seen.add(len(notes(h)) - 1)

    seen = set()
    assert explore(payments(remembers=False, then=then), **CHARGE | {"check": check}, crashes=crashes).exhaustive
    assert seen == set(range(1, crashes + 2))


def test_a_worker_may_die_before_it_records_a_failure_that_would_have_been_final():
    def refuse(ctx):
        raise LookupError

    flawed, mended = (
        payments(remembers=each, then=refuse, configure=lambda consumer: consumer.on_error(LookupError, Action.DISCARD))
        for each in (False, True)
    )
    assert found_and_mended(flawed, mended, {"crashes": 1}, **CHARGE).steps == ["ChargeCard crashes", "ChargeCard"]


def counting_payments(*, remembers):
    def transition(self, order, message, ctx):
        if ctx.is_new:
            ctx.send(ChargeCard())
        elif isinstance(message, PaymentCaptured) and not (remembers and order.step == "paid"):
            order.step = "paid"
            ctx.send(Ship())

    return app_of(transition)


def shipped_for_each_payment(h):
    assert len(h.sent(Ship)) == len(h.sent(PaymentCaptured)) == 1


@pytest.mark.parametrize(
    ("arguments", "step"),
    [
        ({"replies": PAID}, "ChargeCard twice"),
        ({"replies": {ChargeCard: [[Ping(), PaymentCaptured()]]}}, "ChargeCard twice #2"),
        ({"setup": lambda h: h.stub(ChargeCard, lambda command: PaymentCaptured())}, "ChargeCard twice"),
    ],
)
def test_a_reply_that_arrives_twice_ships_twice_though_it_was_sent_once(arguments, step):
    twins = counting_payments(remembers=False), counting_payments(remembers=True)
    arguments |= {"start": [OrderPlaced()], "check": shipped_for_each_payment, "allow_active": True}
    report = found_and_mended(*twins, {"duplicates": 1}, **arguments)
    assert report.steps[1] == step and "arrives twice" in report.trace[1]


def test_no_order_has_more_repeated_replies_than_asked():
    seen = set()
    replies = {ChargeCard: [[PaymentCaptured()] * 3]}
    check = lambda h: seen.add(len(h.sent(Ship)))  # noqa: E731
    app = counting_payments(remembers=False)
    assert explore(app, [OrderPlaced()], check, replies, allow_active=True, duplicates=2).exhaustive
    assert seen == {3, 4, 5}


def reminding(*, minds_the_end):
    def transition(self, order, message, ctx):
        if ctx.is_new:
            ctx.set_timeout("remind", Ping(), after=10 * MINUTE)
            ctx.set_timeout("expire", PaymentOverdue(), after=60 * MINUTE)
        elif isinstance(message, PaymentOverdue):
            order.step = "expired"
        elif not (minds_the_end and order.step == "expired"):
            order.step = "reminded"

    return app_of(transition)


def test_a_later_timer_overtakes_an_earlier_one():
    twins = reminding(minds_the_end=False), reminding(minds_the_end=True)
    expired = lambda h: h.state(Order, 7).step == "expired"  # noqa: E731
    report = found_and_mended(*twins, {}, start=[OrderPlaced()], check=expired, allow_active=True)
    assert report.steps == ["OrderPlaced", "timeout expire", "timeout remind"]


def judging(act):
    def transition(self, order, message, ctx):
        if ctx.is_new:
            order.step = ctx.now.isoformat()
            ctx.send(ChargeCard())
        else:
            act(ctx.now - datetime.fromisoformat(order.step), order, ctx)

    return app_of(transition)


def refusing_between(early, late, *, refunds):
    def act(age, order, ctx):
        if not early < age < late:
            return ctx.complete()
        ctx.reject("the quote has run out")
        if refunds:
            ctx.send(RefundCard())

    return judging(act)


def kept_only_if_sold(h):
    assert h.state(Order, 7).is_completed or h.sent(RefundCard)


SLOW = {"start": [OrderPlaced()], "check": kept_only_if_sold, "replies": PAID}


@pytest.mark.parametrize("late", [timedelta.max, 90 * MINUTE], ids=["from then on", "only for a while"])
def test_a_reply_that_is_judged_by_the_clock_may_be_slow(late):
    twins = (refusing_between(10 * MINUTE, late, refunds=each) for each in (False, True))
    report = found_and_mended(*twins, {}, **SLOW)
    assert report.steps[2] == "PaymentCaptured after 601 s" and report.trace[2].startswith("0:10:01 later, checkout")
    replay(judging(lambda age, order, ctx: ctx.complete()), report.steps[:3], **SLOW)


def test_each_span_of_delays_that_a_saga_tells_apart_is_tried():
    def act(age, order, ctx):
        order.step = str(sum(age >= minutes * MINUTE for minutes in (20, 25, 30)))
        ctx.complete()

    seen = set()
    assert explore(judging(act), **SLOW | {"check": lambda h: seen.add(h.state(Order, 7).step)}).exhaustive
    assert seen == {"0", "1", "2", "3"}


def test_a_saga_that_stores_an_age_has_few_states_and_its_decision_is_still_found():
    def act(age, order, ctx):
        order.step = str(age.total_seconds())
        ctx.reject("too slow") if 10 * MINUTE < age < 90 * MINUTE else ctx.complete()

    report = explore(judging(act), **SLOW)
    assert "PaymentCaptured after 601 s" in report.steps and report.states < 20, report


def test_a_delivery_that_only_stores_the_time_may_be_the_slow_one():
    def transition(self, order, message, ctx):
        if isinstance(message, Pong):
            first, second = map(datetime.fromisoformat, order.step.split())
            return ctx.reject("a gap") if second - first > MINUTE > ctx.now - second else ctx.complete()
        order.step = f"{'' if ctx.is_new else order.step} {ctx.now.isoformat()}"
        ctx.send(Ping() if ctx.is_new else Pong())

    report = explore(app_of(transition), [OrderPlaced()], kept_only_if_sold)
    assert report.trace[1].startswith("eleven years later, checkout gets Ping"), report
    with pytest.raises(AssertionError, match="The check failed"):
        replay(app_of(transition), report.steps, start=[OrderPlaced()], check=kept_only_if_sold)


def deferring(until, configure=lambda consumer: consumer):
    def transition(self, order, message, ctx):
        if isinstance(message, Ping):
            ctx.complete() if until(order, ctx) else ctx.defer(MINUTE)
        elif ctx.is_new:
            order.step = ctx.now.isoformat()
            ctx.send(Ping())
            ctx.send(ChargeCard())
        elif isinstance(message, PaymentCaptured):
            order.step = "paid"

    return app_of(transition, configure)


def test_a_deferred_message_waits_for_what_is_in_flight_and_else_reaches_its_limit():
    app = deferring(lambda order, ctx: order.step == "paid")
    report = explore(app, [OrderPlaced()], replies=PAID)
    assert report.exhaustive and "a held or deferred one reaches its limit" in report, report
    arguments = {"start": [OrderPlaced()], "replies": {ChargeCard: [PaymentCaptured(), CardDeclined()]}}
    rejecting = deferring(
        lambda order, ctx: order.step == "paid", lambda each: each.hold_early(MINUTE * 60, then=Action.REJECT)
    )
    report = found_and_mended(app, rejecting, {}, **arguments)
    assert "deferred for longer than its limit" in report.problem and report.steps[-1] == "Ping expires"
    assert "checkout gets Ping(id=7): defers it" in report.trace


@pytest.mark.parametrize(("hours", "passes"), [(5, True), (30, False)])
def test_a_deferral_until_some_time_passes_only_if_that_is_within_the_limit(hours, passes):
    app = deferring(lambda order, ctx: ctx.now - datetime.fromisoformat(order.step) >= timedelta(hours=hours))
    report = explore(app, [OrderPlaced()], replies={ChargeCard: [None]})
    assert (report.ok, report.exhaustive) == (passes, passes), report


def test_a_report_says_what_was_not_tried():
    app = payments(remembers=True)
    assert explore(app, **CHARGE).endswith(
        "Not tried: a worker that dies (crashes=1); a reply that arrives twice (duplicates=1); "
        "two transactions at once (overlap=True)."
    )
    assert explore(app, **CHARGE, crashes=2, duplicates=1, overlap=True).endswith(
        "Not tried: more crashes than 2; more repeated replies than 1; three transactions at once, "
        "or two of which one may wait for a lock."
    )


@pytest.mark.parametrize("step", ["ChargeCard crashed", "ChargeCard after soon s", "ChargeCard overlaps ChargeCard"])
def test_a_misspelt_fault_is_refused_by_replay(step):
    with pytest.raises(HarnessError, match="These could: 'ChargeCard'"):
        replay(payments(remembers=True), [step], **CHARGE)


def test_a_crash_may_come_between_a_handlers_own_commits():
    def marking(*, at_once):
        def call_provider(command: ChargeCard, ctx):
            with Session(app.engine) as session:
                if not session.scalar(select(Note).filter_by(text="done")):
                    session.add(Note(text="charged"))
                    session.flush() if at_once else session.commit()
                    session.add(Note(text="done"))
                    session.commit()

        app = Relayer(NOWHERE)
        app.consumer("payments").handler(call_provider, transaction=False).build()
        return app

    arguments = CHARGE | {"check": lambda h: notes(h) == ["charged", "done"]}
    report = found_and_mended(marking(at_once=False), marking(at_once=True), {"crashes": 1}, **arguments)
    assert report.steps == ["ChargeCard crashes after commit 1", "ChargeCard"]


def test_a_late_delivery_may_crash_too_and_its_replay_names_the_time():
    def charge_a_fee(command: ChargeCard, ctx):
        with Session(app.engine) as session, session.begin():
            if ctx.now.hour >= 17:
                session.add(Note(text="fee"))

    app, noon = Relayer(NOWHERE), datetime(2027, 1, 4, 12, tzinfo=UTC)
    app.consumer("payments").handler(charge_a_fee, transaction=False).build()
    report = explore(app, **CHARGE | {"check": lambda h: len(notes(h)) < 2}, crashes=1, now=noon)
    assert report.steps == ["ChargeCard after 18000 s crashes", "ChargeCard"]
    assert "now=datetime.fromisoformat('2027-01-04T12:00:00+00:00')" in report


def test_a_second_writer_inside_a_delivery_is_refused_on_sqlite():
    def call_provider(command: ChargeCard, ctx):
        with Session(app.engine) as session, session.begin():
            session.add(Note(text="charged"))

    app = Relayer(NOWHERE)
    app.consumer("payments").handler(call_provider).build()
    with pytest.raises(HarnessError, match="would make it wait for itself"):
        explore(app, **CHARGE)


def test_a_stored_date_hides_no_amount_that_depends_on_the_delay():
    def act(age, order, ctx):
        order.step = f"{ctx.now.date()} refund {100 if age.days < 14 else 500 if age.days < 60 else 0}"
        ctx.complete()

    report = explore(judging(act), **SLOW | {"check": lambda h: not h.state(Order, 7).step.endswith("500")})
    assert "PaymentCaptured after 1209600 s" in report.steps, report


def test_what_is_first_met_after_a_timer_is_tried_in_time_too():
    def transition(self, order, message, ctx):
        if ctx.is_new:
            order.step = ctx.now.isoformat()
            ctx.send(ChargeCard())
            ctx.set_timeout("silence", PaymentOverdue(), after=60 * MINUTE)
        elif isinstance(message, Ping):
            order.step = "in time" if ctx.now - datetime.fromisoformat(order.step) < 10 * MINUTE else "late"
            ctx.complete()
        else:
            ctx.cancel_timeout("silence")
            ctx.send(Ping())

    seen, replies = set(), {ChargeCard: [None, CardDeclined()]}
    assert explore(app_of(transition), [OrderPlaced()], lambda h: seen.add(h.state(Order, 7).step), replies).exhaustive
    assert seen == {"in time", "late"}


def test_a_command_may_be_cancelled_before_it_is_answered():
    def transition(self, order, message, ctx):
        if ctx.is_new:
            order.step = ctx.send(ChargeCard())
            ctx.send(Ping())
        elif isinstance(message, PaymentCaptured):
            ctx.complete()
        elif app.cancel(ctx.session, order.step):
            ctx.reject("cancelled")

    app = app_of(transition)
    assert explore(app, **SLOW).steps == ["OrderPlaced", "Ping", "on_rejected"]
