"""A stand-in for the bank."""

import threading
import time
from decimal import Decimal


class AccountClosed(Exception):
    pass


class Bank:
    def __init__(self) -> None:
        self.payments: dict[str, tuple[str, Decimal]] = {}  # by idempotency key
        self.calls = 0
        self.called = threading.Condition()

    def pay(self, account: str, amount: Decimal, key: str) -> None:
        with self.called:
            self.calls += 1
            self.called.notify_all()
        time.sleep(0.005)
        if account.endswith("13"):
            raise AccountClosed(account)
        self.payments[key] = account, amount
