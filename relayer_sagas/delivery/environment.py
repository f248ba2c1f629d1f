"""The parts of an application that its consumers, routes and workers share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery.context import BaseContext
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.key_locks import KeyLocks
from relayer_sagas.delivery.renewals import Renewals
from relayer_sagas.delivery.send.router import Router
from relayer_sagas.delivery.signals import Signals
from relayer_sagas.messages.serializer import Serializer
from relayer_sagas.storage.database import Database


@dataclass(frozen=True, eq=False)
class Environment:
    runtime: Runtime
    database: Database
    serializer: Serializer
    router: Router
    signals: Signals
    key_locks: KeyLocks
    make_context: Callable[[Delivery], BaseContext]
    inbox_retention: timedelta
    # Each runs before a delivery's first query. A state may already have been read, by its primary key.
    session_setups: list[Callable[[Delivery], None]] = field(default_factory=list)
    renewals: Renewals = field(default_factory=Renewals)
