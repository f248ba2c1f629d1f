"""How a parent hears that a child has ended."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from relayer_sagas.base.interruptions import Obsolete
from relayer_sagas.delivery.delivery import Delivery
from relayer_sagas.messages.declare import MessageType, message, message_type
from relayer_sagas.sagas.state import SagaStatus
from relayer_sagas.storage.records import saga_id_parts, storable
from relayer_sagas.storage.state import children


@message("relayer.child_ended")
@dataclass(frozen=True)
class ChildEnded:
    """A `Saga` that lists this among its messages gets one for each child that it began with `ctx.start`."""

    saga: str  # the child's saga name
    key: str  # as text
    status: SagaStatus  # completed, or rejected and undone
    reason: str | None  # of its rejection
    remaining: int  # the children whose end this saga has yet to hear of


CHILD_ENDED = message_type(ChildEnded)
NOTICE = MessageType(children.NOTICE_TYPE, 1, ChildEnded, ())  # the row, which names only the child


class Notice(NamedTuple):
    message: ChildEnded
    rejection: str | None  # the reason to reject the parent, if the child was required and is rejected
    position: str | None  # of a parent that is a flow


def read(delivery: Delivery) -> Notice | None:
    """Make the delivery one of a `ChildEnded`. None if the parent's record of the child has been purged."""
    unit, envelope = delivery.unit, delivery.row.envelope
    unit.catch_up()
    child = children.get(unit.database.dialect.tables, unit.require_connection(), envelope.id)
    if child is None:
        return None
    name, _, key = saga_id_parts(child.child)
    ended = delivery.message = ChildEnded(name, key, SagaStatus(child.status), child.reason, child.children - 1)
    body = delivery.router.serializer.encode(CHILD_ENDED, ended)
    delivery.envelope = replace(envelope, type=CHILD_ENDED.name, body=body)
    rejects = child.is_required and ended.status is SagaStatus.REJECTED
    reason = storable(f"{by_child(child.child)}{child.reason}") if rejects else None
    return Notice(ended, reason, child.position)


def by_child(saga_id: str) -> str:
    """How the reason begins for which this child's rejection rejects its parent."""
    name, _, key = saga_id_parts(saga_id)
    return f"Its child {name} {key} was rejected: "


def message_for(delivery: Delivery) -> ChildEnded:
    if notice := read(delivery):
        return notice.message
    delivery.unit.fail(Obsolete("The child's parent is gone."))
