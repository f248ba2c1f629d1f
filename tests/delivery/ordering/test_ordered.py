from concurrent.futures import ThreadPoolExecutor

import pytest

from relayer_sagas import Action, Envelope, Outcome
from tests.delivery.ordering.ledger import Post, failing_on, posted, posts, serve
from tests.sagas import trips
from tests.sagas.trips import MINUTE, Note, Start, Step, log_of, no_retry, rows_in
from tests.support.apps import Event


def retry_once(consumer):
    return consumer.retry(delays=[MINUTE])


@pytest.mark.parametrize("batch", [1, 8])
def test_a_retrying_message_holds_its_own_key_and_no_other(app, clock, batch):
    broken = {("a", 2)}
    serve(app, failing_on(broken), lambda consumer: retry_once(consumer).batch(batch))
    app.post(*posts("a", 1, 2, 3), *posts("b", 1))
    app.post(*posts("a", 4), *posts("b", 2))
    app.run_until_idle()
    assert posted(app) == {"a": [1], "b": [1, 2]}

    broken.clear()
    app.post(*posts("a", 5))
    assert app.run_until_idle() == 0
    clock.advance(app, MINUTE)
    assert posted(app)["a"] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("remedy", "expected"), [("replay", [1, 2, 3]), ("discard", [2, 3])])
def test_a_dead_letter_holds_its_key_until_it_is_dealt_with(app, clock, remedy, expected):
    broken = {("a", 1)}
    serve(app, failing_on(broken), no_retry)
    app.post(*posts("a", 1, 2))
    app.run_until_idle()
    app.post(*posts("a", 3), *posts("b", 1))
    clock.advance(app, MINUTE)
    assert posted(app) == {"b": [1]}

    broken.clear()
    getattr(app.dead_letters, remedy)(app.dead_letters.find()[0].id)
    app.run_until_idle()
    assert posted(app)["a"] == expected


def test_discarded_and_duplicate_messages_pass_their_turn_on(app, clock):
    serve(app, failing_on({("a", 2)}), lambda consumer: consumer.on_error(ConnectionError, Action.DISCARD))
    app.post(*posts("a", 1, 1), id="twice")
    app.post(*posts("a", 2, 3))
    app.run_until_idle()
    assert (posted(app), rows_in(app, "outbox")) == ({"a": [1, 3]}, 0)


def test_scheduled_and_postponed_messages_hold_nothing(app, clock):
    began = clock.now
    serve(app, lambda post, ctx: ctx.postpone() if post.number == 2 and ctx.now == began else None)
    app.post(*posts("a", 1), after=MINUTE)
    app.post(*posts("a", 2, 3))
    app.run_until_idle()
    assert posted(app) == {"a": [3]}
    clock.advance(app, MINUTE)
    assert posted(app) == {"a": [3, 2, 1]}


def test_each_tenant_has_its_own_order(app, clock):
    serve(app, failing_on({("a", 1)}), no_retry)
    app.post(*posts("a", 1, 2), tenant="north")
    app.post(*posts("a", 3), tenant="south")
    app.run_until_idle()
    assert posted(app) == {"a": [3]}


def test_a_message_without_a_key_is_ordered_by_its_correlation_id(app, clock):
    seen = []

    def take(note: Note, ctx):
        assert not note.text.startswith("bad")
        seen.append(note.text)

    no_retry(app.consumer("notes").handler(take).ordered()).build()
    app.create_tables()
    app.post(Note(text="bad"), Note(text="behind"), correlation_id="7")
    app.post(Note(text="bad too"), Note(text="free"))
    app.run_until_idle()
    assert seen == ["free"]


def test_deliver_stores_an_arrival_that_must_wait(app, clock):
    broken = {("a", 2)}
    ledger = serve(app, failing_on(broken), retry_once)
    one, two, three, other = (Envelope.of(post) for post in [*posts("a", 1, 2, 3), *posts("b", 1)])
    outcomes = [ledger.deliver(envelope).name for envelope in (one, two, three, other, one, two, three)]
    assert outcomes == ["APPLIED", "RETRYING", "POSTPONED", "APPLIED", *["DUPLICATE"] * 3]

    broken.clear()
    clock.advance(app, MINUTE)
    assert posted(app) == {"a": [1, 2, 3], "b": [1]}


def test_an_ordered_saga_holds_early_messages_and_lets_the_starter_pass(app, clock):
    trips.serve(app, trips.Trips(), lambda consumer: no_retry(consumer).ordered())
    app.post(Step(name="hotel"), Step(name="car"), Start())
    app.run_until_idle()
    assert log_of(app) == ["start", "hotel", "car"]


def test_a_saga_and_a_handler_of_one_consumer_share_the_order_of_a_key(app, clock):
    def refuse(post: Post, ctx):
        raise ConnectionError

    trips.serve(app, trips.Trips(), lambda consumer: retry_once(consumer).handler(refuse).ordered())
    app.post(Start(), *posts("1", 1), Step(name="behind the post"))
    app.run_until_idle()
    assert log_of(app) == ["start"]


def test_a_second_worker_serves_other_keys_but_not_the_one_that_is_running(server_apps):
    running, tried = Event(), Event()

    def pause(post, ctx):
        running.set()
        tried.wait()

    one, other = server_apps(), server_apps()
    serve(one, pause)
    ledger = serve(other)
    one.post(*posts("a", 1))
    with ThreadPoolExecutor() as pool:
        work = pool.submit(one.run_until_idle)
        running.wait()
        other.post(*posts("a", 2, 3), *posts("b", 1))
        other.run_until_idle()
        outcome, meanwhile = ledger.deliver(Envelope.of(Post(account="a", number=4))), posted(other)
        tried.set()
        work.result()
    assert (outcome, meanwhile) == (Outcome.POSTPONED, {"b": [1]})
    assert posted(other)["a"] == [1, 2, 3, 4]


def test_a_message_that_commits_late_with_a_low_number_is_still_delivered(server_app):
    app = server_app
    serve(app)
    app.post(*posts("a", 1, 2))
    with app.session() as slow:
        # The same rows, hidden in an open transaction, as a slow sender's would be.
        app.run_sync(slow, lambda session: session.connection().exec_driver_sql(LATE_COPY))
        for seq in app.scalars("SELECT seq FROM relayer_outbox"):
            app.execute(f"DELETE FROM relayer_outbox WHERE seq = {seq}")
        app.post(*posts("a", 3))
        app.run_until_idle()
        slow.commit()
    app.run_until_idle()
    assert posted(app) == {"a": [3, 1, 2]}


LATE_COPY = """
INSERT INTO relayer_outbox (consumer, message_id, type, body, version, source, line, created_at, due_at)
SELECT consumer, message_id, type, body, version, source, line, created_at, due_at FROM relayer_outbox ORDER BY seq
"""
