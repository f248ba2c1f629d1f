"""What counts as state: a situation as lines of text, without what neither the application nor the check can see."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.records import saga_id_parts
from relayer_sagas.storage.tables import ENVELOPE_COLUMNS
from relayer_sagas.testing.database.snapshots import SEQUENCES, Rows, Snapshot
from relayer_sagas.testing.exploration.situation import (
    Situation,
    delay_of,
    is_deferred,
    is_held,
    is_put_off,
    place_in_group,
)
from relayer_sagas.testing.focus import Detail, View
from relayer_sagas.testing.sandbox import Sandbox, Send

_OUTBOX, _INBOX, _HISTORY = "relayer_outbox", "relayer_inbox", "relayer_history"
_UNDONE = {Role.MESSAGE: (Outcome.APPLIED, Outcome.REJECTED), Role.STEP: (Outcome.APPLIED, Outcome.UNKNOWN)}


class Describer:
    """For one search, with the focus as it was when that began."""

    def __init__(
        self, sandbox: Sandbox, columns: dict[str, list[str]], start: Snapshot, details: set[Detail], views: list[View]
    ) -> None:
        self._sandbox, self._columns, self._start = sandbox, columns, start
        self._details, self._views = set(details), list(views)
        # A dead letter ends its order, and the inbox says all that saga_last_delivery does.
        self._apart = {_OUTBOX, _INBOX, _HISTORY, SEQUENCES, "relayer_dead_letters"}
        hidden = {"saga_last_delivery"}
        hidden |= set() if "version" in self._details else {"saga_version"}
        hidden |= set() if "time" in self._details else {"saga_updated_at"}
        self._shown = {
            table: [index for index, name in enumerate(names) if name not in hidden or "saga_status" not in names]
            for table, names in columns.items()
        }
        catalog = sandbox.wiring.catalog
        self._compensating = {
            store.name
            for store in catalog.stores.values()
            if any(each.undoes or any(each.steps.values()) for each in catalog.definitions_of(store))
        }

    def stored(self, situation: Situation) -> list[str]:
        """All but the waiting messages, the inbox and the sends."""
        lines = [*self._tables(situation.tables), *self._history(situation)]
        if "time" in self._details:
            lines.append(f"now {situation.now.timestamp()}")
        return lines

    def seen_when_late(self, situation: Situation) -> list[str]:
        """All that a late message's delivery can depend on: of history, only where its own entry would come."""
        entries = sorted(self._records(_HISTORY, situation.tables[_HISTORY]), key=lambda entry: int(entry["seq"]))
        last = {entry["subject"]: entry["status"] for entry in entries}
        clock = situation.now.timestamp() if "time" in self._details else None
        return [*self._tables(situation.tables), *map(repr, last.items()), repr((clock, situation.spent))]

    def lines(self, situation: Situation) -> list[str]:
        return [*self.stored(situation), *self.outbox(situation), *self.sends(situation.sends)]

    def send(self, send: Send) -> str:
        if "envelopes" in self._details:
            return f"{_content(send.envelope)} {_identity(send.envelope)}"
        return _content(send.envelope)

    def inbox(self, situation: Situation) -> list[str]:
        """An identity matters only while something could send its id again."""
        rows = self._records(_INBOX, situation.tables[_INBOX])
        return [f"inbox {row['message_id']!r} {row['scope']} {row['pending'] is None}" for row in rows]

    def _records(self, table: str, rows: Rows) -> list[dict[str, Any]]:
        return [dict(zip(self._columns[table], row, strict=True)) for row in rows]

    def _tables(self, tables: Snapshot) -> Iterator[str]:
        for name, rows in tables.items():
            if name not in self._apart and rows != self._start[name]:
                shown = self._shown[name]
                yield f"table {name!r}"
                yield from (f"{name!r} {[row[index] for index in shown]!r}" for row in rows)
        yield from (f"sequence {row!r}" for row in tables[SEQUENCES] if "relayer_" not in row[0])

    def outbox(self, situation: Situation) -> Iterator[str]:
        """A line for each waiting message."""
        waiting, dated = situation.waiting, self._sandbox.dated
        for each in waiting:
            row = each.row
            undo = row.undo and json.loads(row.undo)
            if undo:
                undo["entry"] = undo["entry"] is not None  # the history's lines say how much is left
            facts = [
                row.consumer,
                row.saga_id,
                row.timeout,
                undo,
                row.step,
                row.sender,
                row.link,
                row.attempts,
                is_held(each),
                is_deferred(each),
            ]
            facts.append(row.order_group and place_in_group(each, waiting) + 1)
            if delay := delay_of(each):
                facts.append(str(each.due_at if row.envelope.id in dated else delay))
            if "time" in self._details and (delay or row.attempts or is_put_off(each)):
                moments = (row.held_since or each.due_at, row.deferred_since)
                facts += [moment and moment.timestamp() for moment in moments]
            yield f"waiting {_content(row.envelope)} {_identity(row.envelope)} {facts!r}"

    def _history(self, situation: Situation) -> Iterator[str]:
        undoing = {
            each.row.saga_id: json.loads(each.row.undo)["entry"] or 0 for each in situation.waiting if each.row.undo
        }

        by_saga = defaultdict(list)
        for entry in sorted(self._records(_HISTORY, situation.tables[_HISTORY]), key=lambda entry: int(entry["seq"])):
            by_saga[entry["subject"]].append(entry)
        for saga_id, entries in by_saga.items():
            origin = entries[0]["sender"], entries[0]["correlation_id"]
            if origin not in ((None, None), (None, saga_id_parts(saga_id)[2])):
                yield f"started by {saga_id!r} {origin!r}"  # whom a reply would reach
            to_undo = _still_to_undo(entries, undoing.get(saga_id))
            if saga_id in undoing:
                # Even steps that run no code must be told apart, or two for equal messages would pass for a loop.
                yield f"undoing {saga_id!r} {len(to_undo)}"
            shown = [*ENVELOPE_COLUMNS, "outcome", "step"]
            if "history" in self._details:
                shown += ["role", "status", "reason", "sent", *(["recorded_at"] if "time" in self._details else [])]
            else:
                entries = to_undo if saga_id_parts(saga_id)[0] in self._compensating else []
                shown.remove("causation_id")  # a compensation is given another
            for place, entry in enumerate(entries):
                yield f"history {saga_id!r} {place} {[entry[name] for name in shown]!r}"

    def sends(self, sends: tuple[Send, ...]) -> Iterator[str]:
        counts, text = Counter(send.kind for send in sends), self.send
        yield from (f"sent {text(send)}" for send in sends if counts[send.kind] == 1)
        yield from (f"sent many {kind.name!r}" for kind, count in counts.items() if count > 1)
        for number, view in enumerate(self._views):
            for place, send in enumerate(send for send in sends if view is None or send.kind in view):
                yield f"view {number} {place} {send.is_reply} {text(send)}"


def _still_to_undo(entries: list[dict[str, Any]], current: int | None) -> list[dict[str, Any]]:
    """`current` is the entry that a waiting compensation is for, if there is one."""
    applied = [entry for entry in entries if entry["outcome"] in _UNDONE.get(entry["role"], ())]
    if current is not None:
        return [entry for entry in applied if int(entry["seq"]) < current]
    return applied if entries[-1]["status"] in (SagaStatus.ACTIVE, SagaStatus.COMPENSATING) else []


def _content(envelope: Envelope) -> str:
    return repr((envelope.type, envelope.version, envelope.body))


def _identity(envelope: Envelope) -> str:
    ids = (envelope.id, envelope.source, envelope.correlation_id, envelope.causation_id)
    return repr((*ids, envelope.tenant, dict(envelope.headers)))
