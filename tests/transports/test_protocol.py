"""Naming brokers, topics and queues."""

import subprocess
import sys

import pytest

from relayer_sagas import ConfigurationError
from relayer_sagas.transports.kafka import Kafka
from relayer_sagas.transports.nats import Nats
from relayer_sagas.transports.rabbitmq import RabbitMQ


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_the_package_imports_no_client():
    clients = "{'aio_pika', 'nats', 'confluent_kafka'}"
    assert python(f"import sys, relayer_sagas.transports; print({clients} & set(sys.modules))") == "set()\n"


@pytest.mark.parametrize(
    ("extra", "module", "package"),
    [
        ("rabbitmq", "aio_pika", "aio-pika"),
        ("nats", "nats", "nats-py"),
        ("kafka", "confluent_kafka", "confluent-kafka"),
    ],
)
def test_a_missing_extra_is_one_line_that_names_the_fix(extra, module, package):
    [line] = python(
        f"import sys; sys.modules[{module!r}] = None\n"
        f"try: import relayer_sagas.transports.{extra}\n"
        "except ImportError as error: print(error)"
    ).splitlines()
    assert f"'{extra}' extra" in line
    assert line.endswith(f"pip install {package}")


@pytest.mark.parametrize(
    "broker",
    [
        RabbitMQ("amqps://shop:s3cret@127.0.0.1/live?keyfile=s3cret"),
        Nats("nats://s3cret@127.0.0.1:1,nats://shop:s3cret@127.0.0.1:2", token="s3cret"),
        Kafka(["127.0.0.1:1"], {"sasl.password": "s3cret"}),
    ],
    ids=repr,
)
def test_a_broker_shows_its_address_and_no_secret(broker):
    shown = f"{broker} {broker.topic('orders')} {broker.queue('checkout')}"
    assert "127.0.0.1" in shown
    assert "s3cret" not in shown


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: RabbitMQ("http://shop:s3cret@127.0.0.1"), "amqp://"),
        (lambda: RabbitMQ("amqp://shop:12/s3cret@127.0.0.1"), "percent-encoded"),
        (lambda: RabbitMQ("amqp://shop:s3cret"), "amqp://"),
        (lambda: RabbitMQ(None), "amqp://"),
        (lambda: RabbitMQ("amqp://127.0.0.1", ssl_context=object()), "amqps://"),
        (lambda: RabbitMQ("amqp://127.0.0.1", timeout=10), "timedelta"),
        (lambda: RabbitMQ("amqp://127.0.0.1", declare="no"), "True or False"),
        (lambda: Nats([]), "nats://"),
        (lambda: Nats("nats://127.0.0.1", pasword="s3cret"), "pasword"),
        (lambda: Nats("nats://127.0.0.1", allow_reconnect=True), "remove allow_reconnect"),
        (lambda: Kafka("shop:s3cret@127.0.0.1:9092"), "config"),
        (lambda: Kafka("127.0.0.1:9092", {"enable.auto.commit": True}), "enable.auto.commit"),
        (lambda: Nats("nats://127.0.0.1").topic("orders.*"), "letters, digits"),
        (lambda: Nats("nats://127.0.0.1").queue("a", topics=["a..b"]), "single dots"),
        (lambda: Nats("nats://127.0.0.1").queue("a", topics="orders"), r"topics=\['orders'\]"),
        (lambda: Nats("nats://127.0.0.1").queue("a", topics=[]), "at least one"),
        (lambda: Nats("nats://127.0.0.1").queue("a", prefetch=0), "prefetch"),
    ],
)
def test_a_mistake_is_refused_at_once_with_its_fix(mistake, fix):
    with pytest.raises(ConfigurationError, match=fix) as refusal:
        mistake()
    assert "s3cret" not in str(refusal.value)
