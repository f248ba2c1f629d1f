"""Reading a subclass of `Saga` or `AsyncSaga` as a definition."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar, get_args, get_origin

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.runtime import Runtime
from relayer_sagas.delivery.handlers import require_arguments
from relayer_sagas.delivery.hooks import require_sync
from relayer_sagas.messages.declare import message_types
from relayer_sagas.sagas.definition import Method
from relayer_sagas.sagas.saga import BaseSaga, Saga

_ARGUMENTS = {
    **dict.fromkeys(("load", "create", "on_missing"), ("message", "ctx")),
    "on_late": ("state", "message", "ctx"),
    "on_rejected": ("state", "ctx"),
}


class ClassDefinition:
    """What sagas and flows share. Methods are looked up at each use, so that a test may patch them after `build()`."""

    steps: Mapping[str, bool] = {}

    def __init__(self, saga: Any, runtime: Runtime) -> None:
        for method, arguments in _ARGUMENTS.items():
            _check_method(getattr(saga, method), arguments, runtime)
        self.name = type(saga).__name__
        self.state, messages = parameters_of(saga)
        self.types = message_types(messages)
        self._saga = saga

    @property
    def load(self) -> Method | None:
        return self._written("load")

    @property
    def create(self) -> Method:
        return self._saga.create  # type: ignore[no-any-return]

    @property
    def on_missing(self) -> Method:
        return self._saga.on_missing  # type: ignore[no-any-return]

    @property
    def on_late(self) -> Method:
        return self._saga.on_late  # type: ignore[no-any-return]

    @property
    def expects_late(self) -> bool:
        return overrides(self._saga, "on_late")

    @property
    def on_rejected(self) -> tuple[Hashable, Method] | None:
        method = self._written("on_rejected")
        return (type(self._saga).on_rejected, method) if method else None

    @property
    def diagram(self) -> object:
        return getattr(self._saga, "diagram", None)

    def _written(self, name: str) -> Method | None:
        return getattr(self._saga, name) if overrides(self._saga, name) else None


class SubclassDefinition(ClassDefinition):
    def __init__(self, saga: Any, runtime: Runtime) -> None:
        _check(saga, runtime)
        super().__init__(saga, runtime)

    @property
    def transition(self) -> Method:
        return self._saga.transition  # type: ignore[no-any-return]

    @property
    def compensate(self) -> Method:
        return self._saga.compensate  # type: ignore[no-any-return]

    @property
    def undoes(self) -> bool:
        return overrides(self._saga, "compensate")


def _check(saga: Any, runtime: Runtime) -> None:
    if isinstance(saga, type) and issubclass(saga, BaseSaga):
        raise ConfigurationError(f".saga() takes an instance. Write .saga({saga.__name__}()).")
    if not isinstance(saga, BaseSaga):
        raise ConfigurationError(f".saga() takes an instance of a Saga subclass or of a Flow, not {saga!r}.")
    if isinstance(saga, Saga) == runtime.is_async:
        wanted = "AsyncSaga for an AsyncRelayer" if runtime.is_async else "Saga, or use AsyncRelayer for async code"
        raise ConfigurationError(f"{type(saga).__name__} does not suit this application. Derive it from {wanted}.")
    for method in ("transition", "compensate"):
        _check_method(getattr(saga, method), ("state", "message", "ctx"), runtime)


def _check_method(method: Method, arguments: tuple[str, ...], runtime: Runtime) -> None:
    require_sync(runtime, method)
    require_arguments(method, *arguments)


def overrides(saga: object, method: str) -> bool:
    """Whether the application wrote this method, rather than leaving the library's default."""
    owner = next(cls for cls in type(saga).__mro__ if method in vars(cls))
    modules = (owner.__module__, getattr(getattr(saga, method), "__module__", None) or "")
    return not all(module.startswith("relayer_sagas.") for module in modules)


def parameters_of(saga: object) -> tuple[Any, Any]:
    """The state and the messages that its class names, through any generic classes in between."""
    found = _resolve(type(saga), get_args(getattr(saga, "__orig_class__", None)))
    if found is None or any(isinstance(each, TypeVar) for each in found):
        name = type(saga).__name__
        raise ConfigurationError(f"{name} must name its state and messages, as in 'class {name}(Saga[Order, Placed])'.")
    return found


def _resolve(cls: type, arguments: tuple[Any, ...]) -> tuple[Any, Any] | None:
    if cls is BaseSaga:
        return (arguments[0], arguments[1]) if arguments else None
    given = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
    for base in cls.__dict__.get("__orig_bases__", cls.__bases__):
        origin = get_origin(base) or base
        if isinstance(origin, type) and issubclass(origin, BaseSaga):
            if variables := getattr(base, "__parameters__", ()) if get_origin(base) else ():
                base = base[tuple(given.get(variable, variable) for variable in variables)]
            if found := _resolve(origin, get_args(base)):
                return found
    return None
