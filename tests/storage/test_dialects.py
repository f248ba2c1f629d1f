"""The contract of a dialect. A new one joins by a line in `DIALECTS`."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest
from sqlalchemy import func, insert, select, text, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from relayer_sagas import Envelope
from relayer_sagas.base.runtime import Runtime
from relayer_sagas.messages.encryption import Cipher
from relayer_sagas.storage import schema
from relayer_sagas.storage.connection import Fault
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.dialect import Dialect
from relayer_sagas.storage.records import Admission, Claimed, ClaimRequest, Entry, QueuedMessage, Skip, WriteSet
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.storage.state import history
from tests.delivery.accounts import Account

# The fixture that gives its database, the class if it is not the one that the URL chooses, and RELAYER_FAST_PATHS.
DIALECTS = {
    "sqlite": ("sqlite_url", None, "1"),
    "postgresql": ("postgres_url", None, "1"),
    "postgresql-plain": ("postgres_url", None, "0"),
    "mysql": ("mysql_url", None, "1"),
    "portable": ("direct_postgres_url", Dialect, "1"),  # it knows nothing of poolers
}
NOW = datetime(2030, 1, 1, tzinfo=UTC)
MINUTE = timedelta(minutes=1)

pytestmark = pytest.mark.database


class Store:
    """A database with empty tables, whose clock stands at `now`."""

    def __init__(self, url, dialect_class):
        self.now = NOW
        self.database = Database(url, clock=lambda: self.now)
        if dialect_class:
            self.database.dialect = dialect_class(None, lambda: self.now)
        self.dialect, self.tables = self.database.dialect, self.database.tables
        self.slot = ConnectionSlot(self.database)
        with self.slot.transaction() as connection:
            schema.create(self.database, connection, [Account.metadata])

    def write(self, **work):
        with self.slot.transaction() as connection:
            return self.dialect.write(connection, WriteSet(**work), self.now)

    def claim(self, limit=100, slot=None, **quotas):
        return self.dialect.claim(slot or self.slot, ClaimRequest(quotas or {"a": limit}, limit, lease=10)).rows

    def admit(self, *rows):
        with self.slot.transaction() as connection:
            return self.dialect.admit(connection, rows, 60, None).admissions

    def all(self, *columns):
        with self.slot.transaction(write=False) as connection:
            return [tuple(record) for record in connection.execute(select(*columns).order_by(*columns))]


@pytest.fixture(params=DIALECTS)
def store(request, monkeypatch):
    fixture, dialect_class, fast_paths = DIALECTS[request.param]
    monkeypatch.setenv("RELAYER_FAST_PATHS", fast_paths)
    store = Store(request.getfixturevalue(fixture), dialect_class)
    yield store
    store.slot.release()
    store.database.close()


def row(id, consumer="a", **fields):
    return QueuedMessage(Envelope(str(id), "note", b"{}"), consumer, **fields)


def ids(rows):
    return [each.envelope.id for each in rows]


def test_a_send_is_claimed_as_it_was_written(store):
    envelope = Envelope("Ид 1", "note", b"\x00\xff", 3, "shop", "k", "cause", "north", {"h": "\x00\N{SNOWMAN}"})
    sent = QueuedMessage(envelope, "a", "k", "trips\tnorth\tk", "group", undo='{"entry": 1}')
    assert store.write(sends=[sent]) == {"a"}
    [claimed] = store.claim()
    assert claimed.values(Cipher()) == sent.values(Cipher())
    assert (claimed.attempts, claimed.starts, claimed.lease) == (0, None, 10)


def test_a_row_is_claimed_only_when_due_and_once_for_its_lease(store):
    assert store.write(sends=[row("later", delay=5.0), row("dated", at=NOW + MINUTE)]) == set()
    assert store.claim() == []
    store.now += timedelta(seconds=5)
    [first] = store.claim()
    assert (first.envelope.id, store.claim()) == ("later", [])
    store.now += timedelta(seconds=10)
    [again] = store.claim()
    assert (again.seq, again.claim, again.starts) == (first.seq, first.claim, 0)
    store.now = NOW + MINUTE
    assert ids(store.claim()) == ["later", "dated"]


def test_consumers_take_turns_within_their_quotas_and_the_limit(store):
    store.write(sends=[row(f"{consumer}{n}", consumer) for consumer in "abc" for n in range(4)])
    assert ids(store.claim(4, a=3, b=1)) == ["a0", "a1", "a2", "b0"]
    assert ids(store.claim(3, c=9, b=9)) == ["b1", "c0", "c1"]


def test_a_claim_passes_over_the_given_sagas_and_goes_on_where_it_stopped(store):
    def claim(limit, after=None):
        return store.dialect.claim(store.slot, ClaimRequest({"a": limit}, limit, 10, Skip(skipped, after)))

    skipped = frozenset({'s\t\t"Ид\\', *(f"s\t\t{n}" for n in range(300))})
    for name, saga_id in enumerate(['s\t\t"Ид\\', None, "s\t\t7", 's\t\t"ид\\', "s\t\t8", "s\t\t300", "s\t\t9"]):
        store.now += timedelta(seconds=1)
        store.write(sends=[row(name, saga_id=saga_id)])
    first = claim(2)
    assert (ids(first.rows), first.skipped_to[0]) == (["1", "3"], NOW + timedelta(seconds=3))
    store.write(sends=[row("behind", at=NOW), row("urgent", saga_id="s\t\t9", priority=5)])
    second = claim(2, first.skipped_to)
    assert (ids(second.rows), second.skipped_to[0]) == (["5"], store.now)
    assert claim(2, second.skipped_to) == Claimed([], {}, second.skipped_to)
    assert ids(store.claim()) == ["urgent", "behind", "0", "2", "4", "6"]


def test_claims_at_once_share_no_row(store):
    store.write(sends=[row(n) for n in range(40)])
    barrier = Barrier(4)

    def claim_all(_):
        with ConnectionSlot(store.database) as slot:
            barrier.wait(20)
            return [id for _ in range(12) for id in ids(store.claim(5, slot))]

    with ThreadPoolExecutor(4) as pool:
        claimed = [id for found in pool.map(claim_all, range(4)) for id in found]
    assert sorted(claimed + ids(store.claim()), key=int) == [str(n) for n in range(40)]


def test_only_the_head_of_an_order_group_is_claimed(store):
    store.write(sends=[row(1, order_group="g"), row(2, order_group="g")])
    store.write(sends=[row(3, order_group="g"), row(4, order_group="h")])
    assert ids(store.claim()) == ["1", "4"]


@pytest.mark.parametrize("together", [False, True])
def test_admission_takes_each_identity_once_and_only_under_its_claim(store, together):
    assert store.admit(row("seen")) == [Admission.ADMITTED]
    store.write(sends=[row("new"), row("seen"), row("lost")])
    rows = store.claim()
    rows[2].claim += 1
    admissions = store.admit(*rows) if together else [store.admit(each)[0] for each in rows]
    assert admissions == [Admission.ADMITTED, Admission.DUPLICATE, Admission.LOST]
    assert store.all(store.tables.outbox.c.message_id) == [("lost",)]
    assert store.admit(row("new")) + store.admit(row("new", "b")) == [Admission.DUPLICATE, Admission.ADMITTED]


def test_identities_that_differ_in_case_accent_or_trailing_space_are_different(store):
    assert [store.admit(row(id))[0] for id in ("e", "E", "é", "e ")] == [Admission.ADMITTED] * 4


def test_a_reserved_identity_is_only_its_own_rows_to_finish(store):
    mine, copy, dialect = row(1, seq=10), row(1, seq=11), store.dialect
    with store.slot.transaction() as connection:
        assert [dialect.reserve_identity(connection, each, NOW) for each in (mine, mine, copy)] == [True, True, False]
        finished = [dialect.finish_identity(connection, each, NOW) for each in (copy, row(1), mine, mine)]
        assert finished == [False, False, True, False]
        assert not dialect.reserve_identity(connection, mine, NOW)


def test_arrivals_are_stored_in_order_without_their_duplicates(store):
    store.admit(row("seen"))
    rows = [row("z"), row("seen"), row("a"), row("z")]
    assert set(store.dialect.store_arrivals(store.slot, rows)) == {rows[1], rows[3]}
    assert store.dialect.store_arrivals(store.slot, [again := row("a")]) == [again]
    claimed = store.claim()
    assert (ids(claimed), store.admit(*claimed)) == (["z", "a"], [Admission.ADMITTED] * 2)


def test_a_timeout_is_replaced_cancelled_and_ended_with_its_saga(store):
    def set_timeouts(*triples):
        timers = [row(id, saga_id=saga, timeout=name, delay=60.0) for saga, name, id in triples if id]
        store.write(timeouts={(saga, name): id for saga, name, id in triples}, sends=timers)
        current = store.all(store.tables.timeouts.c.message_id)
        assert current == store.all(store.tables.outbox.c.message_id)
        return [id for (id,) in current]

    assert set_timeouts(("s", "pay", "1"), ("s", "ship", "2"), ("t", "pay", "3")) == ["1", "2", "3"]
    assert set_timeouts(("s", "pay", "4"), ("s", "ship", None)) == ["3", "4"]
    store.write(ended=["s"], changed=["s"])
    assert set_timeouts() == ["3"]


def test_a_change_wakes_the_messages_held_for_that_saga(store):
    store.write(sends=[row(1, saga_id="s", delay=60.0), row(2, saga_id="t", delay=60.0)])
    with store.slot.transaction() as connection:
        connection.execute(update(store.tables.outbox).values(held_since=NOW))
    assert store.write(changed=["s"]) == ({"a"} if store.dialect.reports_wakes else set())
    assert ids(store.claim()) == ["1"]


def test_history_is_walked_backwards_within_one_saga(store):
    def entry(id, saga_id, outcome="applied"):
        return Entry(row(id).envelope, "a", saga_id, "message", outcome, "active", None, [["x", "y"]], NOW)

    store.write(history=[entry(0, "r"), entry(1, "s"), entry(2, "t"), entry(3, "s"), entry(4, "s", "late")])
    found, before = [], history.LAST_SEQUENCE
    with store.slot.transaction(write=False) as connection:
        query = history.newest_undoable(store.tables, store.dialect.history_before)
        while each := history.newest(connection, query, "s", before):
            found.append((each.envelope.id, each.sent, each.recorded_at))
            before = each.seq
    assert found == [("3", [["x", "y"]], NOW), ("1", [["x", "y"]], NOW)]


def test_rows_held_for_publishing_are_claimed_by_nobody_else(store):
    store.write(sends=[row(1), row(2)])
    mine, lost = store.claim()
    lost.claim += 1
    store.now += MINUTE
    with store.dialect.hold_for_publish(store.slot, [mine, lost], 10, 60) as (held, finish):
        with ConnectionSlot(store.database) as other:
            assert (held, "1" in ids(store.claim(slot=other))) == ([mine], False)
        with finish() as connection:
            outbox = store.tables.outbox
            taken = store.dialect.take(connection, outbox, outbox.c.seq == mine.seq, [outbox.c.message_id])
    assert ([each.message_id for each in taken], store.all(outbox.c.message_id)) == (["1"], [("2",)])


def test_locked_states_are_changed_one_transaction_at_a_time(store):
    mapper, barrier = Account.__mapper__, Barrier(4)
    with store.slot.transaction() as connection:
        connection.execute(insert(Account), [{"id": 1, "total": 0}, {"id": 2, "total": 0}, {"id": 3, "total": 0}])

    def add_one(keys):
        barrier.wait(20)
        for _ in range(5):
            with (
                ConnectionSlot(store.database) as slot,
                slot.transaction() as connection,
                Session(connection) as session,
            ):
                store.dialect.lock_states(session, mapper, keys)
                for account in store.dialect.load_states(session, mapper, keys):
                    account.total += 1
                session.flush()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, [[(1,), (2,)], [(2,), (1,), (9,)], [(1,)], [(2,)]]))
    assert store.all(Account.id, Account.total) == [(1, 15), (2, 15), (3, 0)]


def test_triggers_and_unique_columns_are_never_denied(store):
    actions = {"sqlite": "BEGIN SELECT 1; END", "postgresql": "EXECUTE FUNCTION suppress_redundant_updates_trigger()"}
    action = actions.get(store.database.engine.name, "SET @noted = 1")
    lines = store.database.engine.dialect.identifier_preparer.quote("lines")
    with store.slot.transaction() as connection:
        connection.execute(text("CREATE UNIQUE INDEX one_code ON accounts (code)"))
        connection.execute(text(f"CREATE TRIGGER noting BEFORE UPDATE ON {lines} FOR EACH ROW {action}"))
        facts = [store.dialect.facts_of(connection, [name]) for name in ("accounts", "lines", "relayer_timeouts")]
    knows = type(store.dialect) is not Dialect
    assert facts == ([(False, True), (True, False), (False, False)] if knows else [(True, True)] * 3)


def test_a_snapshot_does_not_see_later_commits(store):
    count = select(func.count()).select_from(store.tables.outbox)
    with ConnectionSlot(store.database) as reader, reader.transaction(write=False) as connection:
        store.dialect.begin_snapshot(connection)
        before = connection.scalar(count)
        store.write(sends=[row(1)])
        assert (before, connection.scalar(count)) == (0, 0)


def test_its_own_clock_is_aware_and_near_ours(store):
    store.dialect.clock = None
    with store.slot.transaction() as connection:
        times = [store.dialect.limit_time(connection, 60), store.dialect.now(connection)]
    assert all(time.tzinfo is UTC and abs(time - datetime.now(UTC)) < 10 * MINUTE for time in times)


@pytest.mark.parametrize(
    ("sql", "fault"),
    [("INSERT INTO relayer_schema SELECT * FROM relayer_schema", Fault.UNIQUE), ("SELECT a", Fault.OTHER)],
)
def test_errors_are_classified(store, sql, fault):
    with pytest.raises(DBAPIError) as raised, store.slot.transaction() as connection:
        connection.execute(text(sql))
    assert store.dialect.classify(raised.value.orig) is fault


def test_a_severed_connection_commits_nothing(store):
    with pytest.raises(Exception, match="unavailable"), store.slot.transaction() as connection:
        store.dialect.write(connection, WriteSet(sends=[row(1)]), NOW)
        store.dialect.sever(connection.connection.driver_connection)
        connection.severed = True
    assert store.claim() == []


@pytest.mark.parametrize(
    ("wanted", "found"), [("b%", ["ab%c"]), ("B", ["aBc"]), ("[*]", ["[*]"]), ("_", []), ("c", ["aBc", "ab%c"])]
)
def test_contains_takes_its_text_literally(store, wanted, found):
    store.write(sends=[row(id) for id in ("aBc", "ab%c", "[*]")])
    id = store.tables.outbox.c.message_id
    with store.slot.transaction(write=False) as connection:
        assert sorted(connection.scalars(select(id).where(store.dialect.contains(id, wanted)))) == found


def test_position_counts_characters_and_tells_case(store):
    store.write(sends=[row(id) for id in ("é😀Ab", "ab")])
    outbox = store.tables.outbox.c
    with store.slot.transaction(write=False) as connection:
        query = select(store.dialect.position(outbox.message_id, "Ab")).order_by(outbox.seq)
        assert connection.scalars(query).all() == [3, 0]


def test_joined_keeps_the_order_of_each_rows_own_list_however_long(store):
    ids = [f"message-{number * 7 % 300:03}" for number in range(300)]
    store.write(sends=[row(id, consumer="ab"[index % 2]) for index, id in enumerate(ids)])
    outer, inner = store.tables.outbox.alias(), store.tables.outbox
    rows = select(inner).where(inner.c.consumer == outer.c.consumer).order_by(inner.c.seq).correlate(outer)
    query = select(store.dialect.joined(inner.c.message_id, rows, inner.c.seq)).where(outer.c.message_id.in_(ids[:2]))
    with store.slot.transaction(write=False) as connection:
        store.dialect.begin_snapshot(connection)
        assert connection.scalars(query.order_by(outer.c.seq)).all() == [",".join(ids[0::2]), ",".join(ids[1::2])]


@pytest.mark.direct_connection
def test_a_listener_hears_what_was_notified_if_the_dialect_says_it_can(store):
    heard = []

    def hear(consumer):
        heard.append(consumer)
        if consumer is None:
            with store.slot.transaction() as connection:
                store.dialect.notify(connection, ["a"])
        else:
            raise InterruptedError

    with ConnectionSlot(store.database) as slot:
        try:
            store.dialect.listen(slot, Runtime(), hear, lambda: not heard)
        except InterruptedError:
            slot.connection.severed = True  # it must not go back to the pool still listening
    assert heard == ([None, "a"] if store.dialect.can_notify else [])
