"""Reading a queue's consumers on NATS."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from typing import Any

from nats.aio.msg import Msg
from nats.js import api

from relayer_sagas.transports.errors import BrokerUnavailableError, outage_on_failure
from relayer_sagas.transports.nats_declarations import Consumer, declare_consumer
from relayer_sagas.transports.nats_link import DeniedError, Link
from relayer_sagas.transports.protocol import CLOSE_SECONDS, Arrival, Queue, Subscription
from relayer_sagas.transports.wire import RawMessage

_SECOND = 10**9
_PULL_SECONDS = 2
_PULL_EXPIRED = "408"


class NatsSubscription(Subscription):
    """Makes its own pull requests: the client's `fetch` mistakes a message with a `Status` header for the server's."""

    def __init__(self, link: Link, queue: Queue, ordered: bool) -> None:
        super().__init__()
        self._link = link
        self._queue = queue
        self._ordered = ordered
        # A request on a quiet topic keeps its places until it expires, so each topic has a share of its own.
        self._share = max(1, queue.prefetch // len(queue.topics))
        self._held: dict[str, set[str]] = {topic: set() for topic in queue.topics}
        self._room = {topic: asyncio.Event() for topic in queue.topics}
        self._tasks: list[asyncio.Task[None]] = []
        self._inboxes: list[Any] = []
        self._consumers: list[Consumer] = []

    async def open(self) -> None:
        async with self._link.guard():
            await self._link.open()
            for topic in self._queue.topics:
                self._consumers.append(
                    consumer := await declare_consumer(self._link, self._queue, topic, self._ordered)
                )
                self._tasks.append(asyncio.create_task(self._pull(topic, consumer)))
        self._tasks.append(asyncio.create_task(self._keep_held()))
        lost = BrokerUnavailableError(f"{self._link.broker} closed the connection")
        self._link.closed.add_done_callback(lambda _: self._fail(lost))

    async def _pull(self, topic: str, consumer: Consumer) -> None:
        requests = f"$JS.API.CONSUMER.MSG.NEXT.{consumer.stream}.{consumer.name}"
        # The server refuses a request that asks for more, or for longer, than the consumer allows.
        most = consumer.config.get("max_batch") or self._share
        expires = min(_PULL_SECONDS * _SECOND, consumer.config.get("max_expires") or _PULL_SECONDS * _SECOND)
        client, held, room = self._link.client, self._held[topic], self._room[topic]
        answers: asyncio.Queue[Msg] = asyncio.Queue()

        async def take(answer: Msg) -> None:
            if answer.reply:
                held.add(answer.reply)
                self._arrivals.put_nowait(self._arrival(topic, answer))
            answers.put_nowait(answer)

        try:
            async with outage_on_failure(self._link.broker, None):
                inbox = await client.subscribe(client.new_inbox(), cb=take, pending_bytes_limit=0)
                self._inboxes.append(inbox)
                while True:
                    while len(held) > self._share * 3 // 4:
                        room.clear()
                        await room.wait()
                    wanted = min(self._share - len(held), most)
                    request = json.dumps({"batch": wanted, "expires": expires})
                    await client.publish(requests, request.encode(), reply=inbox.subject)
                    await self._await_answers(answers, wanted)
        except BrokerUnavailableError as error:
            self._fail(error)

    async def _await_answers(self, answers: asyncio.Queue[Msg], wanted: int) -> None:
        for _ in range(wanted):
            async with asyncio.timeout(_PULL_SECONDS + self._link.seconds):
                answer = await answers.get()
            if not answer.reply:
                status = answer.headers or {}
                if status.get(api.Header.STATUS) == _PULL_EXPIRED:
                    return
                raise BrokerUnavailableError(f"{self._link.broker} ended the pull: {' '.join(status.values())}")

    def _arrival(self, topic: str, answer: Msg) -> Arrival:
        about = answer.metadata
        # The time tells apart two streams that had the same name, one after the other.
        place = f"{about.stream}:{about.sequence.stream}:{about.timestamp.timestamp():.0f}"
        message = RawMessage(answer.data, topic, dict(answer.headers or {}), id=place, percent_encoded=True)
        return Arrival(message, partial(self._acknowledge, topic, answer.reply))

    async def _acknowledge(self, topic: str, reply: str) -> None:
        async with self._link.guard():
            await self._link.client.publish(reply, b"+ACK")
        self._held[topic].discard(reply)
        self._room[topic].set()

    async def _keep_held(self) -> None:
        waits = [wait for each in self._consumers for wait in each.config.get("backoff") or [each.config["ack_wait"]]]
        try:
            while True:
                await asyncio.sleep(min(waits) / _SECOND / 3)
                async with self._link.guard():
                    await self._answer_held(b"+WPI")
        except BrokerUnavailableError as error:
            self._fail(error)

    async def _answer_held(self, verb: bytes) -> None:
        for reply in [reply for replies in self._held.values() for reply in replies]:
            await self._link.client.publish(reply, verb)

    async def close(self) -> None:
        # Closing comes before waiting for the tasks, because the client swallows a cancellation while it flushes.
        for task in self._tasks:
            task.cancel()
        if self._link.client.is_connected:
            with suppress(BrokerUnavailableError):
                async with outage_on_failure(self._link.broker, CLOSE_SECONDS):
                    for inbox in self._inboxes:
                        await inbox.drain()
                    for consumer in self._consumers:
                        # Makes the server forget our open request, on which 2.9 would waste a returned message.
                        with suppress(DeniedError):
                            await self._link.ask(f"CONSUMER.INFO.{consumer.stream}.{consumer.name}")
                    await self._answer_held(b"-NAK")
                    await self._link.client.flush()
        await self._link.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
