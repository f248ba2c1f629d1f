"""Rewriting every stored body under the first key, in short transactions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Table

from relayer_sagas.app.wiring import Wiring
from relayer_sagas.base.errors import ConfigurationError, DecodeError, MissingKeyError
from relayer_sagas.messages.encryption import from_storage
from relayer_sagas.operations.records import Progress, ReencryptReport
from relayer_sagas.storage.reports import bodies
from relayer_sagas.storage.reports.bodies import Place
from relayer_sagas.storage.slot import ConnectionSlot

_PAGE = 500
_PAGE_BYTES = 8 * 2**20
_PASSES = 3  # a row may be in use, or move to a table that is done; a worker with another first key never lets it end


class Reencryption:
    def __init__(self, wiring: Wiring, slot: ConnectionSlot, progress: Progress) -> None:
        self._cipher = wiring.environment.serializer.cipher
        if self._cipher.head is None:
            raise ConfigurationError("This application has no keys. Give it Relayer(encryption_keys=[new, old]).")
        self._head, self._tables = self._cipher.head, wiring.database.tables
        self._slot, self._progress = slot, progress
        self._rewritten: Counter[str] = Counter()
        self._unreadable, self._error = 0, ""

    def run(self, *, dry_run: bool) -> ReencryptReport:
        self._slot.ensure_schema()
        for _ in range(0 if dry_run else _PASSES):
            self._unreadable, self._error = 0, ""
            for name, table in bodies.holders(self._tables).items():
                self._rewrite(name, table)
            if (remaining := self._count()) <= self._unreadable:
                break
        remaining = self._count() if dry_run else remaining
        return ReencryptReport(
            **self._rewritten, remaining=remaining, unreadable=self._unreadable, error=self._error or None
        )

    def _count(self) -> int:
        with self._slot.transaction(write=False) as connection:
            return bodies.count_old(self._tables, connection, self._head)

    def _rewrite(self, name: str, table: Table) -> None:
        after: Place | None = None
        read = 0
        while True:
            with self._slot.transaction(write=False) as connection:
                records = bodies.page(connection, table, self._head, after, _PAGE)
            if not records:
                return
            for places in _by_size(records):
                with self._slot.transaction() as connection:
                    self._rewritten[name] += bodies.rewrite(connection, table, places, self._encrypted)
            after, read = tuple(records[-1][:-2]), read + len(records)
            self._progress(f"rows of {name.replace('_', ' ')}", read)

    def _encrypted(self, stored: bytes) -> bytes | None:
        try:
            return self._cipher.encrypt(self._cipher.decrypt(from_storage(stored)))
        except (MissingKeyError, DecodeError) as error:
            self._unreadable, self._error = self._unreadable + 1, self._error or str(error)
            return None


def _by_size(records: Sequence[Any]) -> Iterator[list[Place]]:
    places, total = list[Place](), 0
    for *place, size, is_old in records:
        if is_old:
            places.append(tuple(place))
            total += size
        if total > _PAGE_BYTES:
            yield places
            places, total = [], 0
    if places:
        yield places
