"""The library's tables as they are today. The steps in `relayer_sagas.migrations` must add up to the same."""

from functools import cache
from typing import Any

from sqlalchemy import (
    DDL,
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    event,
    text,
)

from relayer_sagas.storage.types import IDENTIFIER, SEQUENCE, UtcDateTime

SCHEMA_VERSION = 2
COMPATIBLE_FROM = 1

# A queue is mostly dead rows, so it is vacuumed by their number, not their share: a million timers must not delay it.
# Free space in each page lets a claim update its row without touching an index.
# Truncating takes a lock that stalls workers, and makes the planner think that the table will stay small.
OUTBOX_STORAGE = (
    "fillfactor = 70, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, "
    "autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = false"
)


# A query must repeat an index's condition to use it.
IS_FROM_ANOTHER = "sender IS NOT NULL AND (subject IS NULL OR subject <> sender)"
IS_ONLY_CORRELATED = "correlation_id IS NOT NULL AND subject IS NULL AND sender IS NULL"


class Tables:
    def __init__(self, schema: str | None) -> None:
        self.schema = schema
        self.metadata = metadata = MetaData(schema=schema)

        # One row. Code written for any version from `compatible_from` to `version` can work with these tables.
        self.version = Table(
            "relayer_schema",
            metadata,
            Column("version", Integer, primary_key=True, autoincrement=False),
            Column("compatible_from", Integer, nullable=False),
        )
        self.outbox = Table(
            "relayer_outbox",
            metadata,
            Column("seq", SEQUENCE, primary_key=True),
            *_envelope_columns(),
            *_address_columns(),
            Column("created_at", UtcDateTime, nullable=False),
            Column("due_at", UtcDateTime),  # null while it waits behind an earlier row of its order group
            Column("attempts", Integer, nullable=False, server_default=text("0")),
            Column("last_error", Text),
            Column("held_since", UtcDateTime),
            Column("claim", BigInteger),
            Column("claimed_until", UtcDateTime),
            Column("starts", Integer),  # null until a claim on it expires; then the starts recorded since
            *_relation_columns(),
            Column("lane", IDENTIFIER),  # see `queue.lanes`; while it is set, `ready_at` stands for `due_at`
            Column("ready_at", UtcDateTime),
            Column("is_running", Boolean),  # true from when a limit lets it through; else null
            Column("deferred_since", UtcDateTime),
            _partial("relayer_outbox_lane", "lane IS NOT NULL", "consumer", "lane", "ready_at", "seq"),
            _partial("relayer_outbox_urgent", "priority > 0 AND due_at IS NOT NULL", "consumer", "due_at"),
            _partial("relayer_outbox_running", "is_running IS NOT NULL", "consumer"),
            _partial("relayer_outbox_due", "due_at IS NOT NULL", "consumer", "due_at", "seq"),
            _partial("relayer_outbox_line", "line IS NOT NULL", "line", "seq"),
            _partial("relayer_outbox_held", "held_since IS NOT NULL", "subject", "due_at"),
            _partial("relayer_outbox_timeout", "timeout IS NOT NULL", "subject", "timeout"),
            _partial("relayer_outbox_undo", "undo IS NOT NULL", "subject"),
            _partial("relayer_outbox_step", "step IS NOT NULL", "subject"),
            _partial("relayer_outbox_link", "link IS NOT NULL", "sender", "seq"),
            # With `timeout IS NULL`, no plan for a saga's timers or held messages can stray into its whole backlog.
            _partial("relayer_outbox_subject", "subject IS NOT NULL AND timeout IS NULL", "subject"),
            _partial("relayer_outbox_sender", IS_FROM_ANOTHER, "sender"),
            _partial("relayer_outbox_correlation", IS_ONLY_CORRELATED, "correlation_id"),
            _partial("relayer_outbox_id", "timeout IS NULL AND step IS NULL", "message_id"),
            sqlite_autoincrement=True,
        )
        storage = DDL(f"ALTER TABLE %(fullname)s SET ({OUTBOX_STORAGE})")  # type: ignore[no-untyped-call]
        event.listen(self.outbox, "after_create", storage.execute_if(dialect="postgresql"))
        self.inbox = Table(
            "relayer_inbox",
            metadata,
            Column("message_id", IDENTIFIER, primary_key=True),
            # A digest of consumer, tenant and source: in full they could outgrow an index entry.
            Column("scope", IDENTIFIER, primary_key=True),
            Column("consumer", IDENTIFIER, nullable=False),
            Column("received_at", UtcDateTime, nullable=False),
            Column("pending", BigInteger),  # the outbox row or dead letter that has yet to apply this message
            _partial("relayer_inbox_age", "pending IS NULL", "received_at"),
        )
        self.dead_letters = Table(
            "relayer_dead_letters",
            metadata,
            Column("seq", SEQUENCE, primary_key=True, autoincrement=False),  # its number in the outbox
            *_envelope_columns(),
            *_address_columns(),
            Column("created_at", UtcDateTime, nullable=False),
            Column("failed_at", UtcDateTime, nullable=False),
            Column("attempts", Integer, nullable=False),
            Column("error_type", IDENTIFIER, nullable=False),
            Column("error", Text, nullable=False),
            *_relation_columns(),
            _partial("relayer_dead_letters_sender", "sender IS NOT NULL", "sender", "seq"),
            Index("relayer_dead_letters_cause", "consumer", "type", "error_type"),
            _partial("relayer_dead_letters_line", "line IS NOT NULL", "line", "seq"),
            _partial("relayer_dead_letters_subject", "subject IS NOT NULL", "subject"),
            _partial("relayer_dead_letters_correlation", IS_ONLY_CORRELATED, "correlation_id"),
            Index("relayer_dead_letters_id", "message_id"),
        )
        self.history = Table(
            "relayer_history",
            metadata,
            Column("seq", SEQUENCE, primary_key=True),
            *_envelope_columns(),
            Column("subject", IDENTIFIER, nullable=False),
            Column("role", Text, nullable=False),
            Column("outcome", Text, nullable=False),
            Column("status", Text, nullable=False),
            Column("reason", Text),
            Column("sent", Text, nullable=False),  # JSON: [[id, type], ...]
            Column("recorded_at", UtcDateTime, nullable=False),
            Column("step", Text),  # the name of a flow's step
            Column("sender", IDENTIFIER),
            Index("relayer_history_subject", "subject", "seq"),
            _partial("relayer_history_sender", IS_FROM_ANOTHER, "sender"),
            sqlite_autoincrement=True,
        )
        # Which timer is current. The timers themselves are outbox rows, which a worker may have claimed.
        self.timeouts = Table(
            "relayer_timeouts",
            metadata,
            Column("subject", IDENTIFIER, primary_key=True),
            Column("name", IDENTIFIER, primary_key=True),
            Column("message_id", IDENTIFIER, nullable=False),
        )
        self.documents = Table(
            "relayer_documents",
            metadata,
            Column("name", IDENTIFIER, primary_key=True),
            Column("tenant", IDENTIFIER, primary_key=True),
            Column("key", IDENTIFIER, primary_key=True),
            Column("body", LargeBinary, nullable=False),
            Column("body_version", Integer, nullable=False),
            Column("saga_version", BigInteger, nullable=False),
            Column("saga_status", String(16), nullable=False),
            Column("saga_updated_at", UtcDateTime, nullable=False),
            Column("saga_last_delivery", String(64)),
            Column("saga_step", String(100)),
        )
        # See `state.progress.Progress`. Most sagas have no row here.
        self.progress = Table(
            "relayer_progress",
            metadata,
            Column("subject", IDENTIFIER, primary_key=True),
            Column("children", Integer, nullable=False),
            Column("consumer", IDENTIFIER),
            Column("tenant", Text),
            Column("rejection", Text),
            Column("position", Text),
        )
        self.children = Table(
            "relayer_children",
            metadata,
            Column("id", IDENTIFIER, primary_key=True),  # of the message that started it
            Column("parent", IDENTIFIER, nullable=False),
            Column("child", IDENTIFIER, nullable=False),
            Column("is_required", Boolean, nullable=False),
            Column("consumer", IDENTIFIER, nullable=False),  # this and the next two are the parent's
            Column("tenant", Text),
            Column("key", Text, nullable=False),
            Column("status", Text),  # null until it has ended
            Column("reason", Text),
            Index("relayer_children_parent", "parent", "child"),
            Index("relayer_children_child", "child"),
        )
        # Who to notify when a saga changes. Notifying at every change would make all commits take turns.
        self.waiters = Table(
            "relayer_waiters",
            metadata,
            Column("subject", IDENTIFIER, primary_key=True),
            Column("channel", IDENTIFIER, primary_key=True),
            Column("expires_at", UtcDateTime, nullable=False),
        )

        self.pauses = Table(
            "relayer_pauses",
            metadata,
            Column("name", IDENTIFIER, primary_key=True),
            Column("paused_at", UtcDateTime, nullable=False),
        )
        # See `queue.usage`.
        self.starts = Table(
            "relayer_starts",
            metadata,
            Column("name", IDENTIFIER, primary_key=True),
            Column("number", BigInteger, primary_key=True, autoincrement=False),
            Column("expires_at", UtcDateTime, nullable=False),
        )
        self.schedules = Table(
            "relayer_schedules",
            metadata,
            Column("name", IDENTIFIER, primary_key=True),
            Column("rule", Text, nullable=False),
            Column("since", UtcDateTime, nullable=False),  # the ticks up to here are dealt with
            Column("served_at", UtcDateTime, nullable=False),  # by a worker that has this rule
            Column("last_tick", UtcDateTime),
            Column("next_tick", UtcDateTime),
            Column("error", Text),  # of the last tick
        )
        # The console's forms of the last moments, so that one which is sent twice acts once.
        self.forms = Table(
            "relayer_forms",
            metadata,
            Column("id", IDENTIFIER, primary_key=True),
            Column("result", Text),  # null while it is at work
            Column("expires_at", UtcDateTime, nullable=False),
        )


