"""An application's parts, and binding a consumer's spec to them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from relayer_sagas.app.spec import ConsumerSpec
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.base.runtime import name_of
from relayer_sagas.delivery.consumer import Binding, Consumer
from relayer_sagas.delivery.environment import Environment
from relayer_sagas.delivery.gate import Gate
from relayer_sagas.delivery.handlers import Handler
from relayer_sagas.delivery.registry import Registry, Service
from relayer_sagas.delivery.runner import Runner
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.dispatcher import FlowDispatcher
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.steps import METHOD_ACTIONS, type_of
from relayer_sagas.sagas import checks, notices
from relayer_sagas.sagas.catalog import SagaCatalog, Served
from relayer_sagas.sagas.compensation import Compensator
from relayer_sagas.sagas.dispatcher import BaseDispatcher, SagaDispatcher
from relayer_sagas.sagas.hook import HookRepository
from relayer_sagas.sagas.repository import StateRepository
from relayer_sagas.sagas.stores import StateStores
from relayer_sagas.storage.database import Database
from relayer_sagas.storage.records import Purpose

if TYPE_CHECKING:
    from relayer_sagas.schedules.schedule import Schedule
    from relayer_sagas.schedules.scheduler import Scheduler


@dataclass(frozen=True, eq=False)
class Wiring:
    environment: Environment
    registry: Registry
    catalog: SagaCatalog
    adapt: Callable[[ConsumerSpec], ConsumerSpec]  # how the test kit changes each spec that is bound here
    specs: list[ConsumerSpec] = field(default_factory=list)  # as they were given

    @classmethod
    def of(
        cls,
        environment: Environment,
        stores: StateStores,
        adapt: Callable[[ConsumerSpec], ConsumerSpec] = lambda spec: spec,
    ) -> "Wiring":
        return cls(environment, Registry(environment), SagaCatalog(environment, stores), adapt)

    @property
    def database(self) -> Database:
        return self.environment.database

    @property
    def scheduler(self) -> "Scheduler":
        """Made at the first schedule, so that an application with none pays nothing for them."""
        from relayer_sagas.schedules.scheduler import Scheduler

        if not isinstance(self.registry.scheduler, Scheduler):
            self.registry.scheduler = Scheduler(self.environment)
        return self.registry.scheduler

    @property
    def schedules(self) -> "Mapping[str, Schedule]":
        return self.scheduler.schedules if self.registry.scheduler else {}

    def __registry__(self) -> Registry:
        return self.registry

    def __catalog__(self) -> SagaCatalog:
        return self.catalog


class HasWiring:
    """The base of an application. Its wiring is all of its state, and the test kit swaps it for another."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring

    def __registry__(self) -> Registry:
        return self._wiring.registry

    def __catalog__(self) -> SagaCatalog:
        return self._wiring.catalog


def wiring_of(app: HasWiring) -> Wiring:
    """For the library's own code. It is no attribute, since an application's attributes are public."""
    return app._wiring  # noqa: SLF001


def rewire(app: HasWiring, wiring: Wiring) -> None:
    app._wiring = wiring  # noqa: SLF001


def bind(given: ConsumerSpec, wiring: Wiring, *, is_checked: bool = False) -> None:
    """Register a consumer. Nothing is registered unless everything is in order, or `is_checked` by an earlier bind."""
    spec, registry, catalog, router = wiring.adapt(given), wiring.registry, wiring.catalog, wiring.environment.router
    if spec.name in registry.processors:
        raise ConfigurationError(f"There is already a consumer named {spec.name!r}. Give this one another name.")
    if wiring.database.is_autocommit:
        raise ConfigurationError(
            "The engine is in autocommit mode, so a delivery could not roll back. Remove isolation_level='AUTOCOMMIT'."
        )
    consumer = Consumer(spec.name, wiring.environment, spec.settings)
    sagas = _bind_parts(consumer, spec, catalog)
    repositories: list[StateRepository] = [*sagas, *_bind_saga_hooks(consumer, spec, catalog)]
    consumer.first_stateful = next(iter(repositories), None)
    stores = [each.store for each in repositories]
    if not is_checked:
        checks.check_sagas(catalog, spec.name, [each.definition for each in sagas], spec.keeps_history)
        checks.check_stores(catalog, stores)
    consumer.gate = _gate(spec, wiring.environment)
    runner = Runner(consumer)
    services = _sources(registry, runner, given.sources)
    router.learn(
        *(each.kind for each in consumer.bindings.values() if not each.read), *([notices.CHILD_ENDED] if sagas else [])
    )

    wiring.specs.append(given)
    registry.consumers[spec.name] = consumer
    if consumer.gate:
        wiring.database.dialect.lane_rules[spec.name] = consumer.gate.rule
    registry.add(runner, services if spec.sources else ())
    for store in stores:
        catalog.add_store(spec.name, store)
    for saga in sagas:
        catalog.add_saga(saga.store, Served(spec.name, spec.keeps_history, saga.definition))
    for binding in consumer.bindings.values():
        if not (spec.sources or binding.is_internal):
            router.subscribe(binding.kind, consumer)


