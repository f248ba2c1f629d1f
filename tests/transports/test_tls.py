"""TLS and credentials reach the clients. A proxy ends the TLS, with a certificate that only the test trusts."""

import asyncio
import contextlib
import ssl
import subprocess
from urllib.parse import urlsplit

import pytest

from relayer_sagas import ConfigurationError
from relayer_sagas.transports import BrokerUnavailableError
from relayer_sagas.transports.kafka import Kafka
from relayer_sagas.transports.nats import Nats
from relayer_sagas.transports.rabbitmq import RabbitMQ
from tests.transports.links import declared, ids, numbered, publish, reading, take


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem", folder / "key.pem"


@contextlib.asynccontextmanager
async def behind_tls(url, scheme, default_port, certificate):
    target = urlsplit(url)

    async def pump(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        from_server, to_server = await asyncio.open_connection(target.hostname, target.port or default_port)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(pump(reader, to_server), pump(from_server, writer))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with contextlib.closing(await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)) as server:
        login = "".join(target.netloc.rpartition("@")[:2])
        yield f"{scheme}://{login}127.0.0.1:{server.sockets[0].getsockname()[1]}{target.path}"


async def only_the_trusting_broker_works(rig, trusting, doubting):
    queue = await declared(rig, trusting)
    await publish(queue, [numbered(1)])
    async with reading(queue) as subscription:
        assert ids(await take(subscription, 1)) == [1]
    with pytest.raises(BrokerUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        await declared(rig, doubting)


async def test_rabbitmq_uses_the_given_tls_context(rabbitmq, certificate):
    context = ssl.create_default_context(cafile=certificate[0])
    async with behind_tls(rabbitmq.url, "amqps", 5672, certificate) as url:
        await only_the_trusting_broker_works(rabbitmq, rabbitmq.broker(url, ssl_context=context), rabbitmq.broker(url))


async def test_nats_uses_the_given_tls_context(nats, certificate):
    context = ssl.create_default_context(cafile=certificate[0])
    async with behind_tls(nats.url, "tls", 4222, certificate) as url:
        trusting = nats.broker(url, tls=context, tls_handshake_first=True)
        await only_the_trusting_broker_works(nats, trusting, nats.broker(url, tls_handshake_first=True))


@pytest.mark.parametrize("by", ["scheme", "context"])
async def test_nats_never_falls_back_to_clear_text(nats, by):
    if by == "scheme":
        broker = nats.broker(nats.url.replace("nats://", "tls://"))
    else:
        broker = nats.broker(tls=ssl.create_default_context())
    with pytest.raises(BrokerUnavailableError, match="SecureConnWanted"):
        await declared(nats, broker)


def test_a_nats_client_that_would_fall_back_is_refused(monkeypatch):
    monkeypatch.setattr("nats.aio.client.__version__", "2.16.0")
    Nats("nats://127.0.0.1")
    Nats("tls://127.0.0.1", tls_handshake_first=True)
    for url, options in [("tls://127.0.0.1", {}), ("nats://127.0.0.1", {"tls": ssl.create_default_context()})]:
        with pytest.raises(ConfigurationError, match=r"nats-py>=2\.17"):
            Nats(url, **options)


def test_certificates_that_would_go_unused_are_warned_of(caplog):
    RabbitMQ("amqps://127.0.0.1?cafile=ca.pem")
    Kafka("127.0.0.1:1", {"ssl.ca.location": "ca.pem", "security.protocol": "ssl"})
    assert caplog.messages == []
    RabbitMQ("amqp://127.0.0.1?cafile=ca.pem")
    RabbitMQ("amqp://127.0.0.1", certfile="me.pem")
    Kafka("127.0.0.1:1", {"ssl.ca.location": "ca.pem"})
    assert ["clear text" in line for line in caplog.messages] == [True] * 3
