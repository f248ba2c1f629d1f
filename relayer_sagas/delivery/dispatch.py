"""Step three of a delivery: through hooks and middleware to each handler and saga."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from sqlalchemy.orm.exc import StaleDataError

from relayer_sagas.base.errors import DeliveryError
from relayer_sagas.base.interruptions import ClaimLost, Duplicate, Interruption
from relayer_sagas.delivery.consumer import Consumer
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.effects import Changed, Started, Woken
from relayer_sagas.delivery.unit_of_work import UnitOfWork
from relayer_sagas.storage.records import STARTS_CHILD, Admission, holds_saga_up
from relayer_sagas.storage.state import children


def dispatch(consumer: Consumer, delivery: Delivery) -> None:
    consumer.set_up_session(delivery)
    if consumer.settings.hooks:
        delivery.has_begun_hooks = True
        _through_hooks(consumer, delivery)
    else:
        _through_middleware(consumer, delivery, 0)
        ensure_admitted(delivery)
    delivery.end()
    delivery.unit.check()
    if delivery.row.link or delivery.row.self_addressed:
        _leave_no_saga_waiting(consumer, delivery)


def abandon(consumer: Consumer, delivery: Delivery) -> None:
    if delivery.has_begun_hooks:
        consumer.settings.hooks.abandon(delivery.envelope, delivery.context)


def _through_hooks(consumer: Consumer, delivery: Delivery) -> None:
    hooks, unit = consumer.settings.hooks, delivery.unit
    hooks.before(delivery.envelope, delivery.context, unit.deadline)
    _through_middleware(consumer, delivery, 0)
    ensure_admitted(delivery)
    unit.check()
    for save in delivery.savers:
        save()
    # Flushed now, so that what is wrong with the handler's writes is not taken for a hook's failure.
    unit.flush()
    hooks.after(
        delivery.envelope,
        delivery.context,
        unit.deadline,
        undoable=partial(_undoable, unit),
        flush=unit.flush,
        is_own_failure=partial(_is_own_failure, unit),
    )


def _through_middleware(consumer: Consumer, delivery: Delivery, depth: int) -> None:
    middleware = consumer.settings.middleware
    if depth < len(middleware):
        inner, limit = partial(_through_middleware, consumer, delivery, depth + 1), delivery.unit.deadline
        delivery.runtime.wrap(middleware[depth], delivery.message, delivery.context, inner=inner, limit=limit)
        return
    if consumer.runs_outside(delivery.row):
        for dispatcher in consumer.bindings[delivery.envelope.type].outside:
            dispatcher.dispatch(delivery)
        ensure_admitted(delivery)
    for dispatcher in consumer.dispatchers_of(delivery.row):
        dispatcher.dispatch(delivery)


def _leave_no_saga_waiting(consumer: Consumer, delivery: Delivery) -> None:
    """Middleware may have passed the message over, or taken its work back."""
    row, unit = delivery.row, delivery.unit
    unit.effects.raise_if_aborted()
    done = set(map(type, unit.effects))
    if holds_saga_up(row) and Changed not in done:
        raise DeliveryError(
            f"Middleware passed over {row.envelope.type!r}, without which its saga can never end. "
            "Call call_next(), and let its errors through."
        )
    if row.link in STARTS_CHILD and Started not in done:
        status, reason = ("completed", None) if consumer.is_stand_in else ("rejected", "Its message started no saga.")
        tables, connection = unit.database.dialect.tables, unit.require_connection()
        unit.effects.append(Woken(children.never_started(tables, connection, row, status, reason, unit.now)))


def ensure_admitted(delivery: Delivery) -> None:
    """For a handler with transaction=False, step one comes after it."""
    unit = delivery.unit
    if unit.connection is None:
        unit.check()
        [admission] = unit.admit([delivery.row])
        if admission is not Admission.ADMITTED:
            unit.fail(ClaimLost() if admission is Admission.LOST else Duplicate())


@contextmanager
def _undoable(unit: UnitOfWork) -> Iterator[None]:
    connection = unit.require_connection()
    with unit.session.begin_nested():
        try:
            yield
        except BaseException:
            # The savepoint's rollback would erase the evidence.
            if connection.is_conflicted:
                unit.fatal_error = unit.fatal_error or StaleDataError(f"The database reported: {connection.failure}")
            raise


def _is_own_failure(unit: UnitOfWork, error: BaseException) -> bool:
    connection = unit.require_connection()
    is_foreign = connection.outage or connection.is_conflicted or isinstance(error, Interruption | StaleDataError)
    return not (is_foreign or unit.fatal_error or unit.deadline.has_passed)
