from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from threading import Barrier

import pytest
from sqlalchemy import insert

from relayer_sagas import ConfigurationError, Envelope, MessageError, Outcome
from relayer_sagas.operations import DeadLetterFilter, PurgeReport, purge
from tests.operations.shop import Added, Booked, Charge, Event, Note, Order, Shipped
from tests.support.internals import database_of

NOW = timedelta(0)
INBOX_BATCH = 50


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(purge, "_SAGA_BATCH", 2)
    monkeypatch.setattr(purge, "_INBOX_BATCH", INBOX_BATCH)


def test_nothing_is_purged_before_its_age(shop, ops):
    shop.run(Event(1, "complete"), Event(2, "fail"))
    hour = timedelta(hours=1)

    assert ops.purge() == ops.purge(inbox=hour, ended_sagas=hour, dead_letters=hour) == PurgeReport()
    assert ops.purge(ended_sagas=timedelta(days=365_000)) == PurgeReport()
    for wrong in ({"inbox": -hour}, {"ended_sagas": 30}, {"names": ["orders"]}):
        with pytest.raises(MessageError):
            ops.purge(**wrong)


def test_ended_sagas_of_every_kind_go_with_their_history_and_their_keys_start_again(shop, ops):
    shop.send(Booked("x", 1), Booked("x", 2), Booked("y", 1), Added("a", last=True), Added("b"), tenant="acme")
    shop.run(Event(1, "complete"), Event(2), Event(3, "reject"), Shipped(1))

    assert ops.purge(ended_sagas=NOW, names=["Parcel"]) == PurgeReport(sagas=1, history=1)
    planned = ops.purge(ended_sagas=NOW, dry_run=True)
    assert planned == ops.purge(ended_sagas=NOW) == PurgeReport(sagas=6, history=8)

    left = [
        shop.count(table) for table in ("orders", "seats", "parcels", "labels", "relayer_documents", "relayer_history")
    ]
    assert left == [1, 0, 0, 0, 1, 2]
    shop.run(Event(1))
    assert [entry.outcome for entry in shop.app.sagas.history(Order, 1)] == [Outcome.APPLIED]


def test_a_saga_is_kept_while_it_compensates_or_anything_of_its_own_is_pending(shop, ops):
    shop.broken.update({"provider", "undo"})
    shop.run(Event(1, "reject"), Event(2, "charge"), *(Event(n, "complete") for n in (2, 3, 4)))
    shop.send(Event(3), after=timedelta(days=1))

    report = ops.purge(ended_sagas=NOW)

    assert (report.sagas, report.kept_sagas) == (1, 2)
    assert shop.sql("SELECT id FROM orders ORDER BY id") == [(1,), (2,), (3,)]


def test_a_saga_that_other_rows_refer_to_is_left_whole_and_the_fix_is_named(shop, ops):
    shop.run(Event(1, "complete"))
    shop.sql("CREATE TABLE invoices (order_id integer, FOREIGN KEY (order_id) REFERENCES orders (id))")
    shop.sql("INSERT INTO invoices VALUES (1)")

    with pytest.raises(ConfigurationError, match="CASCADE"):
        ops.purge(ended_sagas=NOW)
    assert (shop.count("orders"), shop.count("relayer_history")) == (1, 1)


def test_a_dead_letter_with_work_behind_it_is_not_purged(shop, ops):
    shop.broken.update({"provider", "undo"})
    shop.run(Charge(1), Note("alone", fail="x"), Note("k", fail="x"), Note("k"), Event(1, "reject"))

    planned = ops.purge(dead_letters=NOW, dry_run=True)

    assert planned == ops.purge(dead_letters=NOW) == PurgeReport(dead_letters=2, kept_dead_letters=2)
    assert {each.key for each in ops.dead_letters().items} == {"k", "1"}


def test_a_dead_letter_replayed_after_the_inbox_was_purged_applies_once(shop, ops):
    shop.broken.add("provider")
    charge = Envelope.of(Charge(1))
    shop.payments.deliver(charge)
    shop.broken.clear()
    shop.run(Charge(2))

    assert ops.purge(inbox=NOW).inbox == 1
    assert shop.payments.deliver(charge) is Outcome.DUPLICATE
    ops.replay(DeadLetterFilter())
    shop.run()

    assert shop.payments.deliver(charge) is Outcome.DUPLICATE
    assert shop.charged == [2, 1]


def test_purges_at_once_share_the_work_and_leave_what_is_recent_or_pending(shop, ops):
    shop.run(*(Event(n, "complete") for n in range(10)), Event(99))
    old = {"scope": "s", "consumer": "c", "received_at": datetime.now(UTC) - timedelta(days=8)}
    with shop.app.engine.begin() as connection:
        rows = [{**old, "message_id": str(n), "pending": n if n < 5 else None} for n in range(1005)]
        connection.execute(insert(database_of(shop.app).tables.inbox), rows)
    barrier = Barrier(4)

    def run(_):
        totals = [0]
        barrier.wait()
        report = ops.purge(ended_sagas=NOW, progress=lambda what, done: what == "inbox rows" and totals.append(done))
        assert max(after - before for before, after in pairwise(totals)) <= INBOX_BATCH
        return report

    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(run, range(4)))

    assert (sum(each.inbox for each in reports), sum(each.sagas for each in reports)) == (1000, 10)
    assert [shop.count(table) for table in ("relayer_inbox", "orders", "relayer_history")] == [5 + 11, 1, 1]
