"""Brokers. Each has its own module, because each needs its own client: `rabbitmq`, `nats` and `kafka`."""

from relayer_sagas.transports.errors import BrokerUnavailableError, MessageRefusedError
from relayer_sagas.transports.protocol import Arrival, Broker, Publisher, Queue, Subscription, Topic
from relayer_sagas.transports.wire import RawMessage, read_cloudevent

__all__ = [
    "Arrival",
    "Broker",
    "BrokerUnavailableError",
    "MessageRefusedError",
    "Publisher",
    "Queue",
    "RawMessage",
    "Subscription",
    "Topic",
    "read_cloudevent",
]
