"""A report states no more than it knows, and leaves out nothing that happened."""

from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta

import pytest

from relayer_sagas import Saga, SagaDocument, message
from relayer_sagas.operations import DeadLetterFilter, Operations
from tests.operations.invoices import Base as InvoiceBase
from tests.operations.invoices import Happened, Invoicing
from tests.operations.shop import Booked, Charge, Event, Note, Shipped, Shop

ALL = DeadLetterFilter()


@message("tab.opened", key="id")
@dataclass
class TabOpened:
    id: int
    order: int = 0


class Tab(SagaDocument, name="tab"):
    pass


class Tabs(Saga[Tab, TabOpened]):
    def create(self, message, ctx):
        return Tab()

    def transition(self, tab, message, ctx):
        ctx.send(Event(message.order, "charge") if message.order else Charge(message.id))


@pytest.fixture
def shop(url):
    shop = Shop(url)
    shop.app.consumer("tabs").saga(Tabs()).build()
    shop.app.consumer("invoices").saga(Invoicing()).build()
    with closing(shop.app):
        shop.app.create_tables()
        InvoiceBase.metadata.create_all(shop.app.engine)
        yield shop


@pytest.fixture
def ops(shop):
    return Operations(shop.app)


def test_a_group_lists_each_error_that_it_holds_and_one_can_be_taken_alone(shop, ops):
    shop.run(*(Note(str(key), fail="503") for key in range(30)), Note("last", fail="400"))
    [group] = ops.dead_letter_groups()
    assert [(each.error, each.letters) for each in group.errors] == [("ValueError: 503", 30), ("ValueError: 400", 1)]
    assert (group.count, group.others) == (31, 0)
    assert ops.discard(DeadLetterFilter(error="ValueError: 400")).count == 1
    assert [each.error for each in ops.dead_letter_groups()] == ["ValueError: 503"]


def test_errors_past_those_listed_are_counted(shop, ops):
    shop.run(*(Note(str(key), fail=f"no order {key}") for key in range(40)))
    [group] = ops.dead_letter_groups()
    assert group.others > 0
    assert sum(each.letters for each in group.errors) + group.others == 40


def test_a_number_is_looked_for_in_the_error_and_not_among_line_numbers(shop, ops):
    shop.run(Note("a", fail="down"))
    [letter] = shop.app.dead_letters.find()
    line = letter.error.rpartition(", line ")[2].partition(",")[0]
    shop.run(Note("b", fail=f"status {line}"))
    assert [each.key for each in ops.dead_letters(DeadLetterFilter(containing=line)).items] == ["b"]
    assert len(ops.dead_letters(DeadLetterFilter(containing="shop.py")).items) == 2


@pytest.fixture
def cancelled(shop, ops):
    """Orders 7 and 8 have dead charges, and 8 has been rejected since."""
    shop.broken.add("provider")
    shop.run(Event(7, "charge"), Event(8, "charge"))
    ops.reject("orders", 8, "cancelled")
    shop.broken.clear()
    shop.run()
    return {each.key: each for each in ops.dead_letters().items}


def test_a_command_from_before_a_rejection_is_marked_and_no_replay_is_advised(ops, cancelled):
    assert {key: each.predates_rejection for key, each in cancelled.items()} == {"7": False, "8": True}
    assert "replay it" in ops.saga("orders", 7).diagnosis
    detail = ops.saga("orders", 8)
    assert "discard it unless" in detail.diagnosis
    assert [each.predates_rejection for each in detail.waiting] == [True]


def test_a_bulk_replay_skips_it(shop, ops, cancelled):
    for dry_run in (True, False):
        result = ops.replay(ALL, dry_run=dry_run)
        assert (result.count, result.skipped) == (1, 1)
    shop.run()
    assert shop.charged == [7]


@pytest.mark.parametrize("by_id", [True, False])
def test_it_is_replayed_when_asked_for(shop, ops, cancelled, by_id):
    ops.replay(DeadLetterFilter(ids=(cancelled["8"].id,))) if by_id else ops.replay(ALL, even_if_rejected=True)
    shop.run()
    assert 8 in shop.charged


def test_a_dead_undo_of_a_rejected_saga_is_not_skipped(shop, ops):
    shop.broken.add("undo")
    shop.run(Event(1), Event(1, "reject"))
    assert ops.replay(ALL).count == 1


