"""Feeding a consumer from a broker: store what arrives, and only then acknowledge it.

The worker runs the stored messages like any others, so time limits, retries, order and the counting of deaths are
the same whichever way a message came.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from hashlib import blake2b
from time import monotonic

from relayer_sagas.base.errors import ConfigurationError, DatabaseUnavailableError, DecodeError
from relayer_sagas.base.interruptions import DeadLetterRequested
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.base.runtime import name_of
from relayer_sagas.delivery.registry import Registry
from relayer_sagas.delivery.runner import Runner
from relayer_sagas.messages.envelope import Envelope, new_id
from relayer_sagas.storage.connection import SILENCE_SECONDS
from relayer_sagas.storage.queue import arrivals
from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.storage.slot import ConnectionSlot
from relayer_sagas.transports.connector import Connector, in_background, wait_for
from relayer_sagas.transports.errors import BrokerUnavailableError
from relayer_sagas.transports.protocol import Queue, Subscription
from relayer_sagas.transports.wire import RawMessage

logger = logging.getLogger("relayer_sagas")

UNREADABLE = "relayer.unreadable"  # the type of a dead letter that was never an envelope

_MOST_DUE = 512  # beyond this many due rows, a backlog stays with the broker
_WAIT_FOR_ROOM_SECONDS = (0.02, 0.25)
_BACKOFF_SECONDS = (0.05, 2.0)


def source_service(registry: Registry, runner: Runner, queue: object) -> "Source":
    if not isinstance(queue, Queue):
        raise ConfigurationError(f"A source is broker.queue(name, topics=[...]), not a {type(queue).__name__}.")
    for other, services in registry.services.items():
        for service in services:
            if isinstance(service, Source) and service.place == (repr(queue.broker), queue.name):
                raise ConfigurationError(
                    f"The consumer {other!r} already reads queue {queue.name!r}, so each would get only some "
                    f"of its messages. Give {runner.name!r} a queue of its own on the same topics."
                )
    return Source(runner, queue)


class Source:
    def __init__(self, runner: Runner, queue: Queue) -> None:
        self.place = (repr(queue.broker), queue.name)
        self._runner = runner
        self._queue = queue

    def start(self, concurrency: int, *, draining: bool) -> Callable[[float], None]:
        if not draining:
            return _Feeder(self._runner, self._queue).stop
        consumer, queue = self._runner.consumer, self._queue
        declared = in_background(partial(queue.broker.declare, queue, ordered=consumer.settings.is_ordered))
        wait_for(consumer.environment.runtime, declared)
        try:
            declared.result()
        except BrokerUnavailableError as error:
            logger.warning("Queue %r was not declared. %s", queue.name, ascii(str(error))[1:-1])
        return lambda seconds: None


class _Feeder:
    """Two halves that take turns: `_read`, beside the broker's client, and `_store_forever`, beside the worker."""

    def __init__(self, runner: Runner, queue: Queue) -> None:
        self._runner = runner
        self._queue = queue
        self._consumer = consumer = runner.consumer
        self._runtime = runtime = consumer.environment.runtime
        self._wake_up, self._stopping = runtime.event(), runtime.event()
        self._offers: list[tuple[list[RawMessage], Future[bool]]] = []
        self._room = 0
        self._has_ended = False
        # Not from the application's pool, which may have no more connections than the worker has executors.
        self._engine = consumer.environment.database.side_engine()
        self._slot = ConnectionSlot(consumer.environment.database, self._engine)
        subscribe = partial(queue.broker.subscription, queue, ordered=consumer.settings.is_ordered)
        self._connector = Connector(runtime, f"queue {queue.name!r}", subscribe, self._read)
        self._connector.start()
        self._job = runtime.spawn(self._store_forever, "relayer-source")

    def stop(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        self._stopping.set()
        self._wake_up.set()
        self._job.join(seconds)
        if self._job.is_alive():
            if connection := self._slot.connection:
                connection.sever(silent=True)
            self._runtime.cancel(self._job)
        self._has_ended = True
        self._connector.stop(max(0.0, deadline - monotonic()))
        self._engine.dispose()

    async def _read(self, subscription: Subscription) -> None:
        while True:
            batch = await subscription.receive_many()
            with self._connector.busy():
                if await self._offer([arrival.message for arrival in batch]):
                    for arrival in batch:
                        await arrival.acknowledge()

    async def _offer(self, messages: list[RawMessage]) -> bool:
        """However long storing takes, nothing is given back: the prefetch fills, and no redelivery is counted."""
        stored: Future[bool] = Future()
        self._offers.append((messages, stored))
        self._wake_up.set()
        answer = asyncio.wrap_future(stored)
        while not answer.done() and not self._has_ended:
            await asyncio.wait([answer], timeout=0.05)
            self._check_for_silence()
        return stored.done() and stored.result()

    def _check_for_silence(self) -> None:
        connection = self._slot.connection
        since = connection.waiting_since if connection and self._slot.database.dialect.is_remote else None
        if connection and since and monotonic() - since > SILENCE_SECONDS:
            connection.sever(silent=True)

    def _store_forever(self) -> None:
        with self._slot:
            while not self._stopping.is_set():
                if self._offers:
                    messages, stored = self._offers.pop()
                    stored.set_result(self._store_patiently(messages))
                else:
                    self._wake_up.wait()
                    self._wake_up.clear()

    def _store_patiently(self, messages: list[RawMessage]) -> bool:
        """False if the worker stops first."""
        readings = [self._decode(message) for message in messages]
        backoff, is_reported = _BACKOFF_SECONDS[0], False
        while True:
            try:
                return self._wait_for_room() and self._store(readings)
            except Exception as error:
                if not is_reported:
                    is_reported, is_outage = True, isinstance(error, DatabaseUnavailableError)
                    message = "Queue %r is paused until what it delivered can be stored. %s"
                    logger.warning(message, self._queue.name, error if is_outage else "", exc_info=not is_outage)
            self._slot.release()
            if self._stopping.wait(backoff):
                return False
            backoff = min(backoff * 2, _BACKOFF_SECONDS[1])

    def _wait_for_room(self) -> bool:
        most, pause = max(_MOST_DUE, 4 * self._runner.batch_size), _WAIT_FOR_ROOM_SECONDS[0]
        while self._room <= 0:
            self._room = most - self._count_due(most)
            if self._room < most // 4:
                self._room = 0
                if self._stopping.wait(pause):
                    return False
                pause = min(pause * 2, _WAIT_FOR_ROOM_SECONDS[1])
        return True

    def _count_due(self, most: int) -> int:
        dialect = self._slot.database.dialect
        with self._slot.transaction(write=False) as connection:
            dialect.prefer_indexes(connection)
            return arrivals.count_due(dialect.tables, connection, self._consumer.name, dialect.now(connection), most)

    def _store(self, readings: list[tuple[QueuedMessage, BaseException | None]]) -> bool:
        """Repeating it, whole or in part, changes nothing: every row has an identity."""
        rows = [row for row, error in readings if error is None]
        duplicates = self._slot.database.dialect.store_arrivals(self._slot, rows) if rows else []
        self._room -= len(rows) - len(duplicates)
        self._consumer.environment.signals.wake({self._consumer.name}, self._slot)
        for row, error in readings:
            if error is not None:
                row.seq, verdict = None, DeadLetterRequested()
                verdict.__cause__ = error
                self._runner.fail(self._slot, row, verdict, skip_user_code=True)
        for row in duplicates:
            self._runner.settle(row, Outcome.DUPLICATE)
        return True

    def _decode(self, message: RawMessage) -> tuple[QueuedMessage, BaseException | None]:
        """A row for the message, and the reason to dead-letter it, if there is one."""
        envelope = None
        try:
            decoded: object = self._queue.decode(message)
            if not isinstance(decoded, Envelope):
                raise DecodeError(f"{name_of(self._queue.decode)} returned {type(decoded).__name__}, not an Envelope.")
            envelope = decoded
            self._consumer.environment.serializer.check_size(envelope)
            return self._consumer.row_for_arrival(envelope), None
        except (Exception, SystemExit) as error:
            return QueuedMessage(envelope or _unreadable(message), self._consumer.name), error


def _unreadable(message: RawMessage) -> Envelope:
    # A redelivery is the same dead letter only where the broker says which message this is.
    identity = ascii((message.topic, message.id)).encode() + message.body
    id = blake2b(identity, digest_size=16).hexdigest() if message.id else new_id()
    return Envelope(id, UNREADABLE, message.body, headers=message.headers)
