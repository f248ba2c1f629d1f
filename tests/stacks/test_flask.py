"""Handlers and views that use Flask-SQLAlchemy's `db.session`."""

import re
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from flask import Flask, current_app, g, has_app_context, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import event

from relayer_sagas import (
    AsyncRelayer,
    ConfigurationError,
    Envelope,
    Flow,
    FlowState,
    Relayer,
    Saga,
    SagaDocument,
    SagaHook,
    SagaState,
    current_saga,
    message,
    step,
)
from relayer_sagas.flask import init_app
from relayer_sagas.testing import Harness, explore
from tests.support import servers
from tests.support.apps import Event
from tests.support.processes import wait_until


@message("orders.placed", key="id")
@dataclass
class Placed:
    id: int


class Basket(SagaDocument, name="flask_basket"):
    items: int = 0


def make_site(url, **config):
    """As an application factory does."""
    db, flask_app = SQLAlchemy(), Flask(__name__)
    flask_app.config.update(SQLALCHEMY_DATABASE_URI=url, SHOP="Tea & Co", **config)
    db.init_app(flask_app)

    class Note(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        text = db.Column(db.String(100))

    class Order(FlowState, db.Model):
        id = db.Column(db.Integer, primary_key=True)
        shop = db.Column(db.String(100))

    app = Relayer(url)

    @flask_app.post("/orders/<int:id>")
    def place(id):
        db.session.add(Note(text=f"view {id}"))
        db.session.flush()
        app.send(db.session, Placed(id))
        if "abandon" not in request.args:
            db.session.commit()
        return ""

    @flask_app.get("/notes")
    def notes():
        return [each.text for each in Note.query.order_by(Note.text)]

    client = flask_app.test_client()
    parts = {"db": db, "flask_app": flask_app, "app": app, "Note": Note, "Order": Order, "post": client.post}
    return SimpleNamespace(**parts, notes=lambda: client.get("/notes").json)


def close(site):
    site.app.close()
    with site.flask_app.app_context():
        for engine in site.db.engines.values():
            engine.dispose()


@pytest.fixture
def site(url):
    site = make_site(url)
    init_app(site.app, site.flask_app, site.db)
    site.app.create_tables()
    with site.flask_app.app_context():
        site.db.create_all()
    yield site
    close(site)


def handle(site, act, configure=lambda consumer: consumer):
    def placed(message: Placed, ctx):
        act(message, ctx)

    configure(site.app.consumer("orders").handler(placed).retry([])).build()


@pytest.mark.parametrize("batch", [1, 8])
def test_what_a_handler_does_through_db_session_commits_or_rolls_back_with_its_delivery(site, batch):
    def act(message, ctx):
        assert site.db.session() is ctx.session
        assert "seen" not in g
        g.seen = site.Note.query.filter(site.Note.text.like("handled%")).count()
        site.db.session.add(site.Note(text=f"handled {message.id} after {g.seen} at {current_app.config['SHOP']}"))
        site.db.session.flush()
        if message.id == 2:
            raise ValueError("no")

    handle(site, act, lambda consumer: consumer.batch(batch))
    for id in (1, 2, 3):
        site.post(f"/orders/{id}")
    site.app.run_until_idle()
    assert site.notes()[:3] == ["handled 1 after 0 at Tea & Co", "handled 3 after 1 at Tea & Co", "view 1"]
    assert [each.error_type for each in site.app.dead_letters.find()] == ["ValueError"]
    assert not has_app_context()


def test_a_context_that_a_handler_pushes_has_the_deliverys_session_too(site):
    def act(message, ctx):
        with site.flask_app.app_context():
            site.db.session.add(site.Note(text="inner"))
        site.db.session.add(site.Note(text="outer"))

    handle(site, act)
    site.post("/orders/1")
    site.app.run_until_idle()
    assert site.notes() == ["inner", "outer", "view 1"]


def test_engine_options_that_deliveries_would_lack_are_refused(sqlite_url):
    site = make_site(sqlite_url, SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"timeout": 9}})
    with pytest.raises(ConfigurationError, match=r"Relayer\(db\.engine\)"):
        init_app(site.app, site.flask_app, site.db)
    with site.flask_app.app_context():
        site.app = Relayer(site.db.engine)
        site.db.create_all()
    init_app(site.app, site.flask_app, site.db)
    handle(site, lambda message, ctx: site.db.session.add(site.Note(text="handled")))
    site.app.create_tables()
    with site.flask_app.app_context():
        site.app.send(site.db.session, Placed(1))
        site.db.session.commit()
    site.app.run_until_idle()
    assert site.notes() == ["handled"]
    close(site)


def test_a_send_in_a_view_is_in_the_views_own_transaction(site):
    handle(site, lambda message, ctx: None)
    connections = []
    with site.flask_app.app_context():
        event.listen(site.db.engine, "before_cursor_execute", lambda c, _, sql, *rest: connections.append((c, sql)))
    site.post("/orders/1")
    [view], [send] = (
        [c for c, sql in connections if re.search(rf"INSERT INTO \S*{name}\s", sql)] for name in ("note", "outbox")
    )
    assert view is send
    site.post("/orders/2?abandon")
    assert (site.app.run_until_idle(), site.notes()) == (1, ["view 1"])


def test_a_request_on_another_thread_has_a_session_of_its_own(site):
    started, seen = Event(), Event()

    def act(message, ctx):
        site.db.session.add(site.Note(text="handled"))
        site.db.session.flush()
        started.set()
        seen.wait()

    handle(site, act)
    site.post("/orders/1")
    with site.app.worker():
        started.wait()
        assert site.notes() == ["view 1"]
        seen.set()
        wait_until(lambda: site.notes() == ["handled", "view 1"])


