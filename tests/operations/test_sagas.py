from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import event, update

from relayer_sagas import MessageError, SagaNotFoundError
from relayer_sagas.operations import Operations, Relation, SagaCounts, Stage
from tests.operations.shop import Added, Booked, Charge, Event, Order, Shipped, Shop


def waits(detail):
    return [(each.relation, each.stage, each.type) for each in detail.waiting]


def every_page(ops, name, **filters):
    found, after = [], None
    while True:
        page = ops.sagas(name, after=after, limit=2, **filters)
        found += [(each.tenant, each.key) for each in page.items]
        if (after := page.next) is None:
            return found


def test_paging_visits_each_saga_once_whatever_its_kind_of_key(shop, ops):
    shop.send(*(Event(n) for n in (10, 2, 33, 4)), *(Shipped(n) for n in (1, 2, 3)))
    for tenant in ("b", "a"):
        shop.send(Booked("x", 10), Booked("x", 9), Booked("é", 1), Added("k\tey"), tenant=tenant)
    shop.run(Added(""))

    assert every_page(ops, "orders") == [(None, key) for key in ("2", "4", "10", "33")]
    assert len(every_page(ops, "Parcel")) == 3
    seats = every_page(ops, "seats")
    assert sorted(seats) == [(t, key) for t in "ab" for key in ('["x","10"]', '["x","9"]', '["é","1"]')]
    assert every_page(ops, "cart") == [(None, ""), ("a", "k\tey"), ("b", "k\tey")]
    assert every_page(ops, "seats", tenant="b", key='["x",9]') == [("b", '["x","9"]')]
    assert ops.saga("seats", ("x", 9), tenant="a").saga.status == "completed"
    assert ops.saga("cart", "k\tey", tenant="a").saga.state == {"items": 1}


