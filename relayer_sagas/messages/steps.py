"""The rows that a flow sends to itself. They have no class of the application's: their type says all."""

from dataclasses import dataclass
from typing import Literal, get_args

from relayer_sagas.messages.declare import MessageType

StepAction = Literal["step", "undo", "timeout", "within", "sleep", "when"]
STEP_ACTIONS: tuple[StepAction, ...] = get_args(StepAction)
METHOD_ACTIONS: tuple[StepAction, ...] = ("step", "timeout", "undo")


@dataclass(frozen=True)
class FlowStep:
    """What middleware and history see as the message, where a flow's delivery has none.

    `action` is "step", "undo" or "timeout" for the method that runs. No method runs for "within", when the wait for a
    message has run out; for "sleep", the end of `after=`; or for "when", a condition that raised and is asked again.
    """

    name: str
    action: StepAction = "step"


def type_of(name: str, action: StepAction = "step") -> str:
    return f"{action}:{name}"


def kind_of(step: FlowStep) -> MessageType:
    return MessageType(type_of(step.name, step.action), 1, FlowStep, ())


def step_in(type: str) -> FlowStep | None:
    """For a type that no message has."""
    action, _, name = type.partition(":")
    return FlowStep(name, action) if name and action in STEP_ACTIONS else None