def test_a_delivery_inside_a_context_leaves_that_contexts_session_alone(site):
    handle(site, lambda message, ctx: site.db.session.add(site.Note(text="handled")))
    site.post("/orders/1")
    with site.flask_app.app_context():
        own = site.db.session()
        site.app.run_until_idle()
        assert site.db.session() is own
    assert site.notes() == ["handled", "view 1"]


def test_a_commit_in_a_handler_is_refused_and_the_callback_for_its_dead_letter_has_db_session_too(site):
    def act(message, ctx):
        site.db.session.add(site.Note(text="handled"))
        site.db.session.commit()

    def tell(message, error, ctx):
        site.db.session.add(site.Note(text=str(error)[:16]))

    handle(site, act, lambda consumer: consumer.on_dead_letter(tell))
    site.post("/orders/1")
    site.app.run_until_idle()
    assert site.notes() == ["session.commit()", "view 1"]


def test_listeners_and_teardown_functions_run_in_the_context_and_a_failed_teardown_changes_nothing(site):
    heard = []

    @site.flask_app.teardown_appcontext
    def tear_down(error):
        if "id" in g:
            heard.append(f"teardown {g.id}")
            raise RuntimeError("too late")

    handle(site, lambda message, ctx: setattr(g, "id", message.id), lambda consumer: consumer.batch(8))
    for id in (1, 2):
        site.post(f"/orders/{id}")
    event.listen(site.db.session, "after_commit", lambda session: heard.append(f"commit {g.id}"))
    assert site.app.run_until_idle() == 2
    assert heard == ["commit 1", "commit 2", "teardown 2", "teardown 1"]
    assert site.app.dead_letters.find() == []


def test_a_flow_on_a_flask_model_runs_for_real_and_in_the_harness(site):
    class Ordering(Flow[site.Order, Placed]):
        def create(self, message, ctx):
            return site.Order(id=message.id)

        @step(transaction=False)
        def call(self, order, ctx):
            order.shop = current_app.config["SHOP"]

        @step
        def note(self, order, ctx):
            site.db.session.add(site.Note(text=f"{order.shop} has {site.Order.query.count()}"))

    site.app.consumer("orders").saga(Ordering()).build()
    with Harness(site.app) as harness:
        harness.send(Placed(5))
        assert site.app.sagas.get(site.Order, 5).is_completed
    site.post("/orders/1")
    site.app.run_until_idle()
    assert site.notes() == ["Tea & Co has 1", "view 1"]


def test_a_handler_that_wrote_from_an_outdated_document_and_completed_it_is_run_again(server_url):
    site, attempts = make_site(server_url), []

    def check_out(placed: Placed, ctx):
        if (scope := current_saga(Basket)).state.items == 0:
            scope.state.items = 1
            return
        attempts.append(placed)
        if len(attempts) == 1:
            servers.execute(server_url, "UPDATE relayer_documents SET saga_version = saga_version + 1")
        site.db.session.add(site.Note(text=f"attempt {len(attempts)}"))
        scope.complete()

    init_app(site.app, site.flask_app, site.db)
    baskets = site.app.consumer("baskets").handler(check_out).hook(SagaHook(Basket, Placed)).build()
    site.app.create_tables()
    with site.flask_app.app_context():
        site.db.create_all()
    for _ in range(2):
        baskets.deliver(Envelope.of(Placed(1)))
    assert site.notes() == ["attempt 2"]
    close(site)


def test_the_explorer_tries_every_order_of_handlers_that_use_db_session(site):
    db, seen = site.db, set()

    def note(placed: Placed, ctx):
        db.session.add(site.Note(text=f"order {placed.id}"))

    def look(h):
        with h.session() as session:
            seen.add(session.get(site.Note, 1).text)

    site.app.consumer("notes").handler(note).build()
    assert explore(site.app, [Placed(1), Placed(2), Placed(3)], look, metadata=db.metadata).exhaustive
    assert seen == {"order 1", "order 2", "order 3"}


def test_a_model_with_a_bind_key_goes_to_its_own_database_and_cannot_be_a_state(url, tmp_path):
    site = make_site(url, SQLALCHEMY_BINDS={"audit": f"sqlite:///{tmp_path / 'audit.db'}"})

    class Entry(SagaState, site.db.Model):
        __bind_key__ = "audit"
        id = site.db.Column(site.db.Integer, primary_key=True)

    class Auditing(Saga[Entry, Placed]):
        def transition(self, entry, message, ctx): ...

    init_app(site.app, site.flask_app, site.db)
    with pytest.raises(ConfigurationError, match="different engine"):
        site.app.consumer("audit").saga(Auditing()).build()
    site.app.close()
    with closing(Relayer(url)) as site.app:
        init_app(site.app, site.flask_app, site.db)
        handle(site, lambda message, ctx: site.db.session.add_all([Entry(id=7), site.Note(text="handled")]))
        site.app.create_tables()
        with site.flask_app.app_context():
            site.db.create_all()
            site.app.send(site.db.session, Placed(1))
            site.db.session.commit()
            site.app.run_until_idle()
            assert ([each.id for each in Entry.query], site.notes()) == ([7], ["handled"])
    close(site)


def test_a_set_up_that_could_not_commit_as_one_is_refused(sqlite_url):
    site = make_site(sqlite_url)
    with pytest.raises(ConfigurationError, match="could not commit together"):
        init_app(Relayer(f"{sqlite_url}.other"), site.flask_app, site.db)
    with pytest.raises(ConfigurationError, match="not AsyncRelayer"):
        init_app(AsyncRelayer(sqlite_url), site.flask_app, site.db)
    with pytest.raises(ConfigurationError, match=r"Call db\.init_app"):
        init_app(site.app, site.flask_app, SQLAlchemy())
