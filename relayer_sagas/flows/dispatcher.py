"""Handing a flow its messages, and the rows that it sent to itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from relayer_sagas.base.errors import DeliveryError, UnknownMessageError
from relayer_sagas.base.interruptions import ClaimLost, Duplicate, Early, Obsolete
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.delivery import telemetry
from relayer_sagas.delivery.consumer import Binding, unknown_step
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.delivery.dispatch import ensure_admitted
from relayer_sagas.delivery.effects import Effect
from relayer_sagas.delivery.failure.policy import Verdict
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.flows.advance import Advance
from relayer_sagas.flows.copies import copy_of
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.position import Mark, Position, StepCursor
from relayer_sagas.flows.steps import Step
from relayer_sagas.messages.envelope import new_id
from relayer_sagas.messages.steps import METHOD_ACTIONS, STEP_ACTIONS, FlowStep, kind_of, step_in
from relayer_sagas.sagas.call import Ending, SagaCall
from relayer_sagas.sagas.compensation import UndoCursor
from relayer_sagas.sagas.definition import Method
from relayer_sagas.sagas.dispatcher import BaseDispatcher
from relayer_sagas.sagas.notices import Notice
from relayer_sagas.sagas.records import Role
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.queue import outbox
from relayer_sagas.storage.records import Link, QueuedMessage
from relayer_sagas.storage.state import progress

_UNSEEN = (
    "The state was not found for a step with transaction=False, which loads it in a session of its own. "
    "A filter there can go by session.info or by context variables."
)


class FlowDispatcher(BaseDispatcher):
    definition: FlowDefinition

    def bindings(self) -> list[Binding]:
        """For every row that a step could have, since an earlier deploy may have given it other options."""
        found = []
        for step in self.definition.order:
            for action in STEP_ACTIONS:
                named = FlowStep(step.name, action)
                binding = Binding(kind_of(named), stateful=self, saga=self, is_internal=True)
                binding.read, binding.reject = _always(named), self.reject
                binding.delays = step.delays if action in ("step", "timeout") else None
                (binding.outside if step.is_outside and action in METHOD_ACTIONS else binding.dispatchers).append(self)
                found.append(binding)
        return found

    def dispatch(self, delivery: Delivery) -> None:
        own = delivery.message
        if not isinstance(own, FlowStep):
            if delivery.row.undo is not None:
                raise UnknownMessageError(f"{self.definition.name} is a flow, so it cannot compensate a message.")
            return super().dispatch(delivery)
        step = self.definition.named[own.name]
        with SagaCall(self, delivery) as call:
            if own.action == "undo":
                self._undo(call, step)
            elif own.action == "within":
                self._run_out(call, step)
            else:
                self._take_step(call, step, own.action)

    def after_failed_step(self, delivery: Delivery, verdict: Verdict) -> Verdict:
        """A step that is given up rejects its flow, and one that fails after the rejection is not tried again."""
        if isinstance(verdict.error, Early):
            return self._hold(delivery, verdict, verdict.error)
        row, name = delivery.row, cast(FlowStep, step_in(delivery.envelope.type)).name
        with SagaCall(self, delivery) as call:
            loaded = self.find_by_id(delivery, row.saga_id or "", lock=True)
            if loaded is None:
                return Verdict(Outcome.DEAD_LETTERED, verdict.error) if verdict.is_final else verdict
            is_active = loaded.row.saga_status == SagaStatus.ACTIVE
            if is_active and not verdict.is_final:
                return verdict
            did_nothing = verdict.is_by_rule and verdict.outcome is Outcome.REJECTED and verdict.error is row.raised
            outcome = Outcome.UNKNOWN if StepCursor.of(row).is_attempted and not did_nothing else Outcome.REJECTED
            call.enter(loaded)
            if is_active:
                ending = Ending(SagaStatus.COMPENSATING, summary(verdict.error))
                self._conclude(call, loaded, Role.STEP, outcome, ending, name)
            else:
                self._conclude_ended(call, loaded, Role.STEP, outcome, name)
        return Verdict(Outcome.REJECTED if is_active else Outcome.DISCARDED, verdict.error)

    def record(
        self,
        delivery: Delivery,
        loaded: Loaded,
        role: Role,
        outcome: Outcome,
        effects: Sequence[Effect],
        reason: str | None = None,
        step: str | None = None,
    ) -> None:
        """A message's entry that has a step, even an empty one, is never compensated."""
        super().record(delivery, loaded, role, outcome, effects, reason, step or "")

    # Messages

    def _hold(self, delivery: Delivery, verdict: Verdict, early: Early) -> Verdict:
        """A change while the message was claimed has not woken it."""
        loaded = self.find_by_id(delivery, delivery.row.saga_id or "", lock=True)
        return verdict if loaded and loaded.expected == early.version else replace(verdict, at=delivery.unit.now)

    def _may_create(self, delivery: Delivery) -> bool:
        return delivery.envelope.type in self.definition.starts

    def _create(self, call: SagaCall) -> Loaded | None:
        call.find_step = self.definition.name_of_step
        return super()._create(call)

    def _apply(self, call: SagaCall, loaded: Loaded) -> None:
        delivery, flow, status = call.delivery, self.definition, loaded.row.saga_status
        awaiting, stands_at = flow.awaiting(delivery.envelope.type), loaded.row.saga_step
        is_active = status == SagaStatus.ACTIVE
        if call.is_new or (is_active and stands_at is None and self._may_create(delivery)):
            advance = Advance(flow, call, loaded, Position({}))
            advance.note_decisions()
            return self._conclude(call, loaded, Role.MESSAGE, Outcome.APPLIED, _rejection(call) or advance.finish())
        if not awaiting:
            delivery.unit.fail(Duplicate())
        if not is_active:
            if status != SagaStatus.COMPLETED and not flow.expects_late and any(flow.steps[s.name] for s in awaiting):
                self._refuse_late(delivery)
            return self._arrive_late(call, loaded)
        early = Early(loaded.expected, loaded.row.saga_updated_at)
        if stands_at is None:
            delivery.unit.fail(early)
        position = self._position(delivery, loaded, stands_at)
        if step := next((each for each in awaiting if position.steps.get(each.name) is Mark.WAITING), None):
            return self._receive(call, loaded, step, position)
        if gone := next((name for name in position.steps if name not in flow.named), None):
            raise unknown_step(delivery.row.consumer, gone)
        last = max(flow.named[name].index for name in position.steps)
        if any(each.index > last or position.steps.get(each.name) is Mark.QUEUED for each in awaiting):
            delivery.unit.fail(early)
        self._call_active(call, loaded, flow.on_late, delivery.message)
        self._conclude(call, loaded, Role.MESSAGE, Outcome.LATE, call.ending)
        delivery.outcome = Outcome.LATE

    def _receive(self, call: SagaCall, loaded: Loaded, step: Step, position: Position) -> None:
        delivery, advance = call.delivery, Advance(self.definition, call, loaded, position)
        telemetry.name_step(delivery.row, step.name)
        advance.stop_waiting(step)
        if not step.runs_on_receipt:
            advance.queue(step, "step", delivery.envelope)
            return self._conclude(call, loaded, Role.MESSAGE, Outcome.APPLIED, advance.finish(), step.name)
        delivery.row.delays, delivery.row.forestalls = step.delays, step.name
        self._prepare_step(call)
        self._call_active(call, loaded, cast(Method, self.definition.method(step, "step")), delivery.message)
        self._end_step(call, loaded, step, advance)

    def _after_child(self, call: SagaCall, loaded: Loaded, notice: Notice, *, may_call: bool) -> Ending | None:
        if notice.rejection is not None or notice.message.remaining or notice.position is None:
            return None
        advance = Advance(self.definition, call, loaded, Position.of(notice.position, ""))
        advance.end_children()
        return advance.finish()

    # Its own rows

    def _take_step(self, call: SagaCall, step: Step, action: str) -> None:
        delivery, cursor = call.delivery, StepCursor.of(call.delivery.row)
        method = self.definition.method(step, action)
        arguments = [self._awaited(delivery, step, cursor.message)] if cursor.message and step.awaits else []
        if action == "step" and step.awaits and not arguments:  # it did not wait when this row was queued
            method = None
        self._prepare_step(call)
        has_run = False
        if method and step.is_outside:
            has_run, loaded = self._call_outside(call, SagaStatus.ACTIVE, method, *arguments)
        if not has_run:
            ensure_admitted(delivery)
            loaded = self.find_by_id(delivery, delivery.row.saga_id or "")
        if loaded is None:
            delivery.unit.fail(Obsolete("Its flow is gone."))
        call.enter(loaded)
        if loaded.row.saga_status != SagaStatus.ACTIVE:
            return self._end_after_flow(call, loaded, step, has_run=has_run)
        position = self._position(delivery, loaded, step.name) if cursor.has_position else Position.of(None, step.name)
        advance = Advance(self.definition, call, loaded, position)
        if method:
            if not step.is_outside:
                self._call_active(call, loaded, method, *arguments)
            elif not has_run:
                delivery.unit.fail(DeliveryError(_UNSEEN))
            self._end_step(call, loaded, step, advance)
        elif action == "timeout":
            self._give_up_waiting(call, loaded, step)
        else:
            advance.reach_again(step, has_slept=action != "when")
            self._conclude(call, loaded, None, Outcome.APPLIED, advance.finish())

    def _end_step(self, call: SagaCall, loaded: Loaded, step: Step, advance: Advance) -> None:
        if ending := _rejection(call):
            return self._conclude(call, loaded, Role.STEP, Outcome.REJECTED, ending, step.name)
        advance.end_step(step)
        self._conclude(call, loaded, Role.STEP, Outcome.APPLIED, advance.finish(), step.name)

    def _end_after_flow(self, call: SagaCall, loaded: Loaded, step: Step, *, has_run: bool) -> None:
        """Whether the step is undone depends on the outcome that history is given here."""
        if has_run:
            outcome = Outcome.REJECTED if _rejection(call) else Outcome.APPLIED
        else:
            cursor = StepCursor.of(call.delivery.row)
            outcome = Outcome.UNKNOWN if cursor.is_attempted else Outcome.DISCARDED
            if cursor.message and not cursor.is_attempted:
                _deliver_late(call.delivery, cursor.message)
            call.delivery.outcome = Outcome.LATE
        self._conclude_ended(call, loaded, Role.STEP, outcome, step.name)

    def _run_out(self, call: SagaCall, step: Step) -> None:
        delivery = call.delivery
        loaded = self._load_for_timeout(delivery, step.name)
        call.enter(loaded)
        advance = Advance(self.definition, call, loaded, self._position(delivery, loaded, step.name))
        if not step.awaits:  # since a deploy
            advance.queue(step, "step")
        elif "timeout" in step.methods:
            advance.queue(step, "timeout")
        elif step.within is not None:
            return self._give_up_waiting(call, loaded, step)
        self._conclude(call, loaded, None, Outcome.APPLIED, advance.finish())

    def _give_up_waiting(self, call: SagaCall, loaded: Loaded, step: Step) -> None:
        names = " or ".join(kind.cls.__name__ for kind in step.awaits)
        ending = Ending(SagaStatus.COMPENSATING, f"The step {step.name!r} timed out waiting for {names}.")
        self._conclude(call, loaded, Role.STEP, Outcome.REJECTED, ending, step.name)

    def _undo(self, call: SagaCall, step: Step) -> None:
        delivery, cursor = call.delivery, UndoCursor.of(call.delivery.row)
        method = self.definition.method(step, "undo")
        call.reason, call.was_applied = cursor.reason, cursor.was_applied
        has_run = False
        if method and step.is_outside:
            has_run, loaded = self._call_outside(call, SagaStatus.COMPENSATING, method)
        if not has_run:
            ensure_admitted(delivery)
            loaded = self.find_by_id(delivery, delivery.row.saga_id or "")
        loaded = self.compensator.enter(call, loaded, cursor)
        if method and not has_run:
            delivery.call(method, loaded.state)
        self.compensator.end_undo(call, loaded, cursor, step.name)

    # Calling the application

    def _prepare_step(self, call: SagaCall) -> None:
        call.answers_starter, call.find_step = True, self.definition.name_of_step

    def _call_active(self, call: SagaCall, loaded: Loaded, method: Method, *arguments: object) -> None:
        stands_at, call.is_active = loaded.row.saga_step, True
        call.delivery.call(method, loaded.state, *arguments)
        call.is_active = False
        call.require_intact(SagaStatus.ACTIVE)
        if loaded.row.__dict__.get("saga_step", stands_at) != stands_at:
            call.refuse_assignment("saga_step", "ctx.goto()")

    def _call_outside(
        self, call: SagaCall, status: SagaStatus, method: Method, *arguments: object
    ) -> tuple[bool, Loaded | None]:
        """Whether it was called, which it is only if the saga has this status; and if so the state, with its changes.

        The attempt is on record before the call. The state's lock puts that either before a rejection or after it.
        """
        delivery, row, saga_id = call.delivery, call.delivery.row, call.delivery.row.saga_id or ""
        identity, row.raised = self.identity_of(saga_id), None
        with delivery.unit.before_admission() as unit:
            tables, connection = unit.database.dialect.tables, unit.require_connection()
            if not outbox.lock(tables, connection, row):
                unit.fail(ClaimLost())
            found = self.fetch(unit, identity, lock=True)
            if found is None or found.saga_status != status:
                return False, None
            copy = copy_of(self, found, saga_id)
            if row.step is not None:  # each time, since an earlier mark may be only in memory
                outbox.mark_step(tables, connection, row, StepCursor.of(row)._replace(is_attempted=True).text())
        copy.lend(delivery)
        call.attend(saga_id)
        call.is_active = status is SagaStatus.ACTIVE
        try:
            delivery.call(method, copy.state, *arguments)
        except BaseException as error:
            row.raised = error
            raise
        call.is_active = False
        ensure_admitted(delivery)
        return True, copy.merge(delivery)

    def _awaited(self, delivery: Delivery, step: Step, type: str) -> Any:
        if kind := next((kind for kind in step.awaits if kind.name == type), None):
            return delivery.router.serializer.decode(kind, delivery.envelope.body, delivery.envelope.version)
        raise UnknownMessageError(f"The step {step.name!r} was given a {type!r}, for which it no longer waits.")

    def _position(self, delivery: Delivery, loaded: Loaded, step: str) -> Position:
        """Read after the state, whose version is checked at the commit, and so vouches for this too."""
        unit = delivery.unit
        found = progress.read(unit.database.dialect.tables, unit.require_connection(), loaded.saga_id)
        return Position.of(found.position if found else None, step)


def _deliver_late(delivery: Delivery, type: str) -> None:
    """The message that a step's row holds, when that step will never start. It may report work that must be undone."""
    row = delivery.row
    envelope = replace(row.envelope, id=new_id(), type=type)
    delivery.add([QueuedMessage(envelope, row.consumer, row.key, row.saga_id, link=Link.REPLY.value)])


def _always(step: FlowStep) -> Callable[[Delivery], FlowStep]:
    return lambda delivery: step


def _rejection(call: SagaCall) -> Ending | None:
    ending = call.ending
    return ending if ending and ending.reason is not None else None
