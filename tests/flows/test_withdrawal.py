"""`cancel_on_reject=True` and `app.cancel`, against whatever may have the message at that moment."""

import pytest
from sqlalchemy import select

from relayer_sagas import MessageError, Saga
from tests.flows.travel import (
    DAY,
    TABLES,
    Base,
    Cancelled,
    Mail,
    Requested,
    Trip,
    lines,
    mail,
    queued,
    run,
    serve,
    standing,
)
from tests.support.apps import blocking


class Paying(Saga[Trip, Requested | Cancelled]):
    def __init__(self, count=3, **options):
        self.count, self.options = count, options

    def create(self, message, ctx):
        return Trip(id=message.trip_id)

    def transition(self, trip, message, ctx):
        if isinstance(message, Cancelled):
            return ctx.reject("cancelled")
        for number in range(self.count):
            ctx.send(Mail(str(number)), cancel_on_reject=True, **self.options)


def paying(app, act, configure=lambda consumer: consumer, transaction=True, saga=None):
    """Returns the commands that were started."""
    started = []

    def pay(command: Mail, ctx):
        started.append(command.text)
        act(command.text)

    configure(app.consumer("bank").handler(pay, transaction=transaction).retry([DAY])).build()
    serve(app, saga or Paying(), has_mail=False)
    return started


def withdrawn(app):
    return [each.message.text for each in app.sagas.history(Trip, 1) if each.role == "withdrawal"]


def fail(text):
    raise OSError(text)


def cancel(app, id, **options):
    with app.session() as session, session.begin():
        return app.cancel(session, id, **options)


def test_scheduled_commands_are_withdrawn_in_the_rejections_commit_and_history_says_so(app):
    started = paying(app, fail, saga=Paying(after=DAY))
    run(app, Requested(1), Requested(2))
    app.sagas.reject(Trip, 1, "cancelled")
    assert (withdrawn(app), queued(app).count("trips.mail"), started) == (["0", "1", "2"], 3, [])
    assert {each.reason for each in app.sagas.history(Trip, 1)[1:]} == {"cancelled"}


@pytest.mark.parametrize("delays", [[DAY], []], ids=["retrying", "dead letters"])
def test_commands_that_have_failed_are_withdrawn(app, delays):
    started = paying(app, fail, lambda it: it.retry(delays).ordered())
    run(app, Requested())
    run(app, Cancelled())
    assert (started, sorted(withdrawn(app)), queued(app), app.dead_letters.find()) == (["0"], ["0", "1", "2"], [], [])
    assert app.scalars(select(TABLES.inbox.c.pending).where(TABLES.inbox.c.pending.is_not(None))) == []


def test_a_dead_letter_that_was_replayed_and_claimed_does_not_start(app):
    started = paying(app, fail, lambda it: it.retry([]), saga=Paying(1))
    run(app, Requested())
    app.dead_letters.replay(app.dead_letters.find()[0].id)
    app.execute(TABLES.outbox.update().values(claim=1, claimed_until=TABLES.outbox.c.created_at))
    app.sagas.reject(Trip, 1, "cancelled")
    assert withdrawn(app) == []
    run(app)
    assert (started, withdrawn(app), queued(app)) == (["0"], ["0"], [])


@pytest.mark.parametrize("raises", [False, True])
def test_of_claimed_outside_calls_only_the_one_under_way_goes_on(app, raises):
    def act(text):
        if text == "20":
            blocking(app.sagas.reject, Trip, 1, "cancelled")
            if raises:
                fail(text)

    started = paying(app, act, transaction=False, saga=Paying(60))
    run(app, Requested())
    assert (started, queued(app)) == (list(map(str, range(21))), [])
    assert sorted(map(int, withdrawn(app))) == list(range(21 - raises, 60))


def test_a_rejection_stops_the_rest_of_a_batch(server_app):
    app = server_app

    def act(text):
        if text == "2":
            blocking(app.sagas.reject, Trip, 1, "cancelled")

    started = paying(app, act, lambda it: it.batch(10), saga=Paying(8))
    run(app, Requested())
    assert (started, queued(app)) == (["0", "1", "2"], [])
    assert len(withdrawn(app)) == 8  # the three were rolled back with the batch, and may not start again


def test_a_rejection_in_the_same_batch_as_the_command_stops_it(app):
    serve(app, Paying(1, after=DAY), lambda it: it.handler(mail).batch(10), has_mail=False)
    run(app, Requested())
    app.post(Cancelled())
    outbox = TABLES.outbox
    latest = max(app.scalars(select(outbox.c.created_at)))
    app.execute(outbox.update().where(outbox.c.type == "trips.cancelled").values(due_at=latest - DAY))
    app.execute(outbox.update().where(outbox.c.type == "trips.mail").values(due_at=latest))
    run(app)
    assert (lines(app), withdrawn(app), standing(app)[0]) == ([], ["0"], "rejected")


