"""An operator who repairs trips while the workers run them, and re-encrypts now and then."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from relayer_sagas import DatabaseUnavailableError, MessageError, RepairRefusedError
from relayer_sagas.operations import Operations

WANTING = """SELECT id, fate FROM trips WHERE saga_status = 'active'
    AND (fate = 'edited' OR (fate IN ('stopped', 'fired', 'waived') AND saga_step = 'approval'))"""
REENCRYPTING_SECONDS = 30


@contextlib.contextmanager
def operating(app, observer):
    """Yields the set of the trips whose edit was acknowledged."""
    edited, done = set(), threading.Event()
    with ThreadPoolExecutor(1) as executor:
        working = executor.submit(_work, app, observer, edited, done)
        try:
            yield edited
        finally:
            done.set()
        working.result()


def _work(app, observer, edited, done):
    operations, reencrypted = Operations(app), time.monotonic()
    while not done.wait(0.15):
        # After an outage it cannot know whether its repair went through, so it looks again.
        with contextlib.suppress(DBAPIError, DatabaseUnavailableError, RepairRefusedError):
            with observer.connect() as connection:
                wanting = connection.execute(text(WANTING)).all()
            for id, fate in wanting:
                if fate == "stopped":
                    operations.reject("trips", id, "stopped")
                elif fate == "fired":
                    with contextlib.suppress(MessageError):  # it has fired since the last look
                        operations.fire("trips", id, "approval")
                elif fate == "waived":
                    operations.complete("trips", id, "waived")
                elif id not in edited:
                    operations.edit("trips", id, {"remark": "edited"}, "a wish")
                    edited.add(id)
            if time.monotonic() - reencrypted > REENCRYPTING_SECONDS:
                operations.reencrypt()
                reencrypted = time.monotonic()
