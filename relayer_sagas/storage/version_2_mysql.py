"""The tables of version 2 on MySQL, for Alembic and `create_tables()`. Once released they never change.

Version 1 never ran there, so its step makes these too. Each statement commits, and may be run again.
"""

_TIME = "DATETIME(6)"
_NAME = "VARCHAR(255)"
_SAGA = "VARCHAR(612)"  # a name, a tenant and a key, with two tabs; an index entry holds 768 characters
_DIGEST = "VARCHAR(64)"
_WORD = "VARCHAR(100)"
# Each server skips the other's comment. Both collations compare code points, trailing spaces included.
_OPTIONS = (
    "ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARACTER SET utf8mb4 "
    "/*!80017 COLLATE utf8mb4_0900_bin */ /*M! COLLATE utf8mb4_nopad_bin */"
)

_ENVELOPE = f"""consumer {_NAME} NOT NULL, message_id {_NAME} NOT NULL, type {_NAME} NOT NULL, body LONGBLOB NOT NULL,
    version INTEGER NOT NULL, source {_NAME} NOT NULL, correlation_id {_NAME}, causation_id {_NAME}, tenant {_NAME},
    headers LONGTEXT"""
_ADDRESS = f"`key` {_NAME}, subject {_SAGA}, line {_DIGEST}, timeout {_WORD}, `undo` LONGTEXT"
_RELATIONS = f"step LONGTEXT, sender {_SAGA}, link {_WORD}, priority INTEGER"

# There are no partial indexes. `held_until` stands in for one.
_TABLES = {
    "outbox": f"""seq BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY, {_ENVELOPE}, {_ADDRESS},
    created_at {_TIME} NOT NULL, due_at {_TIME}, attempts INTEGER NOT NULL DEFAULT 0, last_error LONGTEXT,
    held_since {_TIME}, claim BIGINT, claimed_until {_TIME}, starts INTEGER, {_RELATIONS},
    lane VARCHAR(400), ready_at {_TIME}, is_running BOOL, deferred_since {_TIME},
    held_until {_TIME} AS (IF(held_since IS NULL, NULL, due_at)) STORED,
    INDEX relayer_outbox_due (consumer, due_at, seq),
    INDEX relayer_outbox_lane (consumer, lane, ready_at, seq),
    INDEX relayer_outbox_urgent (consumer, priority, due_at),
    INDEX relayer_outbox_running (is_running),
    INDEX relayer_outbox_line (line, seq),
    INDEX relayer_outbox_subject (subject, timeout),
    INDEX relayer_outbox_held (subject, held_until),
    INDEX relayer_outbox_sender (sender, link),
    INDEX relayer_outbox_correlation (correlation_id),
    INDEX relayer_outbox_id (message_id)""",
    "inbox": f"""message_id {_NAME} NOT NULL, scope {_DIGEST} NOT NULL, consumer {_NAME} NOT NULL,
    received_at {_TIME} NOT NULL, pending BIGINT, repeats BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (message_id, scope), INDEX relayer_inbox_age (received_at)""",
    "dead_letters": f"""seq BIGINT NOT NULL PRIMARY KEY, {_ENVELOPE}, {_ADDRESS},
    created_at {_TIME} NOT NULL, failed_at {_TIME} NOT NULL, attempts INTEGER NOT NULL, error_type {_NAME} NOT NULL,
    error LONGTEXT NOT NULL, {_RELATIONS},
    INDEX relayer_dead_letters_cause (consumer, type, error_type),
    INDEX relayer_dead_letters_line (line, seq),
    INDEX relayer_dead_letters_subject (subject),
    INDEX relayer_dead_letters_sender (sender, seq),
    INDEX relayer_dead_letters_correlation (correlation_id),
    INDEX relayer_dead_letters_id (message_id)""",
    "history": f"""seq BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY, {_ENVELOPE}, subject {_SAGA} NOT NULL,
    role {_WORD} NOT NULL, outcome {_WORD} NOT NULL, status {_WORD} NOT NULL, reason LONGTEXT, sent LONGTEXT NOT NULL,
    recorded_at {_TIME} NOT NULL, step {_WORD}, sender {_SAGA},
    INDEX relayer_history_subject (subject, seq), INDEX relayer_history_sender (sender)""",
    "timeouts": f"""subject {_SAGA} NOT NULL, name {_WORD} NOT NULL, message_id {_NAME} NOT NULL,
    PRIMARY KEY (subject, name)""",
    "documents": f"""name {_WORD} NOT NULL, tenant {_NAME} NOT NULL, `key` {_NAME} NOT NULL, body LONGBLOB NOT NULL,
    body_version INTEGER NOT NULL, saga_version BIGINT NOT NULL, saga_status VARCHAR(16) NOT NULL,
    saga_updated_at {_TIME} NOT NULL, saga_last_delivery {_DIGEST}, saga_step {_WORD},
    PRIMARY KEY (name, tenant, `key`)""",
    "progress": f"""subject {_SAGA} NOT NULL PRIMARY KEY, children INTEGER NOT NULL, consumer {_NAME}, tenant {_NAME},
    rejection LONGTEXT, position LONGTEXT""",
    "children": f"""id {_NAME} NOT NULL PRIMARY KEY, parent {_SAGA} NOT NULL, child {_SAGA} NOT NULL,
    is_required BOOL NOT NULL, consumer {_NAME} NOT NULL, tenant {_NAME}, `key` {_NAME} NOT NULL, status {_WORD},
    reason LONGTEXT, INDEX relayer_children_parent (parent), INDEX relayer_children_child (child)""",
    "waiters": f"""subject {_SAGA} NOT NULL, channel {_WORD} NOT NULL, expires_at {_TIME} NOT NULL,
    PRIMARY KEY (subject, channel)""",
    "pauses": f"name {_NAME} NOT NULL PRIMARY KEY, paused_at {_TIME} NOT NULL",
    "starts": f"""name {_DIGEST} NOT NULL, number BIGINT NOT NULL, expires_at {_TIME} NOT NULL,
    PRIMARY KEY (name, number)""",
    "schedules": f"""name {_NAME} NOT NULL PRIMARY KEY, rule LONGTEXT NOT NULL, since {_TIME} NOT NULL,
    served_at {_TIME} NOT NULL, last_tick {_TIME}, next_tick {_TIME}, error LONGTEXT""",
    "forms": f"id {_DIGEST} NOT NULL PRIMARY KEY, result LONGTEXT, expires_at {_TIME} NOT NULL",
    "locks": "number BIGINT NOT NULL PRIMARY KEY",
    "schema": "version INTEGER NOT NULL PRIMARY KEY, compatible_from INTEGER NOT NULL",
}

CREATE = tuple(f"CREATE TABLE IF NOT EXISTS relayer_{name} ({parts}) {_OPTIONS}" for name, parts in _TABLES.items())
# The version goes last, so that a downgrade which was cut short is seen to have work left.
DROP = tuple(f"DROP TABLE IF EXISTS relayer_{name}" for name in _TABLES)
