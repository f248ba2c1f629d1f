import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from threading import Barrier

import pytest

from relayer_sagas import Envelope, MessageError, Outcome, Relayer
from relayer_sagas.operations import DeadLetterFilter, Operations, SagaId, dead_letters
from tests.operations.shop import Charge, Event, Note, Order

ALL = DeadLetterFilter()


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(dead_letters, "_BATCH", 2)


def test_dead_letters_are_grouped_by_cause_filtered_and_paged(shop, ops):
    shop.broken.add("provider")
    shop.send(Event(9, "fail"), tenant="acme")
    shop.run(Note("a", fail="100% 'odd' [a-z]*? é"), *(Charge(n) for n in range(3)))

    largest = ops.dead_letter_groups()[0]
    assert (largest.consumer, largest.count, largest.error) == ("payments", 3, "ConnectionError: provider is down")
    first = ops.dead_letters(limit=3)
    rest = ops.dead_letters(after=first.next, limit=2)
    assert (len({each.id for each in first.items + rest.items}), rest.next) == (5, None)
    assert first.items[0].saga == SagaId("orders", "9", None)
    for filters, count in [
        ({"consumer": "payments"}, 3),
        ({"type": "note"}, 1),
        ({"error_type": "ValueError"}, 2),
        ({"error_type": "ValueError", "tenant": "acme"}, 1),
        ({"key": "9"}, 1),
        ({"containing": "% 'odd"}, 1),
        ({"containing": "1%d"}, 0),
        ({"containing": "[a-z]*? é"}, 1),
        ({"containing": "1*odd"}, 0),
        ({"containing": "'o?d'"}, 0),
        ({"containing": "'[o]dd'"}, 0),
        ({"containing": "'ODD'"}, 0),
        ({"containing": "[" * 20_000}, 0),
        ({"ids": ()}, 0),
        ({"consumer": ""}, 0),
    ]:
        assert len(ops.dead_letters(DeadLetterFilter(**filters)).items) == count, filters


def test_a_filter_that_cannot_be_used_changes_nothing(shop, ops):
    shop.run(Event(1, "fail"))
    naive = datetime.fromisoformat("2999-01-01")
    for which in (
        None,
        DeadLetterFilter(ids="12"),
        DeadLetterFilter(ids=(2**63,)),
        DeadLetterFilter(failed_before=naive),
    ):
        with pytest.raises(MessageError):
            ops.discard(which)
    assert shop.count("relayer_dead_letters") == 1


def test_a_replay_queues_only_what_matches_and_a_dry_run_only_counts(shop, ops):
    shop.broken.add("provider")
    shop.run(Event(9, "fail"), *(Charge(n) for n in range(5)))
    shop.broken.clear()
    charges, seen = DeadLetterFilter(consumer="payments"), []

    assert ops.replay(charges, dry_run=True).count == ops.discard(charges, dry_run=True).count == 5
    assert shop.count("relayer_outbox") == 0
    assert ops.replay(charges, progress=lambda what, done: seen.append(done)).count == 5

    shop.run()
    assert (shop.charged, seen, shop.count("relayer_dead_letters")) == ([0, 1, 2, 3, 4], [2, 4, 5], 1)


def test_a_replay_ends_although_what_it_queues_keeps_failing(shop, ops):
    shop.broken.add("provider")
    shop.run(*(Charge(n) for n in range(3)))

    assert ops.replay(ALL, progress=lambda what, done: shop.run(Charge(99))).count == 3


def test_replays_at_once_queue_each_dead_letter_once(shop, ops):
    shop.broken.add("provider")
    shop.run(*(Charge(n) for n in range(12)))
    shop.broken.clear()
    barrier = Barrier(3)

    def replay(_):
        barrier.wait()
        return ops.replay(ALL).count

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(replay, range(3))) == 12
    shop.run()
    assert sorted(shop.charged) == list(range(12))


def test_a_discard_is_logged_stays_a_duplicate_and_lets_what_waited_go_on(shop, ops, caplog):
    shop.broken.update({"provider", "undo"})
    charge = Envelope.of(Charge(1))
    shop.payments.deliver(charge)
    shop.run(Note("k", fail="bad"), Note("k"), Event(1, "reject"))
    shop.broken.clear()
    caplog.clear()

    with caplog.at_level(logging.WARNING):
        assert ops.discard(ALL).count == 3
    shop.run()

    assert caplog.text.count("is discarded") == 3
    assert shop.payments.deliver(charge) is Outcome.DUPLICATE
    assert (shop.notes, shop.app.sagas.get(Order, 1).saga_status) == (["k"], "rejected")
    assert shop.sql("SELECT count(*) FROM relayer_inbox WHERE pending IS NOT NULL") == [(0,)]


def test_a_step_of_a_compensation_is_not_discarded_by_code_that_cannot_go_on_with_it(shop, url):
    shop.broken.update({"provider", "undo"})
    shop.run(Event(1, "reject"), Charge(1))
    stranger = Relayer(url)

    result = Operations(stranger).discard(ALL)
    stranger.close()

    assert (result.count, result.refused, shop.count("relayer_dead_letters")) == (1, 1, 1)
    assert "'checkout'" in result.refusal
