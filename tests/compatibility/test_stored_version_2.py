"""A database that was left in the middle of its work at table version 2 is opened and finished."""

from contextlib import closing
from pathlib import Path

import pytest

from relayer_sagas.operations import Operations
from tests.compatibility.version_2.tours import Confirmed, Paid, Stop, Tour, Wanted, create_app, send
from tests.migrations.environment import engine_for, run_script
from tests.support import mysql


@pytest.fixture
def calls():
    return []


@pytest.fixture
def app(url, calls):
    name = "mariadb" if mysql.is_mysql(url) else engine_for(url).name
    if name == "mariadb" and "MariaDB" not in mysql.execute(url, "SELECT version()")[0][0]:
        pytest.skip("MySQL has other collations than this dump names.")
    script = (Path(__file__).parent / "version_2" / f"{name}.sql").read_text(encoding="utf-8")
    if name == "mariadb":
        # As the header of a full dump does. Strict mode refuses the values dumped for a generated column.
        script = f"SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO';\n{script}"
    run_script(url, script)
    with closing(create_app(url, calls)) as app:
        app.create_tables()
        yield app


def tours(app):
    return {key: app.sagas.get(Tour, key) for key in range(1, 7)}


def test_what_was_stored_is_read(app):
    assert [(each.saga_status, each.saga_step) for each in tours(app).values()] == [
        ("active", "coach"),
        ("compensating", "coach"),
        ("compensating", "stops"),
        ("active", "stops"),
        ("active", "stops"),
        ("active", "payment"),
    ]
    operations = Operations(app)
    assert app.sagas.get(Stop, "Köln 4").town == "Köln 4"
    assert app.sagas.history(Tour, 4)[0].message == Wanted(4)
    assert operations.saga("tours", 6).history[-1].by == "kim"
    assert [each.name for each in operations.schedules()] == ["newsletter"]
    assert operations.check().ok


def test_everything_that_was_under_way_is_finished(app, calls):
    operations, (letter,) = Operations(app), app.dead_letters.find()
    operations.reject("tours", 5, "flood")
    app.dead_letters.replay(letter.id)
    send(app, Wanted(3), id="wanted-3")
    for message in (Confirmed("Köln 4"), Paid(6)):
        send(app, message)
    app.run_until_idle()
    operations.fire("tours", 4, "rest")
    assert [name for name, key in calls if key is None] == []  # the mail is still paused
    assert operations.resume("mail")
    app.run_until_idle()

    assert {
        key: (each.saga_status, each.log.replace("+rested +paid", "+paid +rested").strip())
        for key, each in tours(app).items()
    } == {
        1: ("active", "+coach"),
        2: ("rejected", "?coach no answer"),
        3: ("rejected", "+coach -coach strike"),
        4: ("completed", "+coach +paid +rested"),
        5: ("rejected", "+coach -coach flood"),
        6: ("completed", "edited +paid +rested"),
    }
    assert app.sagas.get(Stop, "Köln 5").saga_status == "rejected"
    mails = [name for name, key in calls if key is None]
    assert mails[0] == "urgent" and sorted(mails[1:]) == ["brochure 4", "brochure 6", "deferred", "newsletter"]
    assert letter.error.splitlines()[0] == f"Broken: {dict(calls)['cancel 3']}"
    assert app.dead_letters.find() == []
