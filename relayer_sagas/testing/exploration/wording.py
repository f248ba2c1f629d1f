"""A step of an exploration in the application's own words."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from relayer_sagas.base.errors import RelayerError
from relayer_sagas.base.interruptions import Defer
from relayer_sagas.base.outcomes import Outcome
from relayer_sagas.base.text import visible
from relayer_sagas.delivery.effects import Effect
from relayer_sagas.delivery.failure.text import summary
from relayer_sagas.messages.declare import MessageType
from relayer_sagas.messages.envelope import Envelope
from relayer_sagas.messages.steps import FlowStep, step_in
from relayer_sagas.sagas.compensation import SagaRejected
from relayer_sagas.sagas.records import Role
from relayer_sagas.storage.records import Ended, Entry, Purpose, QueuedMessage, saga_id_parts
from relayer_sagas.testing.database.scratch import Waiting
from relayer_sagas.testing.exploration.choice import Choice, Meeting
from relayer_sagas.testing.exploration.delays import LONGEST
from relayer_sagas.testing.exploration.situation import delay_of, is_held, is_put_off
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

    choice: Choice
    among: list[Waiting]
    has_other_replies: bool
    outcome: Outcome
    error: str
    sends: tuple[Send, ...]
    timeouts: tuple[str, ...]  # that it set
    ending: str  # what became of the saga, if anything did
    flow_step: str | None  # the one that it ran
    other: "Step | None" = None  # the delivery that it met
    stale: Sequence[str] = ()  # the tables that it read before that one changed them


def step_of(
    choice: Choice,
    among: list[Waiting],
    has_other_replies: bool,
    outcome: Outcome,
    error: BaseException | None,
    effects: Sequence[Effect],
    sends: tuple[Send, ...],
) -> Step:
    timeouts = tuple(each.timeout for each in effects if type(each) is QueuedMessage and each.timeout)
    named = next((each.step for each in effects if type(each) is Entry and each.role == Role.STEP), None)
    ending = _ending(effects, choice.taken.row, outcome)
    why = "deferred" if isinstance(error, Defer) else error_text(outcome, error)
    return Step(choice, among, has_other_replies, outcome, why, sends, timeouts, ending, named)


def shown(value: object) -> str:
    """On one line, and with nothing that could steer a terminal."""
    text = _cut(value, 3 * _LONGEST) if isinstance(value, str) else _cut(repr(value), _LONGEST)
    return visible(text)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."


def own_step(sandbox: Sandbox, row: QueuedMessage) -> FlowStep | None:
    return None if row.envelope.type in sandbox.router.types else step_in(row.envelope.type)


def sentence(sandbox: Sandbox, step: Step) -> str:
    if step.other is None:
        return _sentence(sandbox, step)
    own, other = _sentence(sandbox, step), _sentence(sandbox, step.other)
    if step.choice.meeting is Meeting.DURING:
        return f"{own}. During its outside call, {other}"
    if step.choice.meeting is Meeting.BEFORE_CALL:
        return f"{own}. After it has loaded the state, and before its outside call, {other}"
    read = f", after that one has read {shown(', '.join(step.stale))}" if step.stale else ""
    return f"{own}. At the same time, and committing first{read}: {other}"


def _sentence(sandbox: Sandbox, step: Step) -> str:
    taken, way = step.choice.taken, step.choice.way
    row, delay = taken.row, delay_of(taken)
    kind, own = sandbox.router.types.get(row.envelope.type), own_step(sandbox, row)
    message = shown(_message(sandbox, kind, row.envelope)) if kind else ""
    sends = ", ".join(shown(_message(sandbox, send.kind, send.envelope)) for send in step.sends)
    if row.consumer == STUB and step.outcome is Outcome.APPLIED:
        twice = ""
        if way.repeated:
            numbers = " and ".join(str(place + 1) for place in way.repeated)
            twice = ", which arrives twice" if len(step.sends) == 1 else f"; number {numbers} arrives twice"
        return f"{message} is answered with {sends}{twice}" if sends else f"{message} is never answered"
    if own:
        event = f"{row.consumer} {_EVENTS[own.action].format(own.name)} of {row.key}" + (
            " again" if row.attempts or is_put_off(taken) else ""
        )
    elif kind is None:
        name, _, key = saga_id_parts(row.sender or "\t\t")
        event = f"{row.consumer} hears that its child {f'{name} {key}'.strip()} has ended"
    elif way.is_expiry:
        how = "held" if is_held(taken) else "deferred"
        event = f"{message} has been {how} to its limit; {row.consumer} tries it a last time"
    elif kind.cls is SagaRejected:
        event = f"{row.consumer} finishes compensating"
    elif row.undo:
        event = f"{row.consumer} compensates {message}"
    elif row.attempts or is_put_off(taken):
        event = f"{row.consumer} gets {message} again"
    elif row.timeout:
        event = f"the timeout {row.timeout!r} fires after {_duration(delay)}; {row.consumer} gets {message}"
    else:
        event = f"{row.consumer} gets {message}" + (f", scheduled {_duration(delay)} ahead" if delay else "")
    event += f", for the step {step.flow_step!r}" if step.flow_step and not own else ""
    results = [f"sends {sends}"] if sends else []
    results += [f"sets the timeout {name!r}" for name in step.timeouts] + ([step.ending] if step.ending else [])
    event = f"{_duration(way.delay)} later, {event}" if way.delay else event
    if way.own_commits:
        results = [f"its worker dies after commit {way.own_commits} of its own sessions"]
    elif way.dies:
        results = ["its worker dies before the commit"]
    elif step.outcome is Outcome.POSTPONED and step.error:
        results = ["defers it"]
    elif step.outcome is Outcome.LATE and own:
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
    if delay == LONGEST:
        return "eleven years"
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds and seconds % length == 0:
            return f"{seconds / length:g} {unit}"
    return f"{seconds:g} s" if seconds < 60 else str(delay)


def _ending(effects: Sequence[Effect], row: QueuedMessage, outcome: Outcome) -> str:
    if row.purpose is Purpose.COMPENSATION or outcome is not Outcome.APPLIED:
        return ""
    for effect in effects:
        if type(effect) is Entry and effect.reason is not None:
            return f"rejects the saga ({effect.reason})"
        if type(effect) is QueuedMessage and effect.undo and row.purpose not in (Purpose.STEP, Purpose.NOTICE):
            return f"rejects the saga ({json.loads(effect.undo)['reason']})"
    return "completes the saga" if any(type(effect) is Ended for effect in effects) else ""
