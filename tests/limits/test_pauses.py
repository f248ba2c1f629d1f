"""Pausing, and what operators are told of pauses, limits and schedules."""

from contextlib import closing

import pytest

from relayer_sagas.operations import Operations
from tests.cli.conftest import cli  # noqa: F401
from tests.console.visitor import Visitor
from tests.flows import travel
from tests.limits.calls import DAY, HOUR, MINUTE, Call, Forward, attempts, calls, operate, provider
from tests.sagas.trips import Clock
from tests.support.apps import Event, SyncApp, blocking
from tests.support.processes import wait_until

WAYS = {
    "plain": (lambda it: it, True),
    "outside": (lambda it: it, False),
    "batched": (lambda it: it.batch(5), True),
    "ordered": (lambda it: it.ordered(), True),
    "limited": (lambda it: it.concurrency_limit(2), True),
}


@pytest.mark.parametrize("way", WAYS)
def test_nothing_starts_while_paused_in_any_process_and_all_goes_on_after(apps, way):
    configure, transaction = WAYS[way]
    app, operator = apps(), apps()
    made = provider(app, configure, transaction=transaction)
    provider(operator)
    assert [operate(operator, "pause", "calls") for _ in range(2)] == [True, False]
    app.post(Call("sent"), Forward("forwarded"))
    assert [made.deliver("delivered", id="d", correlation_id="k") for _ in range(2)] == ["postponed", "duplicate"]
    assert (app.run_until_idle(), made.started, attempts(app)) == (1, [], {0})
    assert [operate(operator, "resume", "calls") for _ in range(2)] == [True, False]
    assert (app.run_until_idle(), sorted(made.started)) == (3, ["delivered", "forwarded", "sent"])


@pytest.mark.parametrize(("transaction", "batch"), [(True, 1), (True, 3), (False, 1)])
def test_what_is_running_finishes_and_what_was_claimed_goes_back(server_app, transaction, batch):
    app = server_app

    def act(call, ctx):
        if call.name == "20":
            blocking(operate, app, "pause", "calls")

    made = provider(app, lambda it: it.batch(batch), act, transaction=transaction)
    app.post(*calls(*range(60)))
    done = app.run_until_idle()
    assert 21 <= done == len(made.started) < 21 + batch
    assert app.scalars("SELECT claim FROM relayer_outbox") == [None] * (60 - done)


def test_a_send_that_is_handed_off_does_not_start_and_resuming_wakes_the_worker(server_app):
    app, ended = server_app, Event()
    made = provider(app, act=lambda *_: ended.set())
    operate(app, "pause", "calls")
    with app.worker(concurrency=1, poll_interval=HOUR):
        app.post(Forward("a"))
        wait_until(lambda: app.scalars("SELECT 1 FROM relayer_outbox WHERE consumer = 'calls' AND claim IS NULL"))
        assert made.started == []
        operate(app, "resume", "calls")
        ended.wait()


@pytest.fixture
def shop(url):
    """A flow's step waits for a limit, and a call for a pause. A schedule has ticked once."""
    with closing(SyncApp(url)) as app:
        clock = Clock()
        provider(clock.drive(app))
        app.schedule("<nightly>", Call("night"), cron="0 2 * * *")
        travel.serve(app, travel.Booking(), lambda it: it.rate_limit(2, 2 * DAY))
        travel.run(app, travel.Requested())
        Operations(app).pause("calls")
        clock.advance(app, 3 * HOUR)
        clock.now += HOUR
        yield app


def test_status_health_and_a_sagas_detail_say_what_a_message_waits_for(shop):
    operations = Operations(shop)
    queues = {each.consumer: (each.due, each.behind, each.is_paused, each.limited_by) for each in operations.status()}
    assert (queues["calls"], queues["trips"]) == ((1, 0, True, ()), (1, 0, False, ("2 in 172800 s",)))
    health = operations.health(max_due_age=MINUTE)
    assert (health.problems, health.oldest_due_age) == ((), None)
    assert health.warnings == (
        "calls has been paused for 4 h.",
        "Messages for trips wait for its limit of 2 in 172800 s.",
    )
    assert "The step 'hotel' waits for the limit of 2 in 172800 s on trips." in operations.saga("trips", 1).diagnosis
    operations.pause("trips")
    assert [each.stage for each in operations.saga("trips", 1).waiting] == ["paused"]
    operations.resume("calls")
    assert "A message for calls has been due for 1 h" in operations.health(max_due_age=MINUTE).problems[0]


def test_the_commands_pause_resume_and_list_schedules(shop, cli):  # noqa: F811
    cli.module.app = shop
    shown = " ".join(cli("status").split())
    for words in ("calls is paused", "wait for its limit of 2", "<nightly> 0 2 * * * in UTC 2030-01-01 02:00"):
        assert words in shown
    assert (cli("pause", "<nightly>"), cli("resume", "calls"))[1] == "Resumed calls.\n"
    [schedule] = cli.json("status", "--schedules")
    assert (schedule["is_paused"], schedule["next_tick"][:13]) == (True, "2030-01-02T02")
    for verb in ("pause", "resume"):
        assert "This application has: calls, forwards, trips, mail, <nightly>." in cli.error(verb, "cals", code=2)


def test_the_console_pauses_and_resumes_unless_it_is_read_only(shop):
    with Visitor(shop) as visitor:
        page = visitor.open("/")
        assert "&lt;nightly&gt;" in page.text and "<nightly>" not in page.text and "limited" in page.text
        assert "Resumed." in visitor.submit(visitor.follow(page, "Resume")).text
        assert "Paused." in visitor.submit(visitor.open("/pause", name="<nightly>")).text
        assert visitor.open("/pause", name="cals").status_code == 400
    assert (Operations(shop).schedules()[0].is_paused, Operations(shop).status()[0].is_paused) == (True, False)
    with Visitor(shop, read_only=True) as visitor:
        assert ("Pause…" in visitor.open("/").text, visitor.open("/pause", name="calls").status_code) == (False, 403)
