"""How many of a route's messages may be with the broker at once.

A message that one queue refuses has still reached the topic's other queues, so each try costs them a copy. Hence a
connection starts with one message, and earns room for one more with each confirmation. A full broker takes it back to
one, after a pause.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from math import inf

from relayer_sagas.storage.records import QueuedMessage
from relayer_sagas.transports.errors import BrokerFullError, BrokerUnavailableError, MessageRefusedError

logger = logging.getLogger("relayer_sagas")

_PAUSE_SECONDS = (0.05, 10.0)
_REPORT_SECONDS = 60.0
_MOST_OVERTAKINGS = 3  # one could be luck: a reader may have made room between the two messages
_MOST_REMEMBERED = 1000


class Throttle:
    """Lives on the client's loop, for one connection. Other threads may ask `is_paused` and `admits`."""

    def __init__(self, patience: float, on_resume: Callable[[], None]) -> None:
        self.outage: BrokerUnavailableError | None = None
        self._patience = patience
        self._on_resume = on_resume
        self._loop = asyncio.get_running_loop()
        self._turns = asyncio.Semaphore(1)
        self._pause: asyncio.TimerHandle | None = None
        self._pause_seconds = _PAUSE_SECONDS[0]
        self._reported_at = -inf
        # Where a broker does not say whether a message could ever fit, a much smaller one is tried right after it.
        self._suspect: QueuedMessage | None = None
        self._overtaken: Counter[int | None] = Counter()

    @property
    def is_paused(self) -> bool:
        return self.outage is not None or self._pause is not None

    def admits(self, row: QueuedMessage) -> bool:
        suspect = self._suspect
        return not self.is_paused or (suspect is not None and 2 * len(row.envelope.body) < len(suspect.envelope.body))

    async def send(self, row: QueuedMessage, publish: Callable[[], Awaitable[None]]) -> None:
        """Publish in its turn. Raises `BrokerUnavailableError` too if it got none."""
        turns = self._turns
        await (self._wait_for(turns) if turns.locked() else turns.acquire())
        try:
            if not self.admits(row) or (turns is not self._turns and not self.is_paused):
                raise BrokerUnavailableError("Not sent, since the broker did not take an earlier message")
            suspect, self._suspect = self._suspect, None
            try:
                await publish()
            except BrokerFullError as error:
                if self._overtaken[row.seq] >= _MOST_OVERTAKINGS:
                    del self._overtaken[row.seq]
                    raise MessageRefusedError(f"Smaller messages keep getting in, but not this one. {error}") from error
                if turns is self._turns and not self.is_paused:
                    self._back_off(row, error)
                raise
            except BrokerUnavailableError as error:
                self.outage, self._suspect = self.outage or error, None
                raise
            if suspect is not None:
                self._note_overtaken(suspect)
            if turns is self._turns:
                self._pause_seconds = _PAUSE_SECONDS[0]
                turns.release()
        finally:
            turns.release()

    async def _wait_for(self, turns: asyncio.Semaphore) -> None:
        try:
            async with asyncio.timeout(self._patience):
                await turns.acquire()
        except TimeoutError:
            raise BrokerUnavailableError("Not sent, since the broker is slow over earlier messages") from None

    def _back_off(self, row: QueuedMessage, error: BrokerFullError) -> None:
        self._turns = asyncio.Semaphore(1)
        self._suspect = row if error.may_never_fit else None
        self._pause = self._loop.call_later(self._pause_seconds, self._resume)
        self._pause_seconds = min(self._pause_seconds * 2, _PAUSE_SECONDS[1])
        if self._loop.time() - self._reported_at > _REPORT_SECONDS:
            self._reported_at = self._loop.time()
            logger.warning("%s waits for room; no attempt is spent. %s", row.consumer, ascii(str(error))[1:-1])

    def _note_overtaken(self, suspect: QueuedMessage) -> None:
        if len(self._overtaken) >= _MOST_REMEMBERED:
            self._overtaken.clear()
        self._overtaken[suspect.seq] += 1
        self._pause_seconds = _PAUSE_SECONDS[0]
        self._resume()

    def _resume(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        self._pause = self._suspect = None
        self._on_resume()
