import enum
from dataclasses import dataclass

import pytest
from sqlalchemy import Enum, event
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import Envelope, Relayer, Saga, SagaDocument, SagaState, message
from relayer_sagas.operations import Operations, check
from tests.operations.shop import Added, Booked, Charge, Event, Order


@message("order.event", key="id", version=2)
@dataclass
class NewEvent:
    id: int
    action: str


def saga_of(state, messages):
    class Changed(Saga[state, messages]):
        def transition(self, state, message, ctx):
            pass

    return Changed()


def found(app):
    report = Operations(app).check()
    return {(each.place, each.owner, each.count, each.is_breaking) for each in report.findings}


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(check, "_PAGE", 2)


@pytest.fixture
def release(url):
    """The code that is about to be deployed."""
    app = Relayer(url)
    yield app
    app.close()


def test_the_code_that_wrote_the_rows_reads_them_all_and_changes_nothing(shop, ops):
    shop.broken.add("provider")
    shop.run(*(Event(n, "wait") for n in range(5)), Event(0, "charge"), Event(9, "complete"), *map(Added, "abc"))
    shop.send(Booked("x", 1), tenant="a")
    verbs = set()
    event.listen(shop.app.engine, "before_cursor_execute", lambda *call: verbs.add(call[2].split()[0]))

    report = ops.check()

    assert (report.ok, report.findings) == (True, ())
    assert report.checked == {"messages": 6, "dead letters": 1, "states": 5, "history entries": 9, "documents": 3}
    assert verbs <= {"SELECT", "PRAGMA", "SET", "SHOW", "DESCRIBE"}


def test_a_new_version_breaks_all_that_is_pending_until_it_has_an_upcaster(shop, release):
    shop.run(Event(1, "wait"), Event(2), Event(3), Event(4, "complete"), Event(5, "fail"))
    shop.send(Event(6), Event(7))
    release.consumer("checkout").saga(saga_of(Order, NewEvent)).build()

    assert found(release) == {
        ("message", "checkout", 2, True),
        ("timeout", "checkout", 1, True),
        ("dead letter", "checkout", 1, True),
        ("history", "orders", 3, True),
    }
    assert "@app.upcast" in Operations(release).check().findings[0].error

    release.upcast("order.event")(lambda old: {"id": old["id"], "action": old["do"]})
    assert found(release) == set()


def test_history_that_has_been_undone_is_no_longer_needed(shop, ops):
    shop.run(Event(1), Event(1, "reject"))
    shop.sql("UPDATE orders SET saga_status = 'compensating'")

    assert ops.check().checked == {"states": 1}


def test_rows_of_a_consumer_or_document_that_is_gone_are_reported(shop, release):
    shop.run(Added("a"), Added("b", last=True))
    shop.send(Charge(1))

    assert found(release) == {("message", "payments", 1, True), ("document", "cart", 1, True)}


def test_a_document_that_no_longer_fits_breaks_only_while_it_is_active(shop, release):
    class NewCart(SagaDocument, name="cart"):
        owner: str

    shop.run(*map(Added, "abc"), Added("d", last=True))
    release.consumer("carts").saga(saga_of(NewCart, Added)).build()

    assert found(release) == {("document", "cart", 3, True), ("document", "cart", 1, False)}


def test_a_dead_letter_that_never_could_be_read_does_not_stop_a_deploy(shop, ops):
    shop.payments.deliver(Envelope("1", "order.charge", b"\xff"))

    assert found(shop.app) == {("dead letter", "payments", 1, False)}
    assert ops.check().ok


def test_a_state_whose_column_is_missing_or_refuses_a_stored_value_is_reported(shop, release):
    class Base(DeclarativeBase):
        pass

    class NewOrder(SagaState, Base):
        __tablename__ = "orders"
        id: Mapped[int] = mapped_column(primary_key=True)
        step = mapped_column(Enum(enum.Enum("Step", ["start"]), native_enum=False))
        note: Mapped[str | None]

    shop.run(Event(1), Event(2, "removed"), Event(3))
    release.consumer("checkout").saga(saga_of(NewOrder, Event)).build()

    [finding] = Operations(release).check().findings
    assert "lacks the columns note" in finding.error

    shop.sql("ALTER TABLE orders ADD COLUMN note text")
    [finding] = Operations(release).check().findings
    assert (finding.place, finding.count, finding.example) == ("state", 1, "key 2")


def test_tables_that_are_missing_or_too_new_are_reported(shop, ops):
    shop.sql("UPDATE relayer_schema SET version = 99, compatible_from = 99")
    assert "Upgrade relayer-sagas" in ops.check().findings[0].error

    shop.sql("DROP TABLE relayer_schema")
    assert "create_tables" in ops.check().findings[0].error