def test_sagas_are_found_by_status_idleness_and_key(shop, ops):
    shop.run(Event(1), Event(2), Event(3, "complete"), Event(4, "reject"), Added("2"))
    with shop.app.engine.begin() as connection:
        long_ago = datetime.now(UTC) - timedelta(hours=3)
        connection.execute(update(Order.__table__).where(Order.id.in_([2, 3])).values(saga_updated_at=long_ago))

    [idle] = ops.sagas("orders", status="active", idle_for=timedelta(hours=2)).items
    assert (idle.key, idle.state, idle.idle_for // timedelta(hours=1)) == ("2", {"id": 2, "step": "start"}, 3)
    assert [each.name for each in ops.find_sagas("2")] == ["orders", "cart"]
    assert ops.find_sagas("nothing") == ops.find_sagas(10**30) == ()
    assert ops.saga_counts()[0] == SagaCounts("orders", active=2, completed=1, compensating=0, rejected=1)


def test_what_cannot_be_looked_up_is_refused_with_the_reason(ops, url):
    too_large = (SagaNotFoundError, "has the key") if url.startswith("mysql") else (MessageError, "does not fit")
    for call, error, text in [
        (lambda: ops.sagas("order"), SagaNotFoundError, "has: orders, seats, parcels, cart"),
        (lambda: ops.saga("orders", 404), SagaNotFoundError, "No orders saga has the key '404'"),
        (lambda: ops.saga("orders", 10**30), *too_large),
        (lambda: ops.reject("orders", 10**30, "why"), *too_large),
        (lambda: ops.saga("orders", "seven"), MessageError, "does not fit"),
        (lambda: ops.saga("seats", ("x", 1)), MessageError, "tenant"),
        (lambda: ops.sagas("orders", status="done"), MessageError, "one of active"),
        (lambda: ops.sagas("orders", tenant="a"), MessageError, "no tenants"),
        (lambda: ops.sagas("cart", tenant="a\0"), MessageError, "database can hold"),
        (lambda: ops.sagas("orders", after="?"), MessageError, "does not mark a page"),
        (lambda: ops.sagas("orders", limit=0), MessageError, "1 to 1,000"),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_a_saga_with_nothing_pending_is_told_that_nothing_will_wake_it(shop, ops):
    shop.run(Event(1), Event(2, "complete"), Event(3), Event(3, "postpone"))

    assert "Nothing in this database will wake it" in ops.saga("orders", "001").diagnosis
    assert [ops.saga("orders", key).is_stuck for key in (1, 2, 3)] == [True, False, True]
    assert waits(ops.saga("orders", 3)) == [(Relation.INCOMING, Stage.HELD, "order.event")]


def test_a_saga_shows_its_timeouts_and_its_queued_and_retrying_messages(shop, ops):
    shop.broken.add("slow")
    shop.run(Event(1, "wait"), Event(1, "charge"), Event(2, "wait"), Event(2, "charge"))
    shop.send(Event(1, "next"))
    shop.send(Event(1, "later"), after=timedelta(days=1))
    shop.send(Charge(1), correlation_id="1")

    detail = ops.saga("orders", 1)

    assert waits(detail) == [
        (Relation.SENT, Stage.RETRYING, "order.charge"),
        (Relation.INCOMING, Stage.DUE, "order.event"),
        (Relation.RELATED, Stage.DUE, "order.charge"),
        (Relation.INCOMING, Stage.SCHEDULED, "order.event"),
        (Relation.TIMEOUT, Stage.SCHEDULED, "order.event"),
    ]
    assert detail.waiting[0].error == "TimeoutError: no answer"
    assert "attempt 2 is in 59 min" in detail.diagnosis
    assert "'payment'" in detail.waiting[-1].explanation
    assert not detail.is_stuck


def test_a_dead_command_is_traced_to_its_saga_even_under_another_correlation_id(shop, ops):
    shop.broken.add("provider")
    shop.run(Event(1, "charge elsewhere"), Event(2, "charge elsewhere"), Event(1, "wait"))

    detail = ops.saga("orders", 1)

    assert waits(detail)[:-1] == [(Relation.SENT, Stage.DEAD, "order.charge")]
    assert ops.dead_letter(detail.waiting[0].id).envelope.body == b'{"id":1}'
    assert detail.is_stuck


def test_a_saga_whose_first_message_died_is_shown_as_not_started(shop, ops):
    shop.run(Event(1, "fail"))

    detail = ops.saga("orders", 1)

    assert (detail.saga, detail.is_stuck) == (None, True)
    assert detail.waiting[0].error == "ValueError: no such product"


def test_a_rejection_shows_its_next_step_and_then_its_history_in_pages(shop, ops):
    shop.run(Event(1), Event(1, "wait"))

    assert ops.reject("orders", "1", "fraud")
    assert not ops.reject("orders", "1", "again")
    assert waits(ops.saga("orders", 1)) == [(Relation.COMPENSATION, Stage.DUE, "order.event")]

    shop.run()
    last = ops.saga("orders", 1, limit=3)
    first = ops.saga("orders", 1, limit=3, before=last.earlier)
    assert [entry.role for entry in last.history] == ["compensation", "compensation", "rejection"]
    assert ([entry.message.do for entry in first.history[:2]], first.earlier) == (["start", "wait"], None)
    assert (first.history[2].role, first.history[2].reason) == ("outside", "fraud")


def test_a_saga_that_moves_on_while_it_is_read_is_not_called_stuck(shop, url):
    shop.run(Event(1))
    shop.send(Event(1, "complete"))
    reader = Shop(url).app

    @event.listens_for(reader.engine, "before_cursor_execute")
    def deliver_meanwhile(connection, cursor, statement, *rest):
        if "FROM relayer_dead_letters" in statement:
            shop.run()

    detail = Operations(reader).saga("orders", 1)
    reader.close()

    assert shop.app.sagas.get(Order, 1).is_completed
    assert (detail.saga.status, detail.is_stuck) == ("active", False)
