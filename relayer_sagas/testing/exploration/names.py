"""What `replay` knows a step by. A name holds no id, so it means the same in every run, and users keep it in tests."""

import re
from datetime import timedelta

from relayer_sagas.sagas.compensation import SagaRejected
from relayer_sagas.storage.records import Link, QueuedMessage
from relayer_sagas.testing.exploration.choice import Meeting, Way
from relayer_sagas.testing.exploration.wording import Step, own_step
from relayer_sagas.testing.sandbox import Sandbox

_SUFFIX = re.compile(
    r"(?P<twice> twice(?P<places>(?: #[1-9]\d{0,3})*))?(?: after (?P<seconds>\d{1,10}(?:\.\d{1,6})?) s)?"
    rf"(?P<dies> crashes(?: after commit (?P<commits>\d{{1,4}}))?)?(?: (?P<meeting>{'|'.join(Meeting)}) (?P<other>.+))?"
)


def name_of(sandbox: Sandbox, step: Step) -> str:
    taken, way = step.choice.taken, step.choice.way
    label = _label(sandbox, taken.row)
    number = [each for each in step.among if _label(sandbox, each.row) == label].index(taken) + 1
    parts = [
        label,
        number > 1 and f"#{number}",
        way.is_expiry and "expires",
        step.has_other_replies and f"reply {way.reply + 1}",
        way.repeated and "twice",
        *(f"#{place + 1}" for place in way.repeated if way.repeated != (0,)),
        way.delay and f"after {f'{way.delay.total_seconds():.6f}'.removesuffix('.000000')} s",
        way.dies and "crashes",
        way.own_commits and f"after commit {way.own_commits}",
        step.other and f"{step.choice.meeting} {name_of(sandbox, step.other)}",
    ]
    return " ".join(part for part in parts if isinstance(part, str))


def read_suffix(text: str, way: Way) -> tuple[Way, Meeting | None, str] | None:
    """What follows the name of a plain delivery: how it goes, and how it meets the delivery of which other name."""
    if not (found := _SUFFIX.fullmatch(text)):
        return None
    places = (found["places"] or " #1").split(" #")[1:] if found["twice"] else []
    way = way._replace(
        repeated=tuple(int(place) - 1 for place in places),
        delay=timedelta(seconds=float(found["seconds"] or 0)),
        dies=bool(found["dies"]),
        own_commits=int(found["commits"]) if found["commits"] else None,
    )
    return way, Meeting(found["meeting"]) if found["meeting"] else None, found["other"] or ""


def _label(sandbox: Sandbox, row: QueuedMessage) -> str:
    if row.link == Link.NOTICE:
        return "ChildEnded"
    if own := own_step(sandbox, row):
        return f"{own.action} {own.name}"
    kind = sandbox.router.types[row.envelope.type]
    if kind.cls is SagaRejected:
        return "on_rejected"
    if row.self_addressed:
        return f"undo {kind.cls.__name__}" if row.undo else f"timeout {row.timeout}"
    is_shared = len(sandbox.router.consumers_of(kind.name)) > 1
    return f"{kind.cls.__name__} to {row.consumer}" if is_shared else kind.cls.__name__
