"""Base factories for factory-boy, which comes with the 'testing' extra."""

from typing import Any, TypeVar

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.testing.errors import HarnessError

try:
    from factory.base import Factory
except ImportError as error:
    raise ConfigurationError(
        "The factories need factory-boy: install this package with its 'testing' extra, or run: pip install factory-boy"
    ) from error

__all__ = ["EnvelopeFactory", "SagaStateFactory"]

State = TypeVar("State")

_STORAGE_OPTIONS = ("harness", "key", "tenant", "history", "timeouts", "step")


class EnvelopeFactory(Factory[Envelope]):
    """Wraps `message`, which a subclass may declare as a `SubFactory`. Other arguments are the envelope's fields."""

    class Meta:
        model = Envelope

    @classmethod
    def _build(cls, model_class: type[Envelope], *args: Any, **fields: Any) -> Envelope:
        if "message" not in fields:
            raise HarnessError(f"{cls.__name__} needs message=, as an argument or as a declaration.")
        return model_class.of(**fields)

    @classmethod
    def _create(cls, model_class: type[Envelope], *args: Any, **fields: Any) -> Envelope:
        return cls._build(model_class, **fields)


class SagaStateFactory(Factory[State]):
    """Calling a subclass with `harness=` stores a saga in mid-flight; `build()` only makes the state.

    `key`, `tenant`, `history`, `timeouts` and `step` go to `Harness.given`, unless the state has a field of that name.
    """

    class Meta:
        abstract = True

    @classmethod
    def _build(cls, model_class: type[State], *args: Any, **fields: Any) -> State:
        _take_options(model_class, fields)
        return model_class(*args, **fields)

    @classmethod
    def _create(cls, model_class: type[State], *args: Any, **fields: Any) -> State:
        options = _take_options(model_class, fields)
        if (harness := options.pop("harness", None)) is None:
            raise HarnessError(f"Pass harness= to store the saga, or call {cls.__name__}.build() for the state alone.")
        stored: State = harness.given(model_class(*args, **fields), **options)
        return stored


def _take_options(model: type, fields: dict[str, Any]) -> dict[str, Any]:
    own = {*dir(model), *getattr(model, "model_fields", ())}
    return {name: fields.pop(name) for name in _STORAGE_OPTIONS if name in fields and name not in own}
