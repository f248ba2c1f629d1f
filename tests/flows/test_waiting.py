"""`app.sagas.wait`."""

import asyncio
import threading
from datetime import timedelta

import pytest
from sqlalchemy import select
from sqlalchemy.ext.asyncio import create_async_engine

from relayer_sagas import AsyncRelayer, SagaStuckError, step
from relayer_sagas.sagas import watcher
from tests.flows.test_children import Legs, Parent, family
from tests.flows.travel import TABLES, Approved, Approving, Booking, Mail, Requested, Trip, run, serve
from tests.support.apps import Event, SyncApp, together
from tests.support.processes import wait_until

LONG, BRIEF = timedelta(seconds=20), timedelta(milliseconds=50)


def test_it_returns_from_a_process_with_no_worker_for_a_saga_that_starts_later(apps):
    web, back, has_looked = apps(), apps(), Event()
    serve(back, Approving())
    run(back, Requested(2))

    def work():
        has_looked.wait()
        run(back, Requested(1), Approved(1), Approved(2))

    first, second, _ = together(
        lambda: web.sagas.wait(Trip, "1", LONG),
        lambda: web.sagas.wait(Trip, 2, LONG, until=lambda trip: has_looked.set()),
        work,
    )
    assert (first.ticket, first.is_completed, second.is_completed) == ("ann", True, True)


@pytest.mark.direct_connection
def test_it_is_woken_by_a_notification_and_leaves_no_request_behind(postgres_apps, monkeypatch):
    monkeypatch.setattr(watcher._Watch, "_look", lambda *_: None)
    web, back = postgres_apps(), postgres_apps()
    serve(back, Booking())
    requests = select(TABLES.waiters.c.subject)

    def work():
        wait_until(lambda: back.scalars(requests))
        run(back, Requested())

    # It looks once more at its deadline, and here would find the saga then; so the deadline must not be reached.
    ended = Event()
    threading.Thread(target=lambda: (web.sagas.wait(Trip, 1, 3 * LONG), ended.set()), daemon=True).start()
    work()
    ended.wait()
    web.close()
    assert back.scalars(requests) == []


def test_a_slow_saga_times_out_and_says_where_it_is(app):
    serve(app, Booking(hotel=OSError()))
    with pytest.raises(TimeoutError, match="Trip saga '1' has not started"):
        app.sagas.wait(Trip, 1, BRIEF)
    run(app, Requested())
    with pytest.raises(TimeoutError, match="is active at the step 'hotel'"):
        app.sagas.wait(Trip, 1, BRIEF)


def test_a_step_that_becomes_a_dead_letter_ends_the_wait(app):
    serve(app, Booking(hotel=OSError()), lambda it: it.retry([]))
    with app.worker(), pytest.raises(SagaStuckError, match="'step:hotel' failed in 'trips' with OSError") as caught:
        app.post(Requested())
        app.sagas.wait(Trip, 1, 100 * LONG)
    assert caught.value.dead_letter_id == app.dead_letters.find()[0].id


def test_a_childs_dead_letter_blocks_its_parent(app):
    family(app, Parent(), Legs({2: lambda ctx: 1 / 0}))
    run(app, Requested())
    with pytest.raises(SagaStuckError, match="ZeroDivisionError"):
        app.sagas.wait(Trip, 1, 100 * LONG)


def test_a_dead_command_blocks_only_a_saga_that_nothing_else_will_move_in_time(app):
    class Mailing(Approving):
        @step(on=Approved, within=timedelta(seconds=1.5))
        def approval(self, trip, message, ctx):
            pass

    def broken(mail: Mail, ctx):
        raise OSError

    app.consumer("mail").handler(broken).retry([]).build()
    serve(app, Mailing(quote=lambda trip, ctx: ctx.send(Mail("x"))), has_mail=False)
    run(app, Requested())
    with pytest.raises(SagaStuckError):
        app.sagas.wait(Trip, 1, timedelta(0))
    with app.worker():
        assert app.sagas.wait(Trip, 1, LONG).saga_status == "rejected"


def test_a_thousand_async_waiters_fit_in_a_pool_of_five(server_url):
    back = SyncApp(server_url)
    serve(back, Approving(), lambda it: it.batch(50))
    run(back, *map(Requested, range(50)))

    async def main():
        unprepared = {"prepare_threshold": None} if "psycopg" in server_url else {}  # for PgBouncer
        engine = create_async_engine(
            server_url.replace("mysql:", "mysql+asyncmy:"),
            pool_size=5,
            max_overflow=0,
            pool_timeout=5,
            connect_args=unprepared,
        )
        web, looks = AsyncRelayer(engine), []
        waits = asyncio.gather(*(web.sagas.wait(Trip, n % 50, 4 * LONG, until=looks.append) for n in range(1000)))
        while len(looks) < 1000:
            assert await web.sagas.get(Trip, 1)
            await asyncio.sleep(0.05)
        await asyncio.to_thread(run, back, *map(Approved, range(50)))
        trips = await waits
        await web.close()
        await engine.dispose()
        return trips

    trips = asyncio.run(main())
    back.close()
    assert [(trip.id, trip.is_completed) for trip in trips] == [(n % 50, True) for n in range(1000)]