def _gate(spec: ConsumerSpec, environment: Environment) -> Gate | None:
    steps = [step for part in spec.parts if isinstance(part, FlowDefinition) for step in part.order if step.limits]
    limits, is_fair = [*spec.settings.limits, *(each for step in steps for each in step.limits)], spec.settings.is_fair
    if not (limits or is_fair):
        return None
    types = {type_of(step.name, action): step.name for step in steps for action in METHOD_ACTIONS}
    return Gate(
        spec.name,
        limits,
        types,
        environment.database,
        environment.signals,
        is_fair=is_fair,
        time_limit=spec.settings.time_limit,
    )


def _bind_parts(consumer: Consumer, spec: ConsumerSpec, catalog: SagaCatalog) -> list[BaseDispatcher]:
    sagas: list[BaseDispatcher] = []
    for part in spec.parts:
        if isinstance(part, Handler):
            _bind_handler(consumer, part)
            continue
        is_kept = spec.keeps_history
        saga = (
            FlowDispatcher(part, catalog, is_kept)
            if isinstance(part, FlowDefinition)
            else SagaDispatcher(part, catalog, is_kept)
        )
        sagas.append(saga)
        for binding in _bindings(consumer, part.types):
            _keep_state(consumer, binding, saga)
            binding.dispatchers.append(saga)
            binding.saga, binding.reject = saga, saga.reject
            binding.is_internal = binding.kind is notices.CHILD_ENDED
    if sagas:
        _bind_own_rows(consumer, sagas)
    return sagas


def _bind_own_rows(consumer: Consumer, sagas: Sequence[BaseDispatcher]) -> None:
    """What the sagas of one state send to themselves, and what their children's ends send them."""
    flow = next((each for each in sagas if isinstance(each, FlowDispatcher)), None)
    parent, closer = flow or next((each for each in sagas if each.hears_children), sagas[0]), sagas[0].compensator
    bindings = [
        Binding(Compensator.kind, [], [closer], closer, closer, is_internal=True, is_reported=False),
        Binding(notices.NOTICE, [], [parent], parent, parent, is_internal=True, read=notices.message_for),
    ]
    consumer.follow_ups = {Purpose.COMPENSATION: closer.skip, Purpose.NOTICE: parent.after_failed_notice}
    if flow:
        bindings += flow.bindings()
        consumer.follow_ups[Purpose.STEP] = flow.after_failed_step
    for binding in bindings:
        if binding.read and binding.kind.name in consumer.bindings:
            raise ConfigurationError(
                f"{binding.kind.name!r} is the name of a message, and of a row of the library's own. "
                "Rename the message, or give the step another name=."
            )
        consumer.bindings[binding.kind.name] = binding


def _bind_handler(consumer: Consumer, handler: Handler) -> None:
    if notices.CHILD_ENDED in handler.types:
        raise ConfigurationError(
            f"{name_of(handler.function)} would never get a ChildEnded. List it in the parent Saga."
        )
    for binding in _bindings(consumer, handler.types):
        if handler.is_outside and binding.dispatchers:
            raise ConfigurationError(
                f"{name_of(handler.function)} has transaction=False, so it cannot run after another handler or saga "
                f"of {binding.kind.name!r}. Register it first, or in a consumer of its own."
            )
        (binding.outside if handler.is_outside else binding.dispatchers).append(handler)


def _bind_saga_hooks(consumer: Consumer, spec: ConsumerSpec, catalog: SagaCatalog) -> list[HookRepository]:
    repositories = [HookRepository(hook, catalog, spec.keeps_history) for hook in spec.saga_hooks]
    for repository in repositories:
        # A type of the hook's that nothing here handles is never delivered.
        for binding in filter(None, (consumer.bindings.get(kind.name) for kind in repository.hook.types)):
            _keep_state(consumer, binding, repository)
            if binding.outside:
                raise ConfigurationError("A SagaHook loads its document in a transaction. Remove transaction=False.")
    return repositories


def _bindings(consumer: Consumer, kinds: Iterable[MessageType]) -> list[Binding]:
    bindings = []
    for kind in kinds:
        binding = consumer.bindings.setdefault(kind.name, Binding(kind))
        if binding.kind is not kind:
            consumer.environment.router.learn(kind, binding.kind)  # raises, naming both
        bindings.append(binding)
    return bindings


def _keep_state(consumer: Consumer, binding: Binding, repository: StateRepository) -> None:
    if binding.stateful is not None:
        raise ConfigurationError(
            f"The consumer {consumer.name!r} has two sagas for {binding.kind.name!r}. "
            "Leave it to one of them, or give each a consumer of its own."
        )
    binding.stateful = repository


def _sources(registry: Registry, runner: Runner, queues: Sequence[object]) -> list[Service]:
    if not queues:
        return []
    from relayer_sagas.transports.sources import source_service

    return [source_service(registry, runner, queue) for queue in queues]
