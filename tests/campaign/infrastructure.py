"""The databases and worker processes of one round, and the ways to break them."""

import contextlib
import signal
import threading
import time

from sqlalchemy import create_engine

from tests.support import mysql
from tests.support.postgres import Cluster, connect
from tests.support.proxy import Proxy

STOP_DEADLINE = 60


class Sqlite:
    def __init__(self, folder):
        self.worker_url = self.customer_url = f"sqlite:///{folder / 'bank.db'}"
        self.observer = create_engine(self.worker_url, connect_args={"timeout": 60})

    def close(self):
        self.observer.dispose()


class _BehindProxies:
    """A server with one proxy for workers, and one for customers."""

    def close(self):
        self.observer.dispose()
        self._stack.close()

    def crash(self, rng):
        self._primary.stop("immediate")
        time.sleep(rng.uniform(0, 1))
        self._primary.start()

    def cut(self, rng):
        self._workers.refuse()
        self._workers.cut()
        time.sleep(rng.choice([0, rng.uniform(0, 1)]))
        self._workers.accept()

    def silence(self, rng):
        self._workers.silence()

    def lost_commit(self, rng):
        """Lose the reply to a delivery's commit, and to a customer's."""
        self._customers.lose_commit_reply()
        if not self._workers.lose_commit_reply(after="effects").wait(120):
            raise TimeoutError("No delivery committed for 120 s")


class Mysql(_BehindProxies):
    def __init__(self, folder):
        with contextlib.ExitStack() as self._stack:
            self._primary = self._stack.enter_context(mysql.Server())
            self._workers, self._customers = (self._stack.enter_context(Proxy(self._primary.url)) for _ in range(2))
            self._stack = self._stack.pop_all()
        self.worker_url, self.customer_url = self._workers.url, self._customers.url
        self.observer = create_engine(self._primary.url, pool_pre_ping=True, isolation_level="READ COMMITTED")

    def read_only(self, rng):
        """As clients find a server during a failover.

        While the switch waits for a statement, it holds up all commits, and that statement may be waiting for one.
        The clients are then cut off, as a failover tool would.
        """
        with mysql.connect(self._primary.admin_url) as admin, admin.cursor() as cursor:
            cursor.execute("SET lock_wait_timeout = 1")
            while cursor.execute("SELECT 1 FROM DUAL WHERE NOT @@read_only"):
                try:
                    cursor.execute("SET GLOBAL read_only = ON")
                except admin.OperationalError:
                    self._workers.cut()
        time.sleep(rng.uniform(0.5, 1.5))
        self._primary.execute("SET GLOBAL read_only = OFF")


class Postgres(_BehindProxies):
    """A primary and its synchronous standby."""

    def __init__(self, folder):
        with contextlib.ExitStack() as self._stack:
            self._primary = self._stack.enter_context(Cluster(deadlock_timeout="200ms", max_connections=200))
            self._standby = self._stack.enter_context(self._primary.standby())
            self._workers, self._customers = (self._stack.enter_context(Proxy(self._primary.url)) for _ in range(2))
            self._stack = self._stack.pop_all()
        self.worker_url, self.customer_url = self._workers.url, self._customers.url
        self.observer = create_engine(
            "postgresql+psycopg://", creator=lambda: connect(self._primary.url, autocommit=False), pool_pre_ping=True
        )

    def failover(self, rng):
        # Returns once the standby is streaming, which it may not be straight after a crash.
        self._primary.execute("SELECT pg_logical_emit_message(true, 'campaign', 'failover')")
        self._primary.close()
        self._workers.target = self._customers.target = ("127.0.0.1", self._standby.port)
        time.sleep(rng.uniform(0, 1.5))  # Meanwhile clients reach a read-only server.
        self._standby.promote()
        self._primary = self._standby
        self._standby = self._stack.enter_context(self._primary.standby())


class Fleet:
    """Worker processes, kept at a constant number."""

    def __init__(self, start_worker, size, freeze_seconds):
        self._start_worker = start_worker
        self._freeze_seconds = freeze_seconds
        self._workers = [start_worker() for _ in range(size)]
        self._thaws = {}
        self.thawed_at = []
        self._stopping = []
        self._await_start()

    def kill(self, rng):
        self._replace(rng).kill()
        self._await_start()

    def terminate(self, rng):
        worker = self._replace(rng)
        worker.signal(signal.SIGTERM)
        self._stopping.append(worker)
        self._await_start()

    def freeze(self, rng):
        """Stop a worker past its lease. Other faults go on meanwhile."""
        worker = rng.choice(self._workers)
        self._await_thaw(worker)
        worker.signal(signal.SIGSTOP)
        thaw = self._thaws[worker] = threading.Timer(rng.uniform(*self._freeze_seconds), self._wake, [worker])
        thaw.start()

    @property
    def frozen(self):
        return any(thaw.is_alive() for thaw in self._thaws.values())

    def thaw(self):
        for worker in list(self._thaws):
            self._await_thaw(worker)

    def stop(self):
        """Stop every worker, and yield a complaint for each that had exited by itself or does not stop cleanly."""
        for worker in self._workers:
            if not worker.running:
                yield f"{worker.log.name} exited by itself"
                continue
            worker.signal(signal.SIGTERM)
            self._stopping.append(worker)
        for worker in self._stopping:
            try:
                if worker.wait(STOP_DEADLINE) != 0:
                    yield f"{worker.log.name} ended with {worker.returncode}: {worker.output[-500:]}"
            except TimeoutError:
                yield f"{worker.log.name} ignored SIGTERM for {STOP_DEADLINE} s"

    def _wake(self, worker):
        self.thawed_at.append(time.time())
        worker.signal(signal.SIGCONT)

    def _replace(self, rng):
        index = rng.randrange(len(self._workers))
        worker = self._workers[index]
        if not worker.running:
            raise RuntimeError(f"A worker exited by itself:\n{worker.output[-4000:]}")
        self._workers[index] = self._start_worker()
        return worker

    def _await_start(self):
        """A worker that cannot check the schema exits, so the next fault waits until they all have."""
        for worker in self._workers:
            worker.wait_for_output("is serving", timeout=120)

    def _await_thaw(self, worker):
        if thaw := self._thaws.pop(worker, None):
            thaw.join()
