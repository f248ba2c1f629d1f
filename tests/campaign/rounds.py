"""One round: a new database, customers sending requests, faults meanwhile, then calm and the checker's verdict."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from tests.campaign.businesses import BUSINESSES
from tests.campaign.customers import PATIENCE, send_until_acknowledged
from tests.campaign.infrastructure import Fleet
from tests.campaign.sabotage import SABOTAGES
from tests.campaign.scenarios import SCENARIOS
from tests.campaign.settings import Settings
from tests.campaign.upgrade import Upgrade
from tests.campaign.violations import Violation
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


@dataclass(frozen=True)
class Result:
    sagas: int  # That customers asked for, so without children.
    messages: int
    faults: Counter
    seconds: float
    violations: list
    timed_out: int  # Deliveries that spent an attempt, where the scenario allows for it.

    def __str__(self):
        lines = [
            f"{self.sagas} sagas, {self.messages} messages, {self.faults.total()} faults, "
            f"{self.timed_out} past the time limit, {self.seconds:.0f} s, {len(self.violations)} violations"
        ]
        for _, group in itertools.groupby(sorted(self.violations, key=lambda v: v.rule), lambda v: v.rule):
            lines += [f"    {violation}" for violation in list(group)[:5]]
        return "\n".join(lines)


class Round:
    """Goes on until it has applied `messages` and injected `faults`. Workers' logs are left in `folder`."""

    def __init__(self, scenario, path, folder, *, seed, messages, faults, sabotages=()):
        self._scenario, self._path, self._folder, self._sabotages = SCENARIOS[scenario], path, folder, sabotages
        self._seed = f"{seed} {scenario} {path}"
        self._wanted_messages, self._wanted_faults = messages, faults
        self._accepted = []
        self._faults = Counter()

    def run(self):
        self._closing, self._rng = threading.Event(), random.Random(self._seed)
        started, scenario = time.monotonic(), self._scenario
        with contextlib.ExitStack() as stack:
            self._set_up(stack)
            with Processes(self._folder) as self._processes:
                self._fleet = Fleet(self._start_worker, scenario.workers, scenario.freeze_seconds)
                with self._business.attended(self._customers, self._database.observer):
                    self._work_under_faults()
                    self._fleet.thaw()
                    calm_since = time.time()
                    complaints = [] if self._is_damaged() or self._drain() else self._describe_stall()
                complaints += [Violation("worker", complaint) for complaint in self._fleet.stop()]
            with self._connect() as connection:
                messages, found = self._business.judge(connection, self._accepted, self._fleet.thawed_at, calm_since)
        violations = [v for v in found if not (v.rule == "attempts" and scenario.outlasts_time_limit)]
        seconds, timed_out = time.monotonic() - started, len(found) - len(violations)
        return Result(len(self._accepted), messages, self._faults, seconds, violations + complaints, timed_out)

    def _set_up(self, stack):
        def opened(kind, *arguments):
            return kind and stack.enter_context(contextlib.closing(kind(*arguments)))

        scenario, folder = self._scenario, self._folder
        self._database, self._broker = opened(scenario.database, folder), opened(scenario.broker, folder)
        facts = (self._path, scenario.time_limit, str(folder), self._broker.url if self._broker else "")
        self._settings = Settings(scenario.business, self._database.worker_url, *facts, self._sabotages)
        self._business = BUSINESSES[scenario.business](self._settings)
        # A sender's engine is its own affair: the async workers are sent to from plain threads.
        senders = replace(self._settings, url=self._database.customer_url, path=self._path.replace("async", "sync"))
        self._customers = opened(self._business.module.build, senders)
        self._upgrade = opened(scenario.upgrades and Upgrade, folder, senders)
        if not self._upgrade:
            self._business.module.create_tables(self._customers)

    @property
    def _progress(self):
        return self._faults.total() / self._wanted_faults

    def _start_worker(self):
        place = self._upgrade.place_for_worker(self._rng, self._progress) if self._upgrade else None
        env = self._settings.as_environment()
        return self._processes.worker("tests.campaign.worker:app", "--lease", str(LEASE), env=env, cwd=place)

    def _work_under_faults(self):
        # Spreads the faults over the work, and means that each one hits a business that is running again.
        stride = max(20, self._wanted_messages // self._wanted_faults)
        with ThreadPoolExecutor(1) as executor:
            sending = executor.submit(self._send_requests)
            try:
                for fault in self._schedule(self._rng):
                    target = max(self._messages() + 20, stride * (self._faults.total() + 1))
                    if not self._await_messages(target, sending) or self._has_had_enough():
                        break
                    if self._upgrade and not self._upgrade.is_migrated and self._progress >= 0.2:
                        self._upgrade.migrate(self._customers)
                    parts = (self._database, self._broker, self._fleet, self)
                    next(getattr(part, fault) for part in parts if hasattr(part, fault))(self._rng)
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
        """Whether the sabotages have taken effect. Sagas may then never end, so the round does not wait for them."""
        if not self._sabotages:
            return False
        rules = {SABOTAGES[name].breaks for name in self._sabotages}
        with self._connect() as connection:
            return self._business.shows(rules, connection, self._accepted, self._fleet.thawed_at)

    def freeze_and_forget(self, rng):
        self._fleet.freeze(rng)
        while self._fleet.frozen:
            with self._connect() as connection:
                connection.execute(text("DELETE FROM relayer_inbox"))
                connection.commit()
            time.sleep(0.1)

    def _send_requests(self):
        waiting = self._business.requests(self._seed, duplicates=self._scenario.duplicates)
        while not self._closing.is_set():
            with contextlib.suppress(DBAPIError):
                for _ in range(len(self._accepted) - self._ended(), IN_FLIGHT, REQUESTS_PER_COMMIT):
                    requests = list(itertools.islice(waiting, REQUESTS_PER_COMMIT))
                    if self._upgrade and self._progress < 0.5:
                        self._upgrade.send(requests)
                    else:
                        send_until_acknowledged(self._customers, self._business.module.request, requests)
                    self._accepted += requests
            self._closing.wait(0.2)

    def _await_messages(self, target, sending):
        """Whether the workers get that far without ever stalling for longer than our patience."""
        return self._await(lambda messages: sending.done() or messages >= target) and not sending.done()

    def _drain(self):
        """Wait until every saga has ended and its last refund is booked, or nothing more happens.

        What a broker holds shows nowhere, so there it also waits until the books are right.
        """

        def is_done(messages):
            if self._ended() < len(self._accepted) or self._count(PENDING):
                return False
            with self._connect() as connection:
                return not (self._broker and self._business.judge(connection, self._accepted, (), 0)[1])

        return self._await(is_done)

    def _describe_stall(self):
        with self._connect() as connection:
            found = [Violation("stall", f"queued {tuple(row)}") for row in connection.execute(text(LEFT_OVER))]
            if connection.dialect.name == "postgresql":
                found += [Violation("open", str(tuple(row))) for row in connection.execute(text(OPEN_TRANSACTIONS))]
        return found

    def _await(self, condition):
        messages, deadline = None, 0
        while True:
            before, messages = messages, self._messages()
            if condition(messages):
                return True
            if messages != before:
                deadline = time.monotonic() + PATIENCE
            elif time.monotonic() > deadline:
                return False
            time.sleep(0.2)

    def _ended(self):
        return self._count(self._business.ENDED)

    def _messages(self):
        return self._count(self._business.MESSAGES)

    def _count(self, query):
        with self._connect() as connection:
            return connection.scalar(text(query))

    def _connect(self):
        """A direct connection to the current primary, which no fault of the proxies touches."""
        return self._database.observer.connect()
