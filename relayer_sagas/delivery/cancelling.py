"""`app.cancel`: taking back a send inside the application's own transaction."""

from sqlalchemy.orm import Session

from relayer_sagas.base.errors import MessageError
from relayer_sagas.delivery.effects import Effect, Outgoing, Unsent, Woken, without_unsent
from relayer_sagas.delivery.registry import Registry
from relayer_sagas.delivery.send import sending
from relayer_sagas.storage.queue import withdrawals
from relayer_sagas.storage.records import STARTS_CHILD, Link

_NOT_SENDS = (*STARTS_CHILD, Link.NOTICE.value)


def cancel(registry: Registry, session: Session, id: str, tenant: str | None, source: str | None) -> bool:
    if not isinstance(id, str):
        raise MessageError(f"cancel() takes the id that send() returned, which is a str, not {type(id).__name__}.")
    if not id.isprintable():
        return False

    def is_meant(of_tenant: str | None, of_source: str) -> bool:
        return tenant in (None, of_tenant) and source in (None, of_source)

    environment = registry.environment
    database, dialect = environment.database, environment.database.dialect
    connection = sending.connection_of(session, database)
    sending.require_outbox(database, connection)
    dialect.begin_writing(connection)
    now = dialect.now(connection)
    stored = withdrawals.copies_of(dialect.tables, connection, id)
    stored = [each for each in stored if is_meant(each.tenant, each.source) and each.link not in _NOT_SENDS]
    unwritten = [
        each
        for each in without_unsent(sending.buffered(database, session))
        if type(each) is Outgoing and each.envelope.id == id and is_meant(each.envelope.tenant, each.envelope.source)
        if not any(row.self_addressed or row.link in _NOT_SENDS for row in each.rows)
    ]
    senders = {(each.tenant, each.source) for each in stored}
    senders |= {(each.envelope.tenant, each.envelope.source) for each in unwritten}
    if len(senders) > 1:
        raise MessageError(
            f"Messages of {len(senders)} tenants or sources have the id {id!r}. Pass tenant= or source=."
        )
    effects: list[Effect] = [Unsent(each) for each in unwritten]
    if stored:
        if (freed := withdrawals.cancel(dialect.tables, connection, stored, now)) is None:
            return False
        effects += [Woken(freed)] if freed else []
    if effects:
        sending.buffer(database, environment.signals, session, effects)
    return bool(senders)
