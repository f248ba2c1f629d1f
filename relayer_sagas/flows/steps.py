"""Reading a flow's class for its steps, and refusing what could not run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, get_type_hints

from relayer_sagas.base.durations import seconds
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.runtime import Runtime, is_async_function, name_of
from relayer_sagas.delivery.handlers import require_arguments
from relayer_sagas.delivery.limits import Limit, concurrency_limit, rate_limit
from relayer_sagas.flows.declaration import DeclaredStep, attachments_of, redefined_in
from relayer_sagas.messages.declare import MessageType, message_types
from relayer_sagas.sagas.notices import CHILD_ENDED

_LONGEST_NAME = 100
_RESERVED = ("load", "create", "on_missing", "on_late", "on_rejected")

Declared = DeclaredStep[Any, Any, Any]


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    index: int
    methods: dict[str, str]  # the flow's attribute for "step", and for "undo" and "timeout" if it has them
    is_outside: bool
    is_parallel: bool
    awaits: tuple[MessageType, ...]
    within: float | None
    after: float | None
    when: Callable[[Any], object] | None
    delays: tuple[float, ...] | None
    limits: tuple[Limit, ...]

    @property
    def runs_on_receipt(self) -> bool:
        """Whether it runs in the delivery of the message that it awaits, and not in a later one of its own."""
        return bool(self.awaits) and not (self.is_outside or self.limits)


def steps_of(flow: object, state: object, runtime: Runtime) -> list[Step]:
    """A base class's come first. One that a subclass overrides keeps its place."""
    title = type(flow).__name__
    declared: dict[str, Declared] = {}
    attached: dict[tuple[str, str], tuple[type, str]] = {}
    for cls, attribute, member in _members(flow):
        if isinstance(member, DeclaredStep):
            declared[attribute] = member
        for role, target in attachments_of(member):
            earlier = attached.get((target.attribute, role))
            if earlier and earlier[0] is cls:
                raise ConfigurationError(
                    f"{title}.{target.attribute} has two {role} methods, {earlier[1]} and {attribute}. Keep one."
                )
            attached[target.attribute, role] = cls, attribute
    if not declared:
        raise ConfigurationError(f"{title} has no steps. Mark its methods with @step.")
    for (target_name, role), (_, attribute) in attached.items():
        if target_name not in declared:
            raise ConfigurationError(f"{title}.{attribute} is the {role} of a step that {title} does not have.")
    steps: dict[str, Step] = {}
    for attribute, each in declared.items():
        methods = {"step": attribute} | {role: name for (of, role), (_, name) in attached.items() if of == attribute}
        step = _read(f"{title}.{attribute}", each, len(steps), methods)
        if other := steps.get(step.name):
            raise ConfigurationError(
                f"{title} has two steps named {step.name!r}: {other.methods['step']} and {attribute}. "
                "Give one of them another name=."
            )
        _check_methods(flow, state, step, runtime)
        steps[step.name] = step
    return list(steps.values())


def _members(flow: object) -> Iterator[tuple[type, str, object]]:
    for cls in reversed(type(flow).__mro__):
        if name := redefined_in(vars(cls)):
            raise ConfigurationError(
                f"{cls.__name__} defines {name} twice, so the first, a step or an undo, is lost. Rename one of them."
            )
        for attribute, member in vars(cls).items():
            is_wrapper = inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
            if is_wrapper and _is_step(inspect.unwrap(member, stop=_is_step)):
                raise ConfigurationError(f"Put @step first, above the other decorators of {cls.__name__}.{attribute}.")
            yield cls, attribute, member


def _is_step(member: object) -> bool:
    return isinstance(member, DeclaredStep)


