"""Why a consumer's deliveries take more work than they could."""

from collections.abc import Iterator

from sqlalchemy import Connection

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import MessageError
from relayer_sagas.delivery import states_ahead
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.session import keeps_to_one_transaction
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.storage.slot import transaction_on
from relayer_sagas.storage.state import observers


def explain(wiring: Wiring, name: str | None) -> dict[str, tuple[str, ...]]:
    consumers = wiring.registry.consumers
    if name is not None and name not in consumers:
        raise MessageError(
            f"There is no consumer named {name!r}. This application has: {', '.join(consumers) or 'none'}."
        )
    with transaction_on(wiring.database, write=False) as connection:
        return {
            each: tuple(dict.fromkeys(_reasons(consumers[each], connection)))
            for each in (consumers if name is None else [name])
        }


def _reasons(consumer: Consumer, connection: Connection) -> Iterator[str]:
    database, settings = consumer.environment.database, consumer.settings
    dialect, is_batched = database.dialect, settings.batch_size > 1
    yield from dialect.explain(connection, None)
    if not keeps_to_one_transaction(database):
        yield "Nothing is batched, and COMMIT is a round trip of its own: the session has two phases or binds."
    if reason := observers.of_session(database.session_class(**database.session_options)):
        yield f"The ORM loads and saves each state by itself: {reason}."
    if settings.hooks:
        yield "The ORM loads and saves each state by itself: the consumer has hooks."
    if any(binding.outside for binding in consumer.bindings.values()):
        yield "A handler with transaction=False takes two transactions, such a step three, and neither is batched."
    for binding in consumer.bindings.values():
        if binding.is_internal or not isinstance(stateful := binding.stateful, StateRepository) or settings.hooks:
            continue
        if not stateful.is_keyed:
            yield "The state is loaded in a round trip of its own, in a batch too: the saga has its own load()."
        elif not is_batched and settings.is_pessimistic:
            yield "The state is locked and loaded in round trips of their own: locking is pessimistic."
        elif not is_batched and (settings.middleware or binding.dispatchers[0] is not binding.saga):
            yield "The state is loaded in a round trip of its own: middleware or a handler runs first."
        yield from dialect.explain(connection, stateful.mapper)
        if is_batched:
            reason = states_ahead.why_not(consumer, stateful.mapper)
            if reason is None and dialect.facts_of(connection, states_ahead.tables_of(stateful.mapper)).has_triggers:
                reason = "the state's table has triggers or rules"
            if reason:
                yield f"A batch loads and saves its states one at a time: {reason}."
