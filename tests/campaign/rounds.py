"""One round: a new database, customers sending transfers, faults meanwhile, then calm and the checker's verdict."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from tests.campaign import bank, checker
from tests.campaign.checker import Violation
from tests.campaign.infrastructure import Fleet, Mysql, Postgres, Sqlite
from tests.campaign.transfers import transfers
from tests.support.processes import Processes

LEASE = 1
IN_FLIGHT = 60
REQUESTS_PER_COMMIT = 5

PENDING = "SELECT count(*) FROM relayer_outbox"
LEFT_OVER = "SELECT seq, consumer, subject, due_at, claim, starts, last_error FROM relayer_outbox ORDER BY seq LIMIT 3"
OPEN_TRANSACTIONS = """
    SELECT state, wait_event, xact_start, state_change, left(query, 100) FROM pg_stat_activity
    WHERE xact_start < now() - interval '15 s' AND backend_type = 'client backend'
"""
REPEATS = """
    SELECT count(*) FROM (
        SELECT 1 FROM effects GROUP BY transfer_id, action, leg HAVING count(*) > 1
        UNION SELECT 1 FROM effects WHERE turn > 0 GROUP BY transfer_id, turn HAVING count(*) > 1
    ) AS repeats
"""


@dataclass(frozen=True)
class Scenario:
    database: type
    faults: tuple[str, ...]
    workers: int = 3
    time_limit: float = 60
    freeze_seconds: tuple[float, float] = (1.5, 3)
    duplicates: bool = True
    # A delivery that waits on a stalled worker's lock can outlast its own time limit, which rightly spends an attempt.
    outlasts_time_limit: bool = False


SCENARIOS = {
    "outages": Scenario(Postgres, ("kill", "freeze", "terminate", "crash", "failover", "cut", "lost_commit")),
    "stalls": Scenario(
        Postgres, ("silence", "freeze", "kill", "cut"), time_limit=3, freeze_seconds=(4, 6), outlasts_time_limit=True
    ),
    # Workers wake up after the inbox forgot what they had claimed, so only the claim's fence prevents a repeat.
    "amnesia": Scenario(Postgres, ("freeze_and_forget",), duplicates=False),
    "mysql": Scenario(Mysql, ("kill", "freeze", "terminate", "crash", "read_only", "cut", "lost_commit")),
    "mysql-stalls": Scenario(
        Mysql, ("silence", "freeze", "kill", "cut"), time_limit=3, freeze_seconds=(5, 7), outlasts_time_limit=True
    ),
    "sqlite": Scenario(Sqlite, ("kill", "freeze", "terminate"), workers=2),
}


@dataclass(frozen=True)
class Result:
    transfers: int
    messages: int
    faults: Counter
    seconds: float
    violations: list
    timed_out: int  # Deliveries that spent an attempt, where the scenario allows for it.

    def __str__(self):
        lines = [
            f"{self.transfers} transfers, {self.messages} messages, {self.faults.total()} faults, "
            f"{self.timed_out} past the time limit, {self.seconds:.0f} s, {len(self.violations)} violations"
        ]
        for _, group in itertools.groupby(sorted(self.violations, key=lambda v: v.rule), lambda v: v.rule):
            lines += [f"    {violation}" for violation in list(group)[:5]]
        return "\n".join(lines)


class Round:
    """Goes on until it has applied `messages` and injected `faults`. Workers' logs are left in `folder`."""

    def __init__(self, scenario, path, folder, *, seed, messages, faults, sabotage="", patience=90):
        self._scenario, self._path, self._folder, self._sabotage = SCENARIOS[scenario], path, folder, sabotage
        self._seed = f"{seed} {scenario} {path}"
        self._wanted_messages, self._wanted_faults = messages, faults
        self._patience = patience
        self._accepted = []
        self._faults = Counter()

    def run(self):
        self._closing = threading.Event()
        started = time.monotonic()
        with contextlib.closing(self._scenario.database(self._folder)) as self._database:
            # A sender's engine is its own affair: the async workers are sent to from plain threads.
            path = "sync" if self._path == "async" else self._path
            customers = bank.build(self._database.customer_url, path, self._scenario.time_limit)
            bank.open_accounts(customers)
            with Processes(self._folder) as self._processes:
                self._fleet = Fleet(self._start_worker, self._scenario.workers, self._scenario.freeze_seconds)
                self._work_under_faults(customers)
                self._fleet.thaw()
                complaints = [] if self._is_damaged() or self._drain() else self._describe_stall()
                complaints += [Violation("worker", complaint) for complaint in self._fleet.stop()]
            customers.engine.dispose()
            with self._connect() as connection:
                books = checker.Books.read(connection)
        found = checker.check(books, self._accepted, ordered=self._path == "ordered") + complaints
        violations = [v for v in found if not (v.rule == "attempts" and self._scenario.outlasts_time_limit)]
        seconds = time.monotonic() - started
        return Result(
            len(self._accepted), books.messages, self._faults, seconds, violations, len(found) - len(violations)
        )

    def _start_worker(self):
        env = {
            "CAMPAIGN_URL": self._database.worker_url,
            "CAMPAIGN_PATH": self._path,
            "CAMPAIGN_TIME_LIMIT": str(self._scenario.time_limit),
            "CAMPAIGN_SABOTAGE": self._sabotage,
        }
        return self._processes.worker("tests.campaign.worker:app", "--lease", str(LEASE), env=env)

    def _work_under_faults(self, customers):
        rng = random.Random(self._seed)
        # Spreads the faults over the work, and means that each one hits a bank that is running again.
        stride = max(20, self._wanted_messages // max(1, self._wanted_faults))
        with ThreadPoolExecutor(1) as executor:
            sending = executor.submit(self._send_requests, customers)
            try:
                for fault in self._schedule(rng):
                    if not self._await_effects(stride, sending) or self._has_had_enough():
                        break
                    next(getattr(t, fault) for t in (self._database, self._fleet, self) if hasattr(t, fault))(rng)
                    self._faults[fault] += 1
            finally:
                self._closing.set()
            sending.result()

    def _schedule(self, rng):
        """Each kind of fault in turn, in a new order each time round."""
        while True:
            yield from rng.sample(self._scenario.faults, len(self._scenario.faults))

    def _has_had_enough(self):
        is_big_enough = self._faults.total() >= self._wanted_faults and self._messages() >= self._wanted_messages
        return is_big_enough or self._is_damaged()

    def _is_damaged(self):
        """Whether a sabotage has taken effect. Its transfers may never end, so the round does not wait for them."""
        return self._sabotage and self._count(REPEATS)

    def freeze_and_forget(self, rng):
        self._fleet.freeze(rng)
        while self._fleet.frozen:
            with self._connect() as connection:
                connection.execute(text("DELETE FROM relayer_inbox"))
                connection.commit()
            time.sleep(0.1)

    def _send_requests(self, app):
        waiting = transfers(self._seed, duplicates=self._scenario.duplicates)
        while not self._closing.is_set():
            with contextlib.suppress(DBAPIError):
                while len(self._accepted) - self._ended() < IN_FLIGHT and not self._closing.is_set():
                    self._send_until_acknowledged(app, list(itertools.islice(waiting, REQUESTS_PER_COMMIT)))
            self._closing.wait(0.1)

    def _send_until_acknowledged(self, app, requests):
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            try:
                with Session(app.engine) as session, session.begin():
                    for transfer in requests:
                        bank.request(app, session, transfer)
            except DBAPIError:
                app.engine.dispose()
                time.sleep(0.05)
            else:
                self._accepted += requests
                return
        raise TimeoutError(f"No request was accepted for {self._patience} s")

    def _await_effects(self, count, sending):
        """Whether the workers commit `count` more effects without ever stalling for longer than our patience."""
        target = self._effects() + count
        return self._await(lambda effects: sending.done() or effects >= target) and not sending.done()

    def _drain(self):
        """Wait until every transfer has ended and its last refund is booked, or nothing more happens."""
        return self._await(lambda _: self._ended() >= len(self._accepted) and not self._count(PENDING))

    def _describe_stall(self):
        with self._connect() as connection:
            found = [Violation("stall", f"queued {tuple(row)}") for row in connection.execute(text(LEFT_OVER))]
            if connection.dialect.name == "postgresql":
                found += [Violation("open", str(tuple(row))) for row in connection.execute(text(OPEN_TRANSACTIONS))]
        return found

    def _await(self, condition):
        effects, deadline = None, 0
        while True:
            before, effects = effects, self._effects()
            if condition(effects):
                return True
            if effects != before:
                deadline = time.monotonic() + self._patience
            elif time.monotonic() > deadline:
                return False
            time.sleep(0.1)

    def _effects(self):
        return self._count("SELECT count(*) FROM effects")

    def _ended(self):
        return self._count("SELECT count(*) FROM effects WHERE action IN ('completed', 'rejected')")

    def _messages(self):
        return self._count("SELECT count(*) FROM effects WHERE action NOT IN ('completed', 'rejected')")

    def _count(self, query):
        with self._connect() as connection:
            return connection.scalar(text(query))

    def _connect(self):
        """A direct connection to the current primary, which no fault of the proxies touches."""
        return self._database.observer.connect()
