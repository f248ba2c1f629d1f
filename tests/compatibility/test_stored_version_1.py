"""A database that was left in the middle of its work at table version 1 is migrated, opened and finished."""

from contextlib import closing
from pathlib import Path

import pytest
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext

from relayer_sagas import ConfigurationError
from relayer_sagas.migrations import migrate
from relayer_sagas.storage.tables import SCHEMA_VERSION
from tests.compatibility.version_1.travel import TENANT, Added, Basket, Booked, Trip, create_app, send
from tests.migrations.environment import engine_for, run_script

pytestmark = pytest.mark.not_on_mysql("version 1 never ran there")


@pytest.fixture
def mails():
    return []


@pytest.fixture(params=["alembic", "create_tables"])
def app(request, url, mails):
    engine = engine_for(url)
    run_script(url, (Path(__file__).parent / "version_1" / f"{engine.name}.sql").read_text(encoding="utf-8"))
    with closing(create_app(url, mails)) as app:
        with pytest.raises(ConfigurationError, match=f"from_version=1, to_version={SCHEMA_VERSION}"):
            app.run_until_idle()
        if request.param == "alembic":
            with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
                migrate(1, SCHEMA_VERSION)
        else:
            app.create_tables()
        yield app


def trips(app):
    found = {key: app.sagas.get(Trip, key, tenant=TENANT) for key in range(1, 7)}
    return {key: (trip.saga_status, trip.log.strip()) for key, trip in found.items() if trip}


def test_what_was_stored_is_read(app):
    assert [status for status, _ in trips(app).values()] == ["active"] * 2 + ["compensating"] * 2 + ["completed"]
    history = app.sagas.history(Trip, 1, tenant=TENANT)
    assert [entry.message for entry in history] == [Booked(1, part) for part in ("flight", "hotel", "car")]
    assert app.sagas.get(Basket, "ada", tenant=TENANT).items == ("apple",)
    assert sorted(letter.consumer for letter in app.dead_letters.find()) == ["mail", "shopping", "travel"]


def test_everything_that_was_under_way_is_finished(app, mails):
    send(app, Booked(6, "flight"))
    app.run_until_idle()
    for letter in app.dead_letters.find():
        app.dead_letters.replay(letter.id)
    app.run_until_idle()

    assert trips(app) == {
        1: ("rejected", "+flight +hotel +car -car -hotel -flight expired"),
        2: ("completed", "+flight +hotel +car"),
        3: ("rejected", "+flight +boat +car -car -boat -flight cancelled"),
        4: ("rejected", "+flight +hotel +car -car -hotel -flight fraud"),
        5: ("completed", "+flight +hotel +car"),
        6: ("active", "+flight +hotel"),
    }
    assert app.sagas.get(Basket, "ada", tenant=TENANT).items == ("apple", "pear", "plum")
    assert [mail[:3] for mail in mails] == [
        ("retried", 2, {}),
        ("scheduled", 1, {"greeting": "grüß dich"}),
        ("dead", 1, {}),
    ]
    assert app.dead_letters.find() == []
    with app.engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT timeout FROM relayer_outbox").all() == [("expiry",)]  # trip 6's


def test_a_message_seen_before_the_upgrade_is_still_a_duplicate(app):
    send(app, Booked(5, "hotel"), id="5-hotel")
    app.run_until_idle()
    assert trips(app)[5] == ("completed", "+flight +hotel +car")
    send(app, Booked(5, "hotel"), id="another")
    app.run_until_idle()
    assert trips(app)[5] == ("completed", "+flight +hotel +car late")


def test_a_new_message_waits_behind_a_stored_dead_letter_of_its_key(app):
    send(app, Added("ada", "quince"))
    app.run_until_idle()
    assert app.sagas.get(Basket, "ada", tenant=TENANT).items == ("apple",)
    app.dead_letters.discard(app.dead_letters.find(consumer="shopping")[0].id)
    app.run_until_idle()
    assert app.sagas.get(Basket, "ada", tenant=TENANT).items == ("apple", "plum", "quince")


def test_a_replay_has_the_idempotency_key_that_it_had_before_the_upgrade(app, mails):
    (letter,) = app.dead_letters.find(consumer="mail")
    app.dead_letters.replay(letter.id)
    app.run_until_idle()
    (key,) = [key for text, _, _, key in mails if text == "dead"]
    assert letter.error.splitlines()[0] == f"Broken: {key}"
