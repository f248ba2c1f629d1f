"""Moving a flow on, within one delivery: which steps begin, and what is queued for them."""

from dataclasses import replace
from typing import Any

from relayer_sagas.delivery import telemetry
from relayer_sagas.delivery.consumer import unknown_step
from relayer_sagas.delivery.effects import Cancelled
from relayer_sagas.flows.definition import FlowDefinition
from relayer_sagas.flows.position import Mark, Position, StepCursor
from relayer_sagas.flows.steps import Step
from relayer_sagas.messages.envelope import Envelope, new_id, stored_envelope
from relayer_sagas.messages.steps import StepAction, type_of
from relayer_sagas.sagas.call import Ending, SagaCall
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.sagas.tracking import Loaded
from relayer_sagas.storage.records import QueuedMessage, saga_id_parts


class Advance:
    """Change the position, then `finish`."""

    def __init__(self, flow: FlowDefinition, call: SagaCall, loaded: Loaded, position: Position) -> None:
        self._flow = flow
        self._call = call
        self._loaded = loaded
        self._position = position
        self._was_stored, self._is_as_stored = position.is_stored, False
        self._queued: list[tuple[QueuedMessage, str | None]] = []  # each with the type of the message that it holds

    def end_step(self, step: Step) -> None:
        """Its method has returned."""
        self._position.steps[step.name] = Mark.CHILDREN if self._call.children_started else Mark.DONE
        self.note_decisions()

    def note_decisions(self) -> None:
        call, position = self._call, self._position
        position.next, position.completes = call.next_step or position.next, position.completes or bool(call.ending)

    def end_children(self) -> None:
        steps = self._position.steps
        steps.update({name: Mark.DONE for name, mark in steps.items() if mark is Mark.CHILDREN})

    def stop_waiting(self, step: Step) -> None:
        self._call.delivery.add([Cancelled(self._loaded.saga_id, step.name)])

    def queue(self, step: Step, action: StepAction, message: Envelope | None = None) -> None:
        self._position.steps[step.name] = self._queue(step.name, action, message=message)

    def reach_again(self, step: Step, *, has_slept: bool) -> None:
        is_wanted = step.when is None or step.when(self._loaded.state)
        self._position.steps[step.name] = self._begin(step, has_slept=has_slept) if is_wanted else Mark.DONE

    def finish(self) -> Ending | None:
        """Begin the next steps if those under way have all ended. Returns the flow's completion if none is left."""
        position = self._position
        if position.current is None:
            position = Position({} if position.completes else self._next_steps(position))
        text = position.text()
        if text is not None or self._was_stored:
            self._call.progress["position"] = text
        for row, message in self._queued:
            row.step = StepCursor(text is not None, message).text()
        self._loaded.row.saga_step = position.current
        return None if position.steps else Ending(SagaStatus.COMPLETED)

    def _next_steps(self, ended: Position) -> dict[str, Mark]:
        named = self._flow.named
        if ended.next is not None and ended.next not in named:
            return {ended.next: self._queue(ended.next, "when")}  # which becomes a dead letter that names it
        known = [named[name].index for name in ended.steps if name in named]
        if ended.next is None and ended.steps and not known:
            raise unknown_step(self._call.delivery.row.consumer, next(iter(ended.steps)))
        for group in self._flow.groups_from(named[ended.next].index if ended.next else max(known, default=-1) + 1):
            if steps := {step.name: mark for step in group if (mark := self._reach(step))}:
                return steps
        return {}

    def _reach(self, step: Step) -> Mark | None:
        if step.when is not None:
            self._show_as_stored()
        try:
            is_wanted = step.when is None or bool(step.when(self._loaded.state))
        except Exception:
            # It fails again in a delivery of its own. Here it would undo the step before, which may be an outside call.
            return self._queue(step.name, "when")
        return self._begin(step, has_slept=False) if is_wanted else None

    def _show_as_stored(self) -> None:
        """A condition must see server defaults, computed columns and rows that were added beside a relationship."""
        loaded, session = self._loaded, self._call.delivery.unit.session
        if loaded.state is loaded.row and not self._is_as_stored:
            session.flush()
            session.refresh(loaded.row)
        self._is_as_stored = True

    def _begin(self, step: Step, *, has_slept: bool) -> Mark:
        if step.after and not has_slept:
            return self._queue(step.name, "sleep", delay=step.after)
        if not step.awaits:
            return self._queue(step.name, "step")
        if step.within is not None:
            self._add_row(step.name, "within", step.within, None)
        return Mark.WAITING

    def _queue(self, name: str, action: StepAction, *, delay: float = 0.0, message: Envelope | None = None) -> Mark:
        row = self._add_row(name, action, delay, message)
        self._queued.append((row, message.type if message else None))
        return Mark.QUEUED

    def _add_row(self, name: str, action: StepAction, delay: float, message: Envelope | None) -> QueuedMessage:
        delivery, saga_id = self._call.delivery, self._loaded.saga_id
        cause, key, trace = delivery.envelope, saga_id_parts(saga_id)[2], telemetry.with_trace(None)
        fields: dict[str, Any] = {
            "id": new_id(),
            "type": type_of(name, action),
            "body": b"{}",
            "version": 1,
            "source": "relayer",
        }
        fields |= {"correlation_id": key, "causation_id": cause.id, "tenant": cause.tenant}
        envelope = stored_envelope(fields, trace)  # each part has been checked
        if message:
            headers = {**message.headers, **(trace or {})}
            envelope = replace(envelope, body=message.body, version=message.version, headers=headers)
        row = QueuedMessage(
            envelope, delivery.row.consumer, key, saga_id, timeout=name if action == "within" else None, delay=delay
        )
        delivery.add([row])
        return row
