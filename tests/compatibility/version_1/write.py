"""Wrote the two dumps beside it: `python -m tests.compatibility.version_1.write`. It needs pg_dump.

They are a record of what users' databases hold. Once version 1 is released, never write them again: if a test fails on
them, the change would break those databases too.
"""

from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from relayer_sagas.storage.tables import SCHEMA_VERSION
from tests.compatibility import dumps
from tests.compatibility.version_1.travel import TENANT, Added, Booked, Ended, SendMail, Trip, create_app, send
from tests.support.internals import database_of


def fill(url):
    with closing(create_app(url, [], broken={"boat", "pear", "dead", "retried"})) as app:
        # Time stands still, in the past: nothing scheduled is due now, and all of it is when a test opens the dump.
        database_of(app).dialect.clock = lambda: datetime(2025, 1, 1, tzinfo=UTC)
        app.create_tables()
        for trip in (1, 2, 3, 4, 5):
            for part in ("flight", "boat" if trip == 3 else "hotel", "car"):
                send(app, Booked(trip, part), id=f"{trip}-{part}")
        send(app, Ended(3, "cancelled"))  # its compensation stops at the boat, as a dead letter
        send(app, Ended(5, "confirmed"))
        send(app, Booked(6, "hotel"))  # held, since its saga has not started
        for item in ("apple", "pear", "plum"):  # the pear is dead-lettered, and the plum waits behind it
            send(app, Added("ada", item))
        send(app, SendMail("dead"))
        send(app, SendMail("retried"))
        send(app, SendMail("scheduled"), after=timedelta(days=30), headers={"greeting": "gr\u00fc\u00df dich"})
        app.run_until_idle()
        send(app, Ended(2, "confirmed"))  # still queued, ahead of the timeout that it cancels
        app.sagas.reject(Trip, 4, "fraud", tenant=TENANT)  # its first compensation is still queued


def main():
    assert SCHEMA_VERSION == 1, "Copy this folder for a new version."
    for name, dump in (("sqlite", dumps.of_sqlite), ("postgresql", dumps.of_postgresql)):
        dumps.save(Path(__file__).with_name(f"{name}.sql"), dump(fill))


if __name__ == "__main__":
    main()
