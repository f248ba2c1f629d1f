"""Pays one run in full, cancels another after twenty transfers, and audits both against the bank."""

import logging
import sys
from contextlib import closing
from datetime import timedelta
from decimal import Decimal

from sqlalchemy.orm import Session

from examples.payouts.bank import Bank
from examples.payouts.flows import Approved, Run, RunRequested, create_app
from relayer_sagas import Relayer

THREADS = 4
PATIENCE = timedelta(minutes=2)


def request(app: Relayer, run_id: int, size: int) -> None:
    amounts = {f"run{run_id}-{number:03}": Decimal("19.90") + number for number in range(size)}
    with Session(app.engine) as session, session.begin():
        app.send(session, RunRequested(run_id=run_id, amounts=amounts))
        app.send(session, Approved(run_id=run_id, by="finance"))


def audit(run: Run, bank: Bank, status: str) -> int:
    """Returns the number of payments."""
    payments = [each for each in bank.payments.values() if each[0].startswith(f"run{run.id}-")]
    if run.saga_status != status or len(dict(payments)) < len(payments) or run.paid != sum(dict(payments).values()):
        raise SystemExit(f"The audit failed: run {run.id} is {run.saga_status}, and its {run.paid} is not the bank's.")
    print(f"Run {run.id} is {status}: {len(payments)} payments, {run.paid} in all, as the bank has it.")
    return len(payments)


def main(url: str = "sqlite://") -> None:
    logging.getLogger("relayer_sagas").setLevel(logging.ERROR)
    bank = Bank()
    with closing(create_app(url, bank)) as app:
        app.create_tables()
        with app.worker(THREADS):
            request(app, 1, 20)
            paid = audit(app.sagas.wait(Run, 1, PATIENCE), bank, "completed")

            request(app, 2, 200)
            with bank.called:  # the bank takes no call while the cancel commits
                bank.called.wait_for(lambda: bank.calls >= 20 + 20, PATIENCE.total_seconds())
                app.sagas.reject(Run, 2, "Finance cancelled the run.")
                before = bank.calls
            audit(app.sagas.wait(Run, 2, PATIENCE), bank, "rejected")
    if paid != 19 or bank.calls - before > THREADS:
        raise SystemExit(f"The audit failed: {paid} of 19 were paid, and {bank.calls - before} followed the cancel.")
    print(f"The audit passed: after the cancel, only the {bank.calls - before} calls that were under way went on.")


if __name__ == "__main__":
    main(*sys.argv[1:])
