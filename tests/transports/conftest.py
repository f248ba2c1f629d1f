"""Brokers for tests: the one an environment variable names, else a container, else a skip."""

import asyncio
import contextlib
import inspect
import os

import pytest

from tests.transports.apps import Driver
from tests.transports.kafka_cluster import BuiltInCluster
from tests.transports.rigs import KafkaRig, NatsRig, RabbitRig
from tests.transports.servers import rabbitmq_server


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run this folder's `async def` tests, each on a loop of its own."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    asyncio.run(asyncio.wait_for(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names}), 90))
    return True


@contextlib.contextmanager
def _server(variable, make_container, url_of):
    if url := os.environ.get(variable):
        yield url
        return
    with contextlib.ExitStack() as stack:
        try:
            container = stack.enter_context(make_container())
        except Exception as error:
            pytest.skip(f"Set {variable}, or run Docker. Starting a container failed: {type(error).__name__}")
        yield url_of(container)


@pytest.fixture(scope="session")
def rabbitmq_url():
    def container():
        from testcontainers.community.rabbitmq import RabbitMqContainer

        return RabbitMqContainer("rabbitmq:4")

    def url_of(started):
        return f"amqp://guest:guest@{started.get_container_host_ip()}:{started.get_exposed_port(5672)}/"

    if binaries := os.environ.get("RELAYER_TEST_RABBITMQ_BIN"):
        with rabbitmq_server(binaries) as server:
            yield server.url
    else:
        with _server("RELAYER_TEST_RABBITMQ_URL", container, url_of) as url:
            yield url


@pytest.fixture(scope="session")
def nats_url():
    def container():
        from testcontainers.community.nats import NatsContainer

        return NatsContainer("nats:2").with_command("-js")

    with _server("RELAYER_TEST_NATS_URL", container, lambda started: started.nats_uri()) as url:
        yield url


@pytest.fixture
def rabbitmq(rabbitmq_url):
    with RabbitRig(rabbitmq_url) as rig:
        yield rig


@pytest.fixture
def nats(nats_url):
    with NatsRig(nats_url) as rig:
        yield rig


@pytest.fixture
def own_kafka():
    """librdkafka's built-in cluster, which a test may stop."""
    with BuiltInCluster() as cluster, KafkaRig(cluster.servers, cluster) as rig:
        yield rig


@pytest.fixture
def kafka(request):
    """The cluster that RELAYER_TEST_KAFKA_SERVERS names, else the built-in one."""
    if servers := os.environ.get("RELAYER_TEST_KAFKA_SERVERS"):
        with KafkaRig(servers) as rig:
            yield rig
    else:
        yield request.getfixturevalue("own_kafka")


@pytest.fixture(params=["rabbitmq", "nats", "kafka"])
def rig(request):
    """Each broker in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["rabbitmq", "nats", "own_kafka"])
def fragile_rig(request):
    """Each broker in turn, for tests that call `outage`."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sync", "async"])
def drive(request, url):
    """Each kind of application on each database."""
    with contextlib.closing(Driver(url, request.param == "async")) as driver:
        yield driver


@pytest.fixture(params=["sync", "async"])
def drive_server(request, server_url):
    with contextlib.closing(Driver(server_url, request.param == "async")) as driver:
        yield driver
