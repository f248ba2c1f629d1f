"""Priorities, and tenants taking turns."""

from contextlib import closing

import pytest

from relayer_sagas import MessageError, Relayer
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.storage.queue import lanes
from relayer_sagas.storage.records import ClaimRequest
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.testing import Harness
from tests.flows import travel
from tests.limits.calls import DAY, HOUR, MINUTE, Call, Forward, Provider, calls, operate, provider
from tests.support.apps import SyncApp
from tests.support.processes import wait_until

KINDS = {"plain": lambda it: it, "fair": lambda it: it.fair(), "batched": lambda it: it.batch(3)}


@pytest.mark.parametrize("kind", KINDS)
def test_higher_goes_first_and_equals_keep_their_order(app, kind):
    made = provider(app, KINDS[kind])
    for priority in (-5, 0, 7, 1000, -1000):
        app.post(*calls(*(f"{priority}{letter}" for letter in "abcd")), priority=priority)
    app.run_until_idle()
    assert made.started == [f"{priority}{letter}" for priority in (1000, 7, 0, -5, -1000) for letter in "abcd"]


@pytest.mark.parametrize("kind", ["plain", "fair"])
def test_a_priority_survives_a_delay_a_retry_and_a_replay(app, clock, kind):
    def fail(call, ctx):
        if call.name == "urgent" and made.started.count("urgent") < 3:
            raise OSError

    made = provider(app, lambda it: KINDS[kind](it).retry([HOUR]), fail)
    app.post(Call("urgent"), priority=1, after=HOUR)
    for round in range(3):
        app.post(*calls(*range(6)))
        if round == 2:
            app.dead_letters.replay(app.dead_letters.find()[0].id)
        clock.advance(app, HOUR)
    assert made.started[::7] == ["urgent"] * 3


def test_what_a_delivery_sends_inherits_its_priority_unless_told_otherwise(app):
    provider(app)
    app.post(Forward("inherits"), Forward("own", 2), Forward("none", 0), priority=5)
    with app.worker(consumers=["forwards"]):
        wait_until(lambda: not app.scalars("SELECT 1 FROM relayer_outbox WHERE consumer = 'forwards'"))
    assert sorted(app.scalars("SELECT coalesce(priority, 0) FROM relayer_outbox")) == [0, 2, 5]


def test_a_flows_steps_and_its_undoing_keep_its_priority(app):
    flow = travel.Booking(invoice=lambda trip, ctx: trip.id == 9 and ctx.reject("no"))
    travel.serve(app, flow)
    app.post(*map(travel.Requested, range(1, 9)))
    travel.run(app, travel.Requested(9), priority=1)
    assert flow.calls[:6] == ["flight", "hotel", "invoice", "undo hotel", "undo flight", "on_rejected"]


@pytest.mark.parametrize("kind", ["plain", "fair"])
def test_ordered_wins_within_a_key(app, kind):
    made = provider(app, lambda it: KINDS[kind](it).ordered())
    app.post(*calls("a1", "a2"), correlation_id="a")
    app.post(Call("a3"), correlation_id="a", priority=9)
    app.post(Call("b1"), correlation_id="b", priority=5)
    app.run_until_idle()
    assert made.started == ["b1", "a1", "a2", "a3"]


@pytest.mark.parametrize(("bulk", "urgent"), [(0, 1), (-1, 0)])
def test_an_urgent_message_overtakes_what_a_worker_has_already_claimed(app, bulk, urgent):
    def act(call, ctx):
        if call.name == "60":
            ctx.send(Call("urgent"), priority=urgent)

    made = provider(app, act=act)
    app.post(*calls(*range(120)), priority=bulk)
    with app.worker(concurrency=1):
        wait_until(lambda: "urgent" in made.started)
    assert made.started.index("urgent") <= 62


@pytest.mark.parametrize("is_known", [True, False], ids=["sent into lanes", "sent by code that knows of none"])
def test_tenants_take_turns(apps, is_known):
    app, sender = apps(), apps()
    made = provider(app, lambda it: it.fair())
    provider(sender, KINDS["fair" if is_known else "plain"])
    sender.post(*calls(*["flood"] * 30), tenant="a")
    sender.post(*calls("b", "b"), tenant="b")
    sender.post(*calls("none", "none"))
    app.run_until_idle()
    assert [sorted(made.started[start : start + 3]) for start in (0, 3)] == [["b", "flood", "none"]] * 2


