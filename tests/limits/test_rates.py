"""`.rate_limit` and `ctx.defer`."""

import time
from datetime import timedelta

import pytest

from relayer_sagas import Action, ConfigurationError, Relayer, step
from relayer_sagas.testing import Harness
from tests.flows import travel
from tests.limits.calls import DAY, HOUR, MINUTE, SECOND, Call, Forward, Provider, attempts, calls, provider
from tests.sagas.trips import Clock
from tests.support.apps import Event, sleep
from tests.support.processes import wait_until


@pytest.mark.parametrize("transaction", [True, False])
@pytest.mark.parametrize("batch", [1, 10])
def test_no_window_holds_more_than_the_limit_and_waiting_spends_no_attempt(app, clock, batch, transaction):
    made = provider(app, lambda it: it.rate_limit(3, MINUTE).batch(batch), transaction=transaction)
    app.post(*calls(1, 2))
    assert app.run_until_idle() == 2
    app.post(*calls(3, 4, 5, 6, 7))
    counts = [clock.advance(app, seconds * SECOND) for seconds in (30, 29, 1, 29, 1)]
    assert (counts, made.started, attempts(app)) == ([1, 0, 2, 0, 1], list("123456"), {0})


def test_the_limit_holds_across_applications_and_deliver_stores_what_must_wait(apps):
    clock, one, other = Clock(), apps(), apps()
    first, second = (provider(clock.drive(app), lambda it: it.rate_limit(2, MINUTE)) for app in (one, other))
    outcomes = [first.deliver("a"), second.deliver("b"), first.deliver("c", id="c"), second.deliver("c", id="c")]
    assert outcomes == ["applied", "applied", "postponed", "duplicate"]
    assert (other.run_until_idle(), clock.advance(other, MINUTE), second.started) == (0, 1, ["b", "c"])


def test_retries_count_and_several_limits_all_apply(app, clock):
    def fail(call, ctx):
        raise OSError

    made = provider(app, lambda it: it.rate_limit(2, SECOND).rate_limit(3, HOUR).retry([0 * SECOND] * 9), fail)
    app.post(Call())
    assert [clock.advance(app, each) for each in (0 * SECOND, SECOND, MINUTE, HOUR)] == [2, 1, 0, 2]
    assert len(made.started) == 5


def test_each_tenant_has_its_own_rate_and_one_that_waits_holds_up_no_other(app, clock):
    made = provider(app, lambda it: it.rate_limit(2, MINUTE, by="tenant"))
    for tenant in ("a", "b", None):
        app.post(*calls(*[tenant] * 5), tenant=tenant)
    app.run_until_idle()
    assert sorted(made.started) == ["None", "None", "a", "a", "b", "b"]
    assert clock.advance(app, MINUTE) == 6


def test_a_send_that_could_be_handed_off_asks_too(server_app):
    app, ended = server_app, Event()
    made = provider(app, lambda it: it.rate_limit(1, HOUR), lambda *_: ended.set())
    with app.worker(concurrency=1):
        app.post(Forward("a"))
        ended.wait()
        app.post(Forward("b"))
        wait_until(lambda: app.scalars("SELECT 1 FROM relayer_outbox WHERE lane IS NOT NULL AND type = 'calls.make'"))
    app.run_until_idle()
    assert (made.started, attempts(app)) == (["a"], {0})


def test_an_attempt_that_is_slow_to_reach_its_handler_asks_again(app):
    def slow(message, ctx, call_next):
        if not started:
            sleep(0.3)
        call_next()

    started, ended = [], Event()

    def note(call, ctx):
        started.append(time.monotonic())
        if len(started) == 2:
            ended.set()

    provider(app, lambda it: it.rate_limit(1, timedelta(seconds=0.4)).use(slow), note)
    app.post(*calls(1, 2))
    with app.worker():
        ended.wait()
    assert started[1] - started[0] >= 0.4


def test_a_steps_limit_covers_that_step_and_its_undo_and_no_other(app, clock):
    class Limited(travel.Approving):
        @step(on=travel.Approved, rate_limit=(2, MINUTE))
        def approval(self, trip, message, ctx):
            self.do(f"approval {message.by}", trip, ctx)

        @approval.undo
        def revoke(self, trip, ctx):
            self.do("revoke", trip, ctx)

    flow = travel.serve(app, Limited(confirm=[lambda trip, ctx: ctx.reject("no")]))
    travel.run(app, *map(travel.Requested, (1, 2, 3)), *map(travel.Approved, (1, 2, 3)))
    assert [flow.calls.count(name) for name in ("quote", "approval ann", "confirm", "revoke")] == [3, 2, 2, 0]
    clock.advance(app, MINUTE)
    assert [flow.calls.count(name) for name in ("approval ann", "revoke", "on_rejected")] == [3, 1, 1]


