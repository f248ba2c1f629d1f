"""What the threads or tasks of one worker share."""

import logging
from dataclasses import dataclass

from sqlalchemy import Engine

from relayer_sagas.base.errors import DatabaseUnavailableError
from relayer_sagas.base.runtime import Event, Runtime
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import URGENT
from relayer_sagas.worker.backlog import Backlog
from relayer_sagas.worker.settings import Settings

logger = logging.getLogger("relayer_sagas")


@dataclass(eq=False)
class Shared:
    environment: Environment
    settings: Settings
    backlog: Backlog
    side_engine: Engine  # for upkeep, which must not compete with deliveries for connections
    stopped: Event  # set soon after `is_stopping`, which a signal handler can set
    is_stopping: bool = False
    outage: DatabaseUnavailableError | None = None  # while the database is out
    wrong_set_up: Exception | None = None  # found once the database, which was out at the start, had answered

    @property
    def runtime(self) -> Runtime:
        return self.environment.runtime

    @property
    def database(self) -> Database:
        return self.environment.database

    def hear(self, consumer: str | None) -> bool:
        """There is work for this consumer, or for any. Returns whether this worker serves it."""
        name = consumer and consumer.removesuffix(URGENT)
        is_served = not self.is_stopping and (name is None or name in self.backlog.processors)
        if is_served:
            self.backlog.want(name, is_urgent=name != consumer)
        return is_served

    def note_outage(self, error: DatabaseUnavailableError) -> None:
        if self.outage is None and not self.is_stopping:
            logger.warning("%s The worker keeps trying; no attempt is spent.", error)
        self.outage = error

    def note_contact(self) -> None:
        if self.outage is not None:
            self.outage = None
            logger.warning("The database is back.")
