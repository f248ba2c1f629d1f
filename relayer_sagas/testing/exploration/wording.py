"""A step of an exploration in the application's own words."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from relayer_sagas.base.errors import RelayerError
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.base.text import visible
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.steps import FlowStep, step_in
from relayer_sagas.sagas.compensation import SagaRejected
from relayer_sagas.storage.records import Link, QueuedMessage, saga_id_parts
from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.exploration.situation import delay_of, is_held
from relayer_sagas.testing.routing import STUB
from relayer_sagas.testing.sandbox import Sandbox, Send

_LONGEST = 160
_FATES = {
    Outcome.DUPLICATE: "drops it as a duplicate",
    Outcome.POSTPONED: "holds it",
    Outcome.RETRYING: "fails, and will retry",
    Outcome.DEAD_LETTERED: "gives it up as a dead letter",
    Outcome.DISCARDED: "discards it",
    Outcome.REJECTED: "fails, which rejects the saga",
}
_EVENTS = {
    "step": "runs the step {!r}",
    "undo": "undoes the step {!r}",
    "timeout": "runs the timeout method of {!r}",
    "within": "has waited out the step {!r}",
    "sleep": "wakes for the step {!r}",
    "when": "reaches the step {!r}",
}


@dataclass(frozen=True, slots=True)
class Step:
    """What one delivery did. It is put in words only if it ends up in a report."""

    taken: Waiting
    among: list[Waiting]
    reply: int | None  # its place among several listed replies
    is_expiry: bool  # whether a held message had outlasted its limit
    outcome: Outcome
    error: str
    sends: tuple[Send, ...]
    timeouts: tuple[str, ...]  # that it set
    ending: str  # what became of the saga, if anything did
    flow_step: str | None  # the one that it ran


def shown(value: object) -> str:
    """On one line, and with nothing that could steer a terminal."""
    text = _cut(value, 3 * _LONGEST) if isinstance(value, str) else _cut(repr(value), _LONGEST)
    return visible(text)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def name_of_step(sandbox: Sandbox, taken: Waiting, among: list[Waiting], reply: int | None, is_expiry: bool) -> str:
    """What `replay` knows a step by. It holds no id, so it means the same in every run."""
    label = _label(sandbox, taken.row)
    number = [each for each in among if _label(sandbox, each.row) == label].index(taken) + 1
    label += f" #{number}" if number > 1 else ""
    return label + (" expires" if is_expiry else "") + ("" if reply is None else f" reply {reply + 1}")


def _own_step(sandbox: Sandbox, row: QueuedMessage) -> FlowStep | None:
    return None if row.envelope.type in sandbox.router.types else step_in(row.envelope.type)


def _label(sandbox: Sandbox, row: QueuedMessage) -> str:
    if row.link == Link.NOTICE:
        return "ChildEnded"
    if own := _own_step(sandbox, row):
        return f"{own.action} {own.name}"
    kind = sandbox.router.types[row.envelope.type]
    if kind.cls is SagaRejected:
        return "on_rejected"
    if row.self_addressed:
        return f"undo {kind.cls.__name__}" if row.undo else f"timeout {row.timeout}"
    is_shared = len(sandbox.router.consumers_of(kind.name)) > 1
    return f"{kind.cls.__name__} to {row.consumer}" if is_shared else kind.cls.__name__


def sentence(sandbox: Sandbox, step: Step) -> str:
    row, delay = step.taken.row, delay_of(step.taken)
    kind, own = sandbox.router.types.get(row.envelope.type), _own_step(sandbox, row)
    message = shown(_message(sandbox, kind, row.envelope)) if kind else ""
    sends = ", ".join(shown(_message(sandbox, send.kind, send.envelope)) for send in step.sends)
    if row.consumer == STUB and step.outcome is Outcome.APPLIED:
        return f"{message} is answered with {sends}" if sends else f"{message} is never answered"
    if own:
        event = f"{row.consumer} {_EVENTS[own.action].format(own.name)} of {row.key}" + (
            " again" if row.attempts else ""
        )
    elif kind is None:
        name, _, key = saga_id_parts(row.sender or "\t\t")
        event = f"{row.consumer} hears that its child {f'{name} {key}'.strip()} has ended"
    elif step.is_expiry:
        event = f"{message} has been held to its limit; {row.consumer} tries it a last time"
    elif kind.cls is SagaRejected:
        event = f"{row.consumer} finishes compensating"
    elif row.undo:
        event = f"{row.consumer} compensates {message}"
    elif row.attempts or is_held(step.taken):
        event = f"{row.consumer} gets {message} again"
    elif row.timeout:
        event = f"the timeout {row.timeout!r} fires after {_duration(delay)}; {row.consumer} gets {message}"
    else:
        event = f"{row.consumer} gets {message}" + (f", scheduled {_duration(delay)} ahead" if delay else "")
    event += f", for the step {step.flow_step!r}" if step.flow_step and not own else ""
    results = [f"sends {sends}"] if sends else []
    results += [f"sets the timeout {name!r}" for name in step.timeouts] + ([step.ending] if step.ending else [])
    if step.outcome is Outcome.LATE and own:
        event = f"{row.consumer} drops the step {own.name!r} of {row.key}, whose flow is no longer active"
    elif step.outcome is Outcome.LATE:
        event, results = f"{event}, late", results or ["sends nothing"]
    elif step.outcome in _FATES:
        results.insert(0, _FATES[step.outcome] + (f" ({step.error})" if step.error else ""))
    return shown(f"{event}: {'; '.join(results)}" if results else event)


def error_text(outcome: Outcome, error: BaseException | None) -> str:
    if error is None or outcome in (Outcome.POSTPONED, Outcome.DUPLICATE):
        return ""
    return shown(_cut(summary(error), _LONGEST))


def _message(sandbox: Sandbox, kind: MessageType, envelope: Envelope) -> Any:
    try:
        return sandbox.decode(kind, envelope)
    except RelayerError:
        return envelope


def _duration(delay: timedelta | None) -> str:
    seconds = delay.total_seconds() if delay else 0
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds and seconds % length == 0:
            return f"{seconds / length:g} {unit}"
    return f"{seconds:g} s"
