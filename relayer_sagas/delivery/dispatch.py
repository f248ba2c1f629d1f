"""Step three of a delivery: through hooks and middleware to each handler and saga."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas.base.interruptions import ClaimLost, Duplicate, Interruption
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.unit_of_work import Transaction
from relayer_sagas.storage.queue.inbox import Admission


def dispatch(delivery: Delivery) -> None:
    consumer = delivery.consumer
    for enter in consumer.app._session_setups:
        enter(delivery)
    if consumer.hooks:
        delivery.scope = consumer.runtime.scope()
        delivery.scope(partial(_through_hooks, delivery))
    else:
        _through_middleware(delivery, 0)
        _ensure_admitted(delivery)
    delivery.end()
    delivery.transaction.check()


def abandon(delivery: Delivery) -> None:
    if delivery.scope:
        delivery.scope(partial(delivery.consumer.hooks.abandon, delivery.envelope, delivery.context))


def _through_hooks(delivery: Delivery) -> None:
    hooks, transaction = delivery.consumer.hooks, delivery.transaction
    hooks.before(delivery.envelope, delivery.context, transaction)
    _through_middleware(delivery, 0)
    _ensure_admitted(delivery)
    transaction.check()
    for save in delivery.savers:
        save()
    # Flushed now, so that what is wrong with the handler's writes is not taken for a hook's failure.
    transaction.flush()
    hooks.after(
        delivery.envelope,
        delivery.context,
        transaction,
        undoable=partial(_undoable, transaction),
        flush=transaction.flush,
        is_own_failure=partial(_is_own_failure, transaction),
    )


def _through_middleware(delivery: Delivery, depth: int) -> None:
    consumer = delivery.consumer
    if depth < len(consumer.middleware):
        inner = partial(_through_middleware, delivery, depth + 1)
        middleware = consumer.middleware[depth]
        consumer.runtime.wrap(middleware, delivery.message, delivery.context, inner=inner, limit=delivery.transaction)
        return
    if consumer.runs_outside(delivery.row):
        for dispatcher in consumer.outside[delivery.envelope.type]:
            dispatcher.dispatch(delivery)
        _ensure_admitted(delivery)
    for dispatcher in consumer.dispatchers_of(delivery.row):
        dispatcher.dispatch(delivery)


def _ensure_admitted(delivery: Delivery) -> None:
    """For a handler with transaction=False, step one comes after it."""
    transaction = delivery.transaction
    if transaction.connection is None:
        transaction.check()
        [admission] = transaction.admit([delivery.row])
        if admission is not Admission.ADMITTED:
            transaction.fail(ClaimLost() if admission is Admission.LOST else Duplicate())


@contextmanager
def _undoable(transaction: Transaction) -> Iterator[None]:
    connection = transaction.require_connection()
    with transaction.session.begin_nested():
        try:
            yield
        except BaseException:
            # The savepoint's rollback would erase the evidence.
            if connection.is_conflicted:
                transaction.doom = transaction.doom or StaleDataError(f"The database reported: {connection.failure}")
            raise


def _is_own_failure(transaction: Transaction, error: BaseException) -> bool:
    connection = transaction.require_connection()
    is_foreign = connection.outage or connection.is_conflicted or isinstance(error, Interruption | StaleDataError)
    return not (is_foreign or transaction.doom or transaction.is_overdue)