def test_a_limit_that_a_deploy_removes_or_adds_leaves_nothing_behind(apps):
    plain, limited = apps(), apps()
    free, made = provider(plain), provider(limited, lambda it: it.rate_limit(2, DAY))
    plain.post(*calls(*range(5)))
    assert (limited.run_until_idle(), plain.run_until_idle(), made.started + free.started) == (2, 3, list("01234"))


@pytest.mark.parametrize("transaction", [True, False])
def test_defer_spends_no_attempt_and_keeps_the_order_of_its_key(app, clock, transaction):
    def throttled(call, ctx):
        assert ctx.attempt == 1
        if len(made.started) < 8:
            ctx.send(Forward("never"))
            ctx.defer(after=MINUTE)

    made = provider(app, lambda it: it.ordered().retry([]), throttled, transaction=transaction)
    app.post(*calls("a", "b"), correlation_id="key")
    app.run_until_idle()
    assert clock.advance(app, 59 * SECOND) == 0
    for _ in range(7):
        clock.advance(app, MINUTE)
    assert (made.started, attempts(app), app.dead_letters.find()) == (["a"] * 8 + ["b"], set(), [])


def test_the_hold_limit_bounds_deferring(app, clock):
    made = provider(app, lambda it: it.hold_early(HOUR, then=Action.DEAD_LETTER), lambda _, ctx: ctx.defer(HOUR / 2))
    assert made.deliver("a") == "postponed"
    assert [clock.advance(app, HOUR / 2) for _ in range(3)] == [1, 1, 0]
    assert "deferred for longer than its limit, 1:00:00" in app.dead_letters.find()[0].error


def test_the_harnesss_clock_drives_rates_and_deferrals():
    def act(call, ctx):
        times.append(ctx.now)
        if len(times) == 1:
            ctx.defer(after=10 * HOUR)

    app, times = Relayer("sqlite://"), []
    Provider(app, lambda it: it.rate_limit(10, HOUR), act)
    with Harness(app) as h:
        for number in range(25):
            h.send(Call(str(number)))
        assert (len(times), len(h.pending())) == (10, 16)
        h.advance(DAY)
        assert [(each - times[0]) // HOUR for each in times] == [0] * 10 + [1] * 10 + [2] * 5 + [10]


@pytest.mark.parametrize(
    ("configure", "text"),
    [
        (lambda it: it.rate_limit(0, SECOND), "rate limit of 'calls' must be a whole number from 1 .*, not 0"),
        (lambda it: it.rate_limit(1.5, SECOND), "not 1.5"),
        (lambda it: it.rate_limit(5, 60), "must be a timedelta.* not 60"),
        (lambda it: it.rate_limit(5, 0 * SECOND), "more than zero"),
        (lambda it: it.concurrency_limit("8"), "concurrency limit of 'calls' .* not '8'"),
        (lambda it: it.concurrency_limit(True), "not True"),
        (lambda it: it.concurrency_limit(1, by="key"), "only be 'tenant', not 'key'"),
        (lambda it: it.fair(by=None), "not None"),
    ],
)
def test_a_wrong_limit_is_refused_and_named(configure, text):
    with pytest.raises(ConfigurationError, match=text):
        Provider(Relayer("sqlite://"), configure)


def test_one_deferral_is_bounded_too(app, clock):
    provider(app, act=lambda _, ctx: ctx.defer(30 * DAY)).deliver("a")
    assert (clock.advance(app, DAY), len(app.dead_letters.find())) == (1, 1)


def test_a_deferred_message_that_was_parked_behind_a_late_commit_is_woken(server_app):
    def act(call, ctx):
        if made.started in (["b"], ["b", "a"]):
            ctx.defer(MINUTE if call.name == "b" else HOUR)

    app, clock = server_app, Clock()
    made = provider(clock.drive(app), lambda it: it.ordered(), act)
    app.post(Call("b"), correlation_id="key")
    app.run_until_idle()
    app.post(Call("a"), correlation_id="key")
    app.execute("UPDATE relayer_outbox SET seq = -1 WHERE deferred_since IS NULL")  # it began first, and committed last
    for each in (0 * MINUTE, MINUTE, HOUR):
        clock.advance(app, each)
    assert made.started == ["b", "a", "a", "b"]


def test_what_follows_a_slow_failure_is_not_taken_for_a_late_start(app):
    def refuse(message, ctx, call_next):
        sleep(0.1)
        ctx.dead_letter("no")

    told = []
    made = provider(
        app, lambda it: it.rate_limit(9, SECOND).use(refuse).on_dead_letter(lambda call, *_: told.append(call))
    )
    assert (made.deliver("a"), told) == ("dead_lettered", [Call("a")])
