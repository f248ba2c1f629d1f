"""`app.schedule`."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from relayer_sagas import ConfigurationError, Relayer
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.delivery.effects import write_set
from relayer_sagas.operations import Operations
from relayer_sagas.schedules import scheduler
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.testing import Harness
from tests.flows.travel import Mail
from tests.limits.calls import DAY, HOUR, MINUTE, SECOND, Call, Provider, operate, provider
from tests.sagas.trips import Clock
from tests.support.apps import SyncApp
from tests.support.processes import wait_until


def named(tick):
    return Call(f"{tick:%d %H:%M%z}")


def ticks_of(start, duration, **rule):
    app = Relayer("sqlite://")
    made = Provider(app)
    app.schedule("job", named, **rule)
    with Harness(app, now=datetime.fromisoformat(start)) as h:
        h.advance(duration)
    return made.started


def test_a_month_of_nights_under_the_harness():
    assert ticks_of("2027-01-01T12:00Z", 30 * DAY, cron="0 2 * * *") == [f"{day:02} 02:00+0000" for day in range(2, 32)]


@pytest.mark.parametrize(
    ("start", "cron", "expected"),
    [
        ("2027-03-27T00:00Z", "30 2 * * *", ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]),
        ("2027-10-30T00:00Z", "30 2 * * *", ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]),
        ("2027-10-31T01:10Z", "30 2 * * *", ["01 02:30+0100", "02 02:30+0100"]),
        ("2027-10-30T00:00Z", " @DAILY ", ["31 00:00+0200", "01 00:00+0100", "02 00:00+0100"]),
    ],
    ids=["skipped", "repeated", "begun in the repeated hour", "as people type it"],
)
def test_a_daily_time_fires_once_whatever_daylight_saving_does(start, cron, expected):
    assert ticks_of(start, 3 * DAY, cron=cron, timezone="Europe/Berlin") == expected


def test_an_hourly_schedule_goes_by_elapsed_time_through_the_repeated_hour():
    ticks = ticks_of("2027-10-30T23:30Z", 3 * HOUR, cron="0 * * * *", timezone="Europe/Berlin")
    assert ticks == ["31 02:00+0200", "31 02:00+0100", "31 03:00+0100"]


def test_every_counts_from_the_first_worker():
    assert ticks_of("2027-01-01T12:07Z", 3 * HOUR, every=90 * MINUTE) == ["01 13:37+0000", "01 15:07+0000"]


@pytest.mark.parametrize("rule", [{"cron": "0 0 * * *"}, {"every": DAY}], ids=["cron", "every"])
@pytest.mark.parametrize(("missed", "days"), [("latest", [4]), ("all", [2, 3, 4]), ("none", [])])
def test_after_downtime(app, clock, rule, missed, days):
    made = provider(app)
    app.schedule("job", named, missed=missed, **rule)
    assert app.run_until_idle() == 0
    clock.advance(app, 3 * DAY + HOUR)
    clock.advance(app, 23 * HOUR + 30 * SECOND)
    assert made.started == [f"{day:02} 00:00+0000" for day in (*days, 5)]


def test_each_tick_is_sent_once_however_many_workers_run(apps):
    workers, sent = [apps() for _ in range(3)], []
    made = [provider(app) for app in workers]

    def make(tick):
        sent.append(tick)
        return Call(tick.isoformat())

    for app in workers:
        app.schedule("job", make, every=timedelta(seconds=0.1), missed="all")
    with workers[0].worker(), workers[1].worker(), workers[2].worker():
        wait_until(lambda: sum(len(each.started) for each in made) >= 8)
    assert sent == [sent[0] + number * timedelta(seconds=0.1) for number in range(len(sent))]


def test_a_failing_tick_does_not_stop_the_next_and_operators_hear_of_it(app, clock):
    def make(tick):
        return Call(str(1 // (tick.day - 2)))

    made = provider(app, lambda it: it.retry([]), lambda call, ctx: call.name == "1" and ctx.dead_letter("no"))
    app.schedule("job", make, cron="0 0 * * *")
    app.run_until_idle()
    clock.advance(app, DAY)
    assert "sent nothing at its last tick. ZeroDivisionError" in operate(app, "health").warnings[0]
    clock.advance(app, DAY)
    clock.advance(app, DAY)
    assert (made.started, operate(app, "schedules")[0].error) == (["1", "0"], None)


def test_a_paused_schedule_treats_its_ticks_as_missed(app, clock):
    made = provider(app)
    app.schedule("job", named, cron="0 0 * * *")
    app.run_until_idle()
    operate(app, "pause", "job")
    assert [clock.advance(app, DAY) for _ in range(2)] == [0, 0]
    operate(app, "resume", "job")
    assert (clock.advance(app, HOUR), made.started) == (1, ["03 00:00+0000"])


def test_old_and_new_workers_follow_the_rule_of_the_last_to_start_unless_nobody_serves_it(url):
    clock = Clock()
    with closing(SyncApp(url)) as old, closing(SyncApp(url)) as new:
        for app, cron in ((old, "0 2 * * *"), (new, "0 3 * * *")):
            provider(clock.drive(app))
            app.schedule("job", named, cron=cron)

        def serve(*apps, starts=False):
            for app in apps:
                with ConnectionSlot(wiring_of(app).database) as slot:
                    wiring_of(app).scheduler._round(slot, is_first=starts)

        def go_on(until, *apps):
            while clock.now < datetime.fromisoformat(f"2030-01-01T{until}Z"):
                clock.now += MINUTE
                serve(*apps)
            return [bytes(body).decode() for body in new.scalars("SELECT body FROM relayer_outbox ORDER BY seq")]

        clock.now = datetime(2030, 1, 1, 1, 57, tzinfo=UTC)
        serve(old, new, starts=True)
        assert go_on("02:03", old, new) == []
        assert Operations(old).schedules()[0].rule_in_force == "0 3 * * * in UTC"
        clock.now = datetime(2030, 1, 1, 2, 59, tzinfo=UTC)
        serve(old, starts=True)  # it was restarted once more, and then stopped
        assert go_on("03:05", new) == ['{"name":"01 03:00+0000"}']


def test_a_removed_schedule_stops_with_its_code(apps):
    clock, old, new = Clock(), apps(), apps()
    made = [provider(clock.drive(app)) for app in (old, new)][1]
    old.schedule("job", Call(), every=HOUR)
    old.run_until_idle()
    assert (clock.advance(new, DAY), made.started, operate(new, "health").warnings) == (0, [], ())


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"cron": "0 25 * * *"}, r"cron='0 25 \* \* \*'. Bad hour"),
        ({"cron": "0 0 30 2 *"}, "cron='0 0 30 2"),
        ({"cron": "* * * * * *"}, "five fields"),
        ({"cron": 5}, "not 5"),
        ({}, "needs cron= or every="),
        ({"cron": "@daily", "every": DAY}, "not both"),
        ({"every": 60}, "must be a timedelta"),
        ({"every": SECOND / 1000}, "at least 0.1 s"),
        ({"every": DAY, "timezone": "Berlin"}, "unknown timezone, 'Berlin'"),
        ({"every": DAY, "timezone": "../etc"}, "unknown timezone"),
        ({"every": DAY, "missed": "skip"}, "not 'skip'"),
        ({"every": DAY, "message": Call}, r"Write Call\(...\)"),
        ({"every": DAY, "message": "text"}, "str is not a message"),
        ({"every": DAY, "message": lambda: Call()}, r"takes \(tick\)"),
        ({"every": DAY, "name": "taken"}, "already a schedule named 'taken'"),
    ],
)
def test_a_wrong_schedule_is_refused_where_it_is_declared(options, text):
    app = Relayer("sqlite://")
    app.schedule("taken", Call(), every=DAY)
    with pytest.raises(ConfigurationError, match=text):
        app.schedule(**{"name": "job", "message": Call(), **options})


def test_a_worker_refuses_a_schedule_that_nothing_would_receive(app):
    provider(app)
    app.schedule("job", Mail("x"), every=DAY)
    with pytest.raises(ConfigurationError, match="Nothing would receive Mail"), app.worker():
        pass


def test_a_slow_catch_up_commits_as_it_goes(app, clock, monkeypatch):
    monkeypatch.setattr(scheduler, "_MAKING_SECONDS", 0)
    made, rounds = provider(app), []
    app.schedule("job", named, every=HOUR, missed="all")
    app.run_until_idle()
    monkeypatch.setattr(scheduler, "write_set", lambda effects: rounds.append(effects) or write_set(effects))
    assert (clock.advance(app, 3 * HOUR), len(set(made.started)), len(rounds)) == (3, 3, 3)
