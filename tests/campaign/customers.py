"""Sending requests until they are acknowledged. As a program, it does so with whichever release it imports."""

import pickle
import sys
import time

from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from tests.campaign.bank import app as bank
from tests.campaign.settings import Settings

PATIENCE = 90


def send_until_acknowledged(app, request, requests):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            with Session(app.engine) as session, session.begin():
                for each in requests:
                    request(app, session, each)
            return
        except DBAPIError:
            app.engine.dispose()
            time.sleep(0.05)
    raise TimeoutError(f"No request was accepted for {PATIENCE} s")


def main():
    """Opens the bank, and then answers each list of transfers with a line once it is sent."""
    bank.create_tables(app := bank.build(Settings.from_environment()))
    while True:
        print(flush=True)
        if not sys.stdin.buffer.peek():
            return
        send_until_acknowledged(app, bank.request, pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
