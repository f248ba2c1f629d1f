"""Ways to take one of the library's defences away, inside a campaign worker, to show that the checker notices."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import Engine, event

from relayer_sagas.storage.postgres.dialect import PostgresDialect
from relayer_sagas.storage.records import Admission


@dataclass(frozen=True)
class Sabotage:
    apply: Callable[[], None]
    scenario: str  # One in which no other defence covers for this one.
    breaks: str  # The checker's rule.


def _overrule_admission(verdict, overrule):
    admit = PostgresDialect.admit

    def careless_admit(dialect, connection, rows, *others):
        admitted = admit(dialect, connection, rows, *others)
        admissions = [
            overrule(lambda row: admit(dialect, connection, [row], others[0], None).admissions[0], row)
            if how is verdict
            else how
            for row, how in zip(rows, admitted.admissions, strict=True)
        ]
        return admitted._replace(admissions=admissions)

    PostgresDialect.admit = careless_admit


def remove_inbox_check():
    """A message whose identity is in the inbox is handled anyway."""
    _overrule_admission(Admission.DUPLICATE, lambda admit, row: Admission.ADMITTED)


def remove_claim_fence():
    """A worker that has lost its claim goes on to the inbox check as if it still held it."""

    def admit_unclaimed(admit, row):
        unclaimed = copy.copy(row)
        unclaimed.seq = None
        return admit(unclaimed)

    _overrule_admission(Admission.LOST, admit_unclaimed)


def remove_version_check():
    """The UPDATE of a state matches whichever version it has."""

    @event.listens_for(Engine, "before_cursor_execute", retval=True)
    def match_any_version(connection, cursor, statement, parameters, context, executemany):
        return re.sub(r"(AND transfer_sagas\.saga_version) =", r"\1 >=", statement), parameters


SABOTAGES = {
    "inbox": Sabotage(remove_inbox_check, "outages", breaks="once"),
    "version": Sabotage(remove_version_check, "outages", breaks="lost update"),
    "fence": Sabotage(remove_claim_fence, "amnesia", breaks="once"),
}
