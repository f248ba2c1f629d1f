"""Failures that a test asks for, struck at the last moment before a delivery commits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from relayer_sagas.delivery.context import BaseContext, delivery_of
from relayer_sagas.delivery.effects import AfterWrite
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.steps import FlowStep, type_of
from relayer_sagas.testing.errors import HarnessError


@dataclass
class _Fault:
    targets: Sequence[MessageType | FlowStep]
    consumer: str | None
    error: Callable[[], BaseException]
    times: int


class Faults:
    """It is a middleware."""

    def __init__(self) -> None:
        self._faults: list[_Fault] = []
        self._struck: list[BaseException] = []

    def add(
        self,
        targets: Sequence[MessageType | FlowStep],
        consumer: str | None,
        error: Callable[[], BaseException],
        times: int,
    ) -> None:
        self._faults.append(_Fault(targets, consumer, error, times))

    @property
    def are_waiting(self) -> bool:
        return bool(self._faults)

    def made(self, error: BaseException) -> bool:
        return any(error is each for each in self._struck)

    def require_all_struck(self) -> None:
        """A test whose fault never struck proves nothing."""
        for fault in self._faults:
            names = " or ".join(
                type_of(each.name, each.action) if isinstance(each, FlowStep) else each.cls.__name__
                for each in fault.targets
            )
            raise HarnessError(
                f"A fault for {names} was still waiting to strike {fault.times} more time(s) when the test ended. "
                "Ask for it before the message is sent, and advance the clock to reach retries."
            )

    def __call__(self, message: object, ctx: BaseContext, call_next: Callable[[], Any]) -> Any:
        delivery = delivery_of(ctx)
        for fault in self._faults:
            if fault.consumer in (None, delivery.row.consumer) and any(_is(message, each) for each in fault.targets):
                delivery.add([AfterWrite(partial(self._strike, fault))])
                break
        return call_next()

    def _strike(self, fault: _Fault) -> None:
        fault.times -= 1
        self._faults = [each for each in self._faults if each.times > 0]
        self._struck.append(fault.error())
        raise self._struck[-1]


def _is(message: object, target: MessageType | FlowStep) -> bool:
    return target == message if isinstance(target, FlowStep) else type(message) is target.cls