def _read(title: str, declared: Declared, index: int, methods: dict[str, str]) -> Step:
    options = declared.options
    name = methods["step"] if options.name is None else options.name
    if methods["step"] in _RESERVED:
        raise ConfigurationError(f"{title} is one of a flow's own methods. Rename it, and write @step(name={name!r}).")
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ConfigurationError(f"The name of {title} must be 1 to {_LONGEST_NAME} printable characters.")
    for flag in ("transaction", "parallel"):
        if not isinstance(value := getattr(options, flag), bool):
            raise ConfigurationError(f"{flag}= of {title} must be True or False, not {value!r}.")
    if options.within is not None and options.on is None:
        raise ConfigurationError(
            f"{title} has within= but no on=. Name the message that it waits for. To sleep, use after=; "
            "to limit how long it runs, the consumer's .time_limit()."
        )
    if "timeout" in methods and options.within is None:
        raise ConfigurationError(f"{title} has a timeout method, which would never run. Give the step on= and within=.")
    awaits = () if options.on is None else message_types(options.on)
    if CHILD_ENDED in awaits:
        raise ConfigurationError(
            f"{title} cannot wait for ChildEnded. A step that starts children ends when they have."
        )
    if options.when is not None:
        require_arguments(options.when, "state")
        if is_async_function(options.when):
            raise ConfigurationError(f"when= of {title} must not be async: it only looks at the state.")
    if not isinstance(options.retry, tuple | None):
        raise ConfigurationError(f"retry= of {title} must be a list of timedeltas, not {options.retry!r}.")
    limits = (
        [] if options.concurrency_limit is None else [concurrency_limit(options.concurrency_limit, None, title, name)]
    )
    if (rate := options.rate_limit) is not None:
        if not (isinstance(rate, tuple | list) and len(rate) == 2):
            raise ConfigurationError(
                f"rate_limit= of {title} is a pair, as in (100, timedelta(seconds=1)), not {rate!r}."
            )
        limits.append(rate_limit(*rate, None, title, name))
    return Step(
        str.__str__(name),
        index,
        methods,
        is_outside=not options.transaction,
        is_parallel=options.parallel,
        awaits=awaits,
        within=None if options.within is None else seconds(options.within, f"within= of {title}"),
        after=None if options.after is None else seconds(options.after, f"after= of {title}"),
        when=options.when,
        limits=tuple(limits),
        delays=None if options.retry is None else tuple(seconds(each, f"A delay of {title}") for each in options.retry),
    )


def _check_methods(flow: object, state: object, step: Step, runtime: Runtime) -> None:
    for role, attribute in step.methods.items():
        method, awaits = getattr(flow, attribute), step.awaits if role == "step" else ()
        if is_async_function(method) and not runtime.is_async:
            raise ConfigurationError(
                f"{name_of(method)} is async, but {type(flow).__name__} is a blocking Flow. "
                "Make it a plain function, or use AsyncFlow with AsyncRelayer."
            )
        try:
            signature = require_arguments(method, "state", *(["message"] if awaits else []), "ctx")
        except ConfigurationError as error:
            hint = " A step is given a message only if it has on=." if role == "step" and not awaits else ""
            raise ConfigurationError(f"{error}{hint}") from None
        given: list[list[Any]] = [[state], [kind.cls for kind in awaits]]
        for parameter, classes in zip(signature.parameters.values(), given, strict=False):
            _check_annotation(method, parameter, classes)


def _check_annotation(method: Any, parameter: inspect.Parameter, classes: list[Any]) -> None:
    """A type checker cannot hold a decorated method to its class's parameters."""
    misfits = []
    with suppress(NameError, AttributeError, SyntaxError, TypeError):  # it may be meant for type checkers alone
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        annotation = get_type_hints(holder, getattr(inspect.unwrap(method), "__globals__", {}))["it"]
        if annotation not in (parameter.empty, Any):
            misfits = [cls for cls in classes if not issubclass(cls, annotation)]
    if misfits:
        raise ConfigurationError(
            f"{name_of(method)} is given a {misfits[0].__name__} as {parameter.name}, which is annotated as "
            f"{getattr(annotation, '__name__', annotation)}. Correct the annotation, or the flow's declaration."
        )