def test_a_saga_is_not_called_stuck_on_what_another_with_its_key_sent(shop, ops):
    shop.broken.add("provider")
    shop.run(TabOpened(7), Event(7, "wait"))
    order, tab = ops.saga("orders", 7), ops.saga("tab", 7)
    assert (order.is_stuck, [each.timeout for each in order.waiting]) == (False, ["payment"])
    assert (tab.is_stuck, tab.is_guess) == (True, False)


def test_a_dead_letter_that_only_carries_its_key_is_called_a_guess(shop, ops):
    shop.run(Event(7))
    shop.run(Note("n", fail="another matter"), correlation_id="7")
    detail = ops.saga("orders", 7)
    assert (detail.is_guess, [each.is_guess for each in detail.waiting]) == (True, [True])
    assert "This is a guess" in detail.diagnosis


def test_the_diagnosis_follows_a_saga_that_it_set_off(shop, ops):
    shop.broken.add("provider")
    shop.run(TabOpened(1, order=50))
    [letter] = ops.dead_letters().items
    detail = ops.saga("tab", 1)
    assert f"It set off orders 50, whose order.charge for payments is dead letter {letter.id}." in detail.diagnosis
    assert (detail.is_stuck, detail.is_guess) == (True, True)


@pytest.mark.parametrize(
    ("until", "said"), [("2999", "If that has died"), ("2000", "It is still running, or that has died")]
)
def test_a_claim_is_not_taken_for_a_living_worker(shop, ops, until, said):
    shop.send(Event(1))
    shop.sql("UPDATE relayer_outbox SET claim = 1, claimed_until = :until", until=f"{until}-01-01 00:00:00.000000")
    assert said in ops.saga("orders", 1).diagnosis


def test_a_rejection_and_its_reason_show_while_its_first_undo_is_dead(shop, ops):
    shop.run(Event(1))
    shop.broken.add("undo")
    ops.reject("orders", 1, "the customer asked", by="kim")
    shop.run()
    detail = ops.saga("orders", 1)
    assert (detail.saga.status, detail.reason) == ("compensating", "the customer asked")
    assert [(each.role, each.by, each.reason) for each in detail.history][1:] == [
        ("outside", "kim", "the customer asked")
    ]


def test_a_discarded_undo_is_told_as_left_undone(shop, ops):
    shop.run(Event(1))
    shop.broken.add("undo")
    ops.reject("orders", 1, "cancelled")
    shop.run()
    ops.discard(ALL)
    shop.run()
    detail = ops.saga("orders", 1)
    assert (detail.saga.status, detail.left_undone) == ("rejected", ("order.event",))
    assert "its undo was discarded: order.event" in detail.diagnosis


@pytest.mark.parametrize(("do", "type"), [("charge", "order.charge"), ("fail", "order.event")])
def test_a_discarded_message_from_it_or_to_it_leaves_an_entry(shop, ops, do, type):
    shop.broken.add("provider")
    shop.run(Event(1), Event(1, do))
    ops.discard(ALL, by="kim")
    entry = ops.saga("orders", 1).history[-1]
    assert (entry.role, entry.outcome, entry.envelope.type, entry.by) == ("discard", "discarded", type, "kim")
    ops.reject("orders", 1, "cancelled")
    shop.run()
    assert ops.saga("orders", 1).saga.status == "rejected"


def test_a_row_that_cannot_be_loaded_is_marked_and_the_rest_are_listed(shop, ops):
    shop.run(Happened(1), Happened(2), Happened(3))
    if shop.url.startswith("postgresql"):
        shop.sql("ALTER TYPE stage ADD VALUE 'DISPUTED'")
    elif shop.url.startswith("m"):
        shop.sql("ALTER TABLE invoices MODIFY stage ENUM('DRAFT', 'PAID', 'DISPUTED')")
    shop.sql("UPDATE invoices SET stage = 'DISPUTED' WHERE id = 2")
    listed = ops.sagas("invoices").items
    assert [(each.key, bool(each.error)) for each in listed] == [("1", False), ("2", True), ("3", False)]
    assert "DISPUTED" in listed[1].error
    assert "DISPUTED" in ops.saga("invoices", 2).saga.error
    assert [each.name for each in ops.find_sagas(2)] == ["invoices"]
    assert ops.reject("invoices", 2, "disputed")


def test_the_idle_filter_lists_ended_sagas_only_when_asked_for_them(shop, ops):
    shop.run(Event(1), Event(2, "complete"), Shipped(3), Booked("a", 1), tenant="acme")
    assert [each.key for each in ops.sagas("orders", idle_for=timedelta(0)).items] == ["1"]
    assert [each.key for each in ops.sagas("orders", idle_for=timedelta(0), status="completed").items] == ["2"]