def test_a_command_that_is_handed_off_by_the_rejecting_transition_does_not_start(server_app):
    class Rash(Paying):
        def transition(self, trip, message, ctx):
            super().transition(trip, message, ctx)
            ctx.reject("at once")

    app = server_app
    started = paying(app, fail, saga=Rash(1))
    with app.worker(concurrency=1):
        app.post(Requested())
        app.sagas.wait(Trip, 1)
    run(app)
    assert (started, withdrawn(app)) == ([], ["0"])


def test_only_an_active_saga_can_tie_a_command_to_itself(app):
    def forward(request: Requested, ctx):
        ctx.send(Mail("x"), cancel_on_reject=True)

    app.consumer("forward").handler(forward).retry([]).build()
    app.consumer("mail").handler(mail).build()
    app.create(Base.metadata)
    run(app, Requested())
    assert "cancel_on_reject=True) can be used only" in app.dead_letters.find()[0].error


@pytest.fixture
def mailing(app):
    app.consumer("mail").handler(mail).ordered().build()
    app.consumer("copies").handler(mail).build()
    app.create(Base.metadata)
    return app


@pytest.mark.parametrize("options", [{}, {"after": DAY}, {"correlation_id": "k"}], ids=repr)
def test_cancel_takes_a_send_from_every_consumer_when_the_session_commits(mailing, options):
    app = mailing
    first, second, _ = app.post(Mail("a"), Mail("b"), Mail("c"), **options)
    with app.session() as session:
        assert app.cancel(session, first)
        session.rollback()
    assert [cancel(app, id) for id in (second, first, first, "unknown", "\0")] == [True, True, False, False, False]
    app.run_until_idle()
    assert (lines(app), len(queued(app))) == (([], 2) if "after" in options else (["c", "c"], 0))


def test_cancel_finds_a_send_of_its_own_session_and_follows_savepoints(mailing):
    app = mailing
    with app.session() as session, session.begin():
        kept, dropped = (app.send(session, Mail(text)) for text in ("kept", "dropped"))
        with pytest.raises(KeyError), session.begin_nested():
            assert app.cancel(session, kept)
            raise KeyError
        assert (app.cancel(session, dropped), app.cancel(session, dropped)) == (True, False)
    app.run_until_idle()
    assert lines(app) == ["kept", "kept"]


def test_a_handler_can_cancel_in_its_own_transaction(app):
    def cancelling(message: Cancelled, ctx):
        assert app.cancel(ctx.session, "reminder") and app.cancel(ctx.session, ctx.send(Mail("own")))

    app.consumer("mail").handler(mail).handler(cancelling).build()
    app.create(Base.metadata)
    app.post(Mail("reminder"), id="reminder", after=DAY)
    run(app, Cancelled())
    assert (queued(app), lines(app)) == ([], [])


def test_cancel_takes_a_retrying_message_and_frees_its_id_but_not_one_that_a_consumer_has_applied(app):
    started = paying(app, fail)
    app.post(Mail("a"), id="a")
    run(app)
    assert cancel(app, "a")
    app.consumer("copies").handler(mail).build()
    run(app, Mail("again"), id="a")
    assert (started, cancel(app, "a"), lines(app), queued(app)) == (["a", "again"], False, ["again"], ["trips.mail"])


@pytest.mark.parametrize("transaction", [True, False])
def test_cancel_says_no_at_once_to_what_a_worker_has_claimed(server_app, transaction):
    app, answers = server_app, []

    def act(text):
        answers.append(blocking(cancel, app, text))
        if text == "a":
            answers.append(blocking(cancel, app, "b"))

    started = paying(app, act, lambda it: it.batch(5), transaction=transaction)
    for id in "ab":
        app.post(Mail(id), id=id)
    run(app)
    assert (started, answers) == (["a", "b"], [False] * 3)


def test_a_claim_passes_over_what_an_open_transaction_has_cancelled(server_app):
    app = server_app
    started = paying(app, lambda text: None)
    [id] = app.post(Mail("a"))
    with app.session() as session, session.begin():
        assert app.cancel(session, id)
        assert app.run_until_idle() == 0
    assert (app.run_until_idle(), started) == (0, [])


def test_an_id_that_several_tenants_use_needs_the_tenant(mailing):
    app = mailing
    for tenant in "ab":
        app.post(Mail(tenant), id="x", tenant=tenant)
    with pytest.raises(MessageError, match="Pass tenant="):
        cancel(app, "x")
    assert (cancel(app, "x", tenant="c"), cancel(app, "x", tenant="a")) == (False, True)
    app.run_until_idle()
    assert lines(app) == ["b", "b"]
