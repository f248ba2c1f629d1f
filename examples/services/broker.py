"""The broker that BROKER_URL names, and what the services call things on it."""

import os

from relayer_sagas.transports import Broker


def broker_at(url: str) -> Broker:
    # Imported here, so that only the client in use needs to be installed.
    if url.startswith("amqp"):
        from relayer_sagas.transports.rabbitmq import RabbitMQ

        return RabbitMQ(url)
    from relayer_sagas.transports.nats import Nats

    return Nats(url)


broker = broker_at(os.environ.get("BROKER_URL", "amqp://guest:guest@127.0.0.1/"))

_namespace = os.environ.get("BROKER_NAMESPACE", "example")
COMMANDS, REPLIES = f"{_namespace}.commands", f"{_namespace}.replies"
ORDERS_QUEUE, WAREHOUSE_QUEUE = f"{_namespace}.orders", f"{_namespace}.warehouse"
