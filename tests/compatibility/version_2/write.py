"""Wrote the dumps beside it: `python -m tests.compatibility.version_2.write`. It needs pg_dump and mariadb-dump.

They are a record of what users' databases hold. Once version 2 is released, never write them again: if a test fails on
them, the change would break those databases too.
"""

from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from relayer_sagas.operations import Operations
from relayer_sagas.storage.tables import SCHEMA_VERSION
from tests.compatibility import dumps
from tests.compatibility.version_2.tours import Confirmed, Paid, SendMail, Wanted, create_app, send
from tests.support.internals import database_of


def fill(url):
    with closing(create_app(url, [], broken={"coach 1", "coach 2", "cancel 3", "deferred"})) as app:
        # Time stands still, in the past: nothing scheduled is due now, and all of it is when a test opens the dump.
        database_of(app).dialect.clock = lambda: datetime(2025, 1, 1, tzinfo=UTC)
        app.create_tables()
        operations = Operations(app)
        for tour in range(1, 7):  # 1 and 2 retry their outside call, and the others wait for their child
            send(app, Wanted(tour), id=f"wanted-{tour}")
        send(app, Paid(4))  # held for a later step
        send(app, Confirmed("Köln 6"))  # so it waits and sleeps, side by side
        send(app, SendMail("deferred"))
        app.run_until_idle()
        operations.reject("tours", 3, "strike")  # its undo becomes a dead letter
        operations.edit("tours", 6, {"log": "edited "}, "a wish", by="kim")
        app.run_until_idle()
        operations.pause("mail")
        send(app, SendMail("urgent"), priority=10)
        operations.reject("tours", 2, "no answer")  # its step has no known result, and has yet to find that out


def main():
    assert SCHEMA_VERSION == 2, "Copy this folder for a new version."
    for name, dump in (("sqlite", dumps.of_sqlite), ("postgresql", dumps.of_postgresql), ("mariadb", dumps.of_mariadb)):
        dumps.save(Path(__file__).with_name(f"{name}.sql"), dump(fill))


if __name__ == "__main__":
    main()
