"""The worker of a `Relayer`."""

from typing import Self

from relayer_sagas.base.runtime import Job
from relayer_sagas.worker.supervisor import Supervisor


class Worker:
    """Call `run()`, or use it as a context manager to have it run in the background. A worker runs once."""

    _job: Job

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def run(self) -> None:
        """Block until `stop()`. Raises if the set-up is wrong, and waits for a database that is out."""
        self._supervisor.start()
        self._supervisor.supervise()
        self._supervisor.raise_if_failed()

    def stop(self) -> None:
        """Ask it to stop, from any thread or a signal handler, and return at once.

        It releases the claims that it has not started, and waits up to its `stop_timeout` for running deliveries.
        """
        self._supervisor.stop()

    def __enter__(self) -> Self:
        self._supervisor.start()
        self._job = self._supervisor.runtime.spawn(self._supervisor.supervise, "relayer-worker")
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._job.join()
        self._supervisor.raise_if_failed()