def test_more_tenants_than_a_claim_looks_at_all_get_a_turn_also_past_those_that_wait(url, monkeypatch):
    monkeypatch.setattr(lanes, "_PAGE", 4)
    monkeypatch.setattr(lanes, "_FEW_LANES", 2)
    with closing(SyncApp(url)) as app:
        made, tenants = provider(app, lambda it: it.rate_limit(2, DAY, by="tenant")), list("abcdefghijk")
        for tenant in tenants:
            app.post(*calls(*tenant * 3), tenant=tenant)
        app.run_until_idle()
        assert made.started == tenants * 2
        for tenant in ("0", "f2", "z"):
            app.post(Call(tenant), tenant=tenant, priority=-(tenant == "z"))
            assert (app.run_until_idle(), made.started[-1]) == (1, tenant)


def test_a_message_in_a_lane_can_be_cancelled(app):
    made = provider(app, lambda it: it.fair())
    first, _ = app.post(*calls("a", "b"), priority=3)
    with app.session() as session, session.begin():
        assert app.cancel(session, first)
    assert (app.run_until_idle(), made.started) == (1, ["b"])


def test_the_harness_follows_priorities():
    app = Relayer("sqlite://")
    made = Provider(app)
    with Harness(app) as h:
        h.send(Call("bulk"), run=False)
        h.send(Call("urgent"), priority=1)
    assert made.started == ["urgent", "bulk"]


@pytest.mark.parametrize("priority", ["high", 1.5, True, 1001])
def test_a_wrong_priority_is_refused_and_named(priority):
    app = SyncApp("sqlite://")
    Provider(app)
    with pytest.raises(MessageError, match=f"from -1000 to 1000, not {priority!r}"):
        app.post(Call(), priority=priority)


@pytest.mark.parametrize(("kind", "priority"), [("fair", 0), ("plain", 5), ("plain", -5)])
def test_a_timeout_does_not_overtake_a_reply_that_came_in_time(app, clock, kind, priority):
    travel.serve(app, travel.Approving(), KINDS[kind])
    travel.run(app, travel.Requested(), priority=priority)
    operate(app, "pause", "trips")
    app.post(travel.Approved(), priority=min(priority, 0))
    clock.advance(app, 4 * DAY)
    operate(app, "resume", "trips")
    assert travel.run(app).is_completed


def test_a_held_messages_rechecks_do_not_keep_others_from_a_rate_limit(app, clock):
    travel.serve(app, travel.Approving(), lambda it: it.rate_limit(1, MINUTE))
    travel.run(app, travel.Approved(), travel.Requested())
    for _ in range(9):
        clock.advance(app, MINUTE)
    assert travel.run(app).is_completed


@pytest.mark.parametrize("count", [1, 2])
def test_a_tenant_that_a_shared_limit_refuses_keeps_its_turn(app, clock, count):
    made = provider(app, lambda it: it.fair().rate_limit(count, MINUTE))
    for tenant in "abc":
        app.post(*calls(*tenant * 6), tenant=tenant)
    for _ in range(6):
        clock.advance(app, MINUTE)
    assert made.started == list("abc" * 2 * count)


def test_looking_past_tenants_that_wait_comes_to_an_end_in_several_priorities(url, monkeypatch):
    monkeypatch.setattr(lanes, "_PAGE", 4)
    monkeypatch.setattr(lanes, "_FEW_LANES", 4)
    with closing(SyncApp(url)) as app:
        provider(app, lambda it: it.rate_limit(1, DAY, by="tenant"))
        for priority, tenants in ((1, "abcdefgh"), (0, "ijklmnop")):
            for tenant in tenants:
                app.post(Call(), Call(), tenant=tenant, priority=priority)
        assert app.run_until_idle() == 16
        gate = wiring_of(app).registry.consumers["calls"].gate
        for first, second in (("d", "i"), ("h", "l"), ("a", "p")):
            gate.turns().cursors.update({"0999": f"0999\t\t{first}", "1000": f"1000\t\t{second}"})
            request = ClaimRequest({"calls": 1}, 1, 10, turns=gate.turns())
            with ConnectionSlot(wiring_of(app).database) as slot:
                assert not all(slot.database.dialect.claim(slot, request).found["calls"] for _ in range(12))
