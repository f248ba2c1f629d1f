"""Ways to take one of the library's defences away, inside a campaign worker, to show that the checker notices."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import Engine, event

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.delivery import withdrawal
from relayer_sagas.delivery.gate import Gate
from relayer_sagas.flows import copies
from relayer_sagas.messages.encryption import Cipher
from relayer_sagas.sagas.rejection import Rejection
from relayer_sagas.storage.postgres.dialect import PostgresDialect
from relayer_sagas.storage.queue import outbox, usage, withdrawals
from relayer_sagas.storage.records import Admission, Entry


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


def forget_attempts():
    """Nothing records that a step's outside call is about to be made."""
    outbox.mark_step = lambda *arguments: None


def undo_before_the_children():
    """A rejected parent waits for nothing."""
    Rejection._waiting = lambda *arguments: set()


def withdraw_nothing():
    withdrawals.of_sagas = lambda *arguments: ({}, set())
    withdrawal.of = lambda *arguments, **options: None


def count_nothing_as_running():
    Gate._count = lambda *arguments: 0


def forget_starts():
    usage.record_start = lambda *arguments: None


def skip_missed_ticks():
    schedule = BaseRelayer.schedule
    BaseRelayer.schedule = lambda *arguments, **options: schedule(*arguments, **options | {"missed": "latest"})


def overwrite_edits():
    """An outside step stores its copy of a column that another has changed meanwhile."""
    copies._refuse_overlap = lambda *arguments: None


def keep_history_in_clear():
    values = Entry.values
    Entry.values = lambda entry, cipher: values(entry, Cipher())


SABOTAGES = {
    "inbox": Sabotage(remove_inbox_check, "outages", breaks="once"),
    "version": Sabotage(remove_version_check, "outages", breaks="lost update"),
    "fence": Sabotage(remove_claim_fence, "amnesia", breaks="once"),
    "attempts": Sabotage(forget_attempts, "flows", breaks="outside"),
    "children": Sabotage(undo_before_the_children, "flows", breaks="children"),
    "withdrawal": Sabotage(withdraw_nothing, "flows", breaks="withdrawal"),
    "concurrency": Sabotage(count_nothing_as_running, "flows", breaks="concurrency"),
    "rate": Sabotage(forget_starts, "flows", breaks="rate"),
    "ticks": Sabotage(skip_missed_ticks, "flows", breaks="ticks"),
    "edits": Sabotage(overwrite_edits, "flows", breaks="repair"),
    "encryption": Sabotage(keep_history_in_clear, "flows", breaks="secrecy"),
}
