"""Which business runs on which servers, and what goes wrong there."""

from dataclasses import dataclass

from tests.campaign.brokers import Nats, Rabbit
from tests.campaign.infrastructure import Mysql, Postgres, Sqlite

PATHS = ("sync", "async", "ordered", "batched")
UNORDERED = ("sync", "async", "batched")

OF_WORKERS = ("kill", "freeze", "terminate")
OF_POSTGRES = (*OF_WORKERS, "crash", "failover", "cut", "lost_commit")
OF_MYSQL = (*OF_WORKERS, "crash", "read_only", "cut", "lost_commit")
OF_BROKERS = (*OF_WORKERS, "crash", "cut", "lost_commit", "broker_crash", "broker_restart", "broker_cut")
STALLS = ("silence", "freeze", "kill", "cut")


@dataclass(frozen=True)
class Scenario:
    database: type
    faults: tuple[str, ...]
    share: int  # Of a campaign's messages and faults.
    business: str = "bank"
    paths: tuple[str, ...] = PATHS
    broker: type | None = None
    upgrades: bool = False
    workers: int = 3
    time_limit: float = 60
    freeze_seconds: tuple[float, float] = (1.5, 3)
    duplicates: bool = True
    # A delivery that waits on a stalled worker's lock can outlast its own time limit, which rightly spends an attempt.
    outlasts_time_limit: bool = False


SCENARIOS = {
    "outages": Scenario(Postgres, OF_POSTGRES, 8),
    "stalls": Scenario(Postgres, STALLS, 2, time_limit=3, freeze_seconds=(4, 6), outlasts_time_limit=True),
    # Workers wake up after the inbox forgot what they had claimed, so only the claim's fence prevents a repeat.
    "amnesia": Scenario(Postgres, ("freeze_and_forget",), 2, duplicates=False),
    "mysql": Scenario(Mysql, OF_MYSQL, 2),
    "mysql-stalls": Scenario(Mysql, STALLS, 1, time_limit=3, freeze_seconds=(5, 7), outlasts_time_limit=True),
    "sqlite": Scenario(Sqlite, OF_WORKERS, 2, workers=2),
    "flows": Scenario(Postgres, OF_POSTGRES, 3, "agency", UNORDERED),
    "mysql-flows": Scenario(Mysql, OF_MYSQL, 1, "agency", UNORDERED),
    # A broker may reorder what it delivers again.
    "rabbitmq": Scenario(Postgres, OF_BROKERS, 1, paths=UNORDERED, broker=Rabbit),
    "nats": Scenario(Postgres, OF_BROKERS, 1, paths=UNORDERED, broker=Nats),
    "upgrade": Scenario(Postgres, OF_POSTGRES, 2, upgrades=True),
}
