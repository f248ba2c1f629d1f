"""A message, and a handler that notes it, for the tests of limits, priorities, pauses and schedules."""

from dataclasses import dataclass
from datetime import timedelta

from relayer_sagas import Envelope, message
from relayer_sagas.app.wiring import wiring_of
from relayer_sagas.operations.api import BlockingOperations

SECOND, MINUTE, HOUR, DAY = (timedelta(seconds=each) for each in (1, 60, 3600, 86_400))


@message("calls.make")
@dataclass
class Call:
    name: str = "call"


@message("calls.forward")
@dataclass
class Forward:
    name: str
    priority: int | None = None


def calls(*names):
    return [Call(str(name)) for name in names]


def forward(message: Forward, ctx):
    ctx.send(Call(message.name), priority=message.priority)


class Provider:
    """Builds the consumer `calls`. `started` has each call's name, and `act(call, ctx)` runs then."""

    def __init__(self, app, configure=lambda consumer: consumer, act=None, *, transaction=True):
        self.started = []

        def handle(call: Call, ctx):
            self.started.append(call.name)
            if act:
                act(call, ctx)

        self.pipeline = configure(app.consumer("calls").handler(handle, transaction=transaction)).build()
        app.consumer("forwards").handler(forward).build()

    def deliver(self, name, **fields):
        return self.pipeline.deliver(Envelope.of(Call(name), **fields))


def provider(app, *args, **options):
    made = Provider(app, *args, **options)
    app.create_tables()
    return made


def operate(app, method, *args, **options):
    """Call a method of `Operations`, for either kind of application."""
    act = getattr(BlockingOperations(app.real), method)
    if not wiring_of(app.real).environment.runtime.is_async:
        return act(*args, **options)
    from relayer_sagas.asyncio.runtime import bridge

    return app._loop.call(bridge, act, *args, **options)


def attempts(app):
    return set(app.scalars("SELECT attempts FROM relayer_outbox"))
