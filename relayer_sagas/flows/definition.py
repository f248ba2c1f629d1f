"""Reading a subclass of `Flow` or `AsyncFlow` as a definition."""

from collections.abc import Iterator
from typing import Any

from relayer_sagas.base.errors import ConfigurationError, DeliveryError
from relayer_sagas.base.runtime import Runtime, name_of
from relayer_sagas.flows.flow import Flow
from relayer_sagas.flows.steps import Step, steps_of
from relayer_sagas.sagas.definition import Method
from relayer_sagas.sagas.diagrams.outline import Outline, OutlinedStep
from relayer_sagas.sagas.notices import CHILD_ENDED
from relayer_sagas.sagas.state import HasStep
from relayer_sagas.sagas.stores import is_document
from relayer_sagas.sagas.subclasses import ClassDefinition


class FlowDefinition(ClassDefinition):
    undoes = False  # no message of its is undone, only its steps

    def __init__(self, flow: Any, runtime: Runtime) -> None:
        if isinstance(flow, Flow) == runtime.is_async:
            wanted = "AsyncFlow for an AsyncRelayer" if runtime.is_async else "Flow, or use AsyncRelayer for async code"
            raise ConfigurationError(f"{type(flow).__name__} does not suit this application. Derive it from {wanted}.")
        super().__init__(flow, runtime)
        if not (is_document(self.state) or (isinstance(self.state, type) and issubclass(self.state, HasStep))):
            name = getattr(self.state, "__name__", self.state)
            bases = "FlowModel, table=True" if hasattr(self.state, "__sqlmodel_relationships__") else "FlowState, Base"
            raise ConfigurationError(
                f"{name} has no saga_step, so it cannot be the state of the flow {self.name}. Declare it as "
                f"'class {name}({bases})', and add that column to its table."
            )
        if CHILD_ENDED in self.types:
            raise ConfigurationError(
                f"{self.name} cannot list ChildEnded. A step that starts children ends when they have."
            )
        self.order = steps_of(flow, self.state, runtime)
        self.named = {step.name: step for step in self.order}
        self.steps = {step.name: "undo" in step.methods for step in self.order}
        self.starts = {kind.name for kind in self.types}
        self.types = tuple(dict.fromkeys([*self.types, *(kind for step in self.order for kind in step.awaits)]))

    @property
    def diagram(self) -> Outline:
        def outlined(step: Step) -> OutlinedStep:
            rejects = step.within is not None and "timeout" not in step.methods
            awaits = tuple(kind.name for kind in step.awaits)
            return OutlinedStep(step.name, awaits, step.when is not None, rejects, self.steps[step.name])

        return Outline(tuple(sorted(self.starts)), tuple(tuple(map(outlined, group)) for group in self.groups_from(0)))

    def is_method(self, given: object, step: Step, role: str) -> bool:
        """On the flow or on its class."""
        attribute = step.methods.get(role)
        return attribute is not None and given in (getattr(self._saga, attribute), getattr(type(self._saga), attribute))

    def method(self, step: Step, role: str) -> Method | None:
        return getattr(self._saga, step.methods[role]) if role in step.methods else None

    def awaiting(self, type: str) -> list[Step]:
        return [step for step in self.order if any(kind.name == type for kind in step.awaits)]

    def groups_from(self, index: int) -> Iterator[list[Step]]:
        """The steps that run side by side, or else each alone."""
        group: list[Step] = []
        for step in self.order[index:]:
            if group and not (step.is_parallel and group[-1].is_parallel):
                yield group
                group = []
            group.append(step)
        if group:
            yield group

    def name_of_step(self, given: object) -> str:
        """Of a step's method, or of its stored name."""
        for step in self.order:
            if given == step.name or self.is_method(given, step, "step"):
                return step.name
        raise DeliveryError(
            f"ctx.goto() takes a step of {self.name}, such as self.{self.order[0].methods['step']}, "
            f"not {name_of(given) if callable(given) else repr(given)}."
        )
