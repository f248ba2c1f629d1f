"""How a test names a flow's step: by its method, as in `Booking.flight`, or as a `FlowStep`."""

from collections.abc import Iterator
from inspect import isroutine

from relayer_sagas.flows.declaration import DeclaredStep
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.steps import Step
from relayer_sagas.messages.steps import STEP_ACTIONS, FlowStep
from relayer_sagas.sagas.catalog import SagaCatalog
from relayer_sagas.testing.errors import HarnessError


def is_step(given: object) -> bool:
    return isinstance(given, FlowStep | DeclaredStep) or isroutine(given)


def find_step(catalog: SagaCatalog, given: object) -> list[tuple[FlowDefinition, Step, FlowStep]]:
    """In each flow that has it."""
    flows = [each for store in catalog.stores.values() for each in catalog.definitions_of(store)]
    found = [each for flow in flows if isinstance(flow, FlowDefinition) for each in _matches(flow, given)]
    if not found:
        known = ", ".join(name for flow in flows for name in flow.steps) or "none"
        raise HarnessError(f"{getattr(given, '__qualname__', given)} is no step of this application. It has: {known}.")
    return found


def _matches(flow: FlowDefinition, given: object) -> Iterator[tuple[FlowDefinition, Step, FlowStep]]:
    for step in flow.order:
        for action in STEP_ACTIONS:
            if given == (named := FlowStep(step.name, action)) or flow.is_method(given, step, action):
                yield flow, step, named