@cache
def tables_in(schema: str | None) -> Tables:
    return Tables(schema)


def _envelope_columns() -> list[Column[Any]]:
    return [
        Column("consumer", IDENTIFIER, nullable=False),
        Column("message_id", IDENTIFIER, nullable=False),
        Column("type", IDENTIFIER, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("version", Integer, nullable=False),
        Column("source", Text, nullable=False),
        Column("correlation_id", Text),
        Column("causation_id", Text),
        Column("tenant", Text),
        Column("headers", Text),  # JSON in ASCII, so that any text is carried
    ]


def _address_columns() -> list[Column[Any]]:
    """See `records.QueuedMessage`. `subject` holds the saga id, as in the other tables, and `line` the order group."""
    return [
        Column("key", Text),
        Column("subject", IDENTIFIER),
        Column("line", IDENTIFIER),
        Column("timeout", Text),
        Column("undo", Text),
    ]


def _relation_columns() -> list[Column[Any]]:
    """As `_address_columns`. Version 2 added them, so they come last."""
    return [Column("step", Text), Column("sender", IDENTIFIER), Column("link", Text), Column("priority", Integer)]


def _partial(name: str, where: str, *columns: str) -> Index:
    return Index(name, *columns, postgresql_where=text(where), sqlite_where=text(where))


ENVELOPE_COLUMNS = tuple(column.name for column in _envelope_columns())  # with the consumer
ADDRESSED_COLUMNS = (*ENVELOPE_COLUMNS, *(column.name for column in (*_address_columns(), *_relation_columns())))
QUEUED_COLUMNS = (*ADDRESSED_COLUMNS, "seq", "attempts", "held_since", "claim", "starts", "deferred_since")
