"""A trip of three bookings made in parallel, with a deadline and compensation. The benchmark explores it too."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import JSON
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import Relayer, Saga, SagaState, message


class Base(DeclarativeBase):
    pass


class Trip(SagaState, Base):
    __tablename__ = "trips"
    id: Mapped[int] = mapped_column(primary_key=True)
    booked: Mapped[list[str]] = mapped_column(JSON, default=list)


@message("trip.requested", key="id")
@dataclass
class Requested:
    id: int


@message("trip.overdue", key="id")
@dataclass
class Overdue:
    id: int


@dataclass
class _Part:
    id: int
    part: str


@message("trip.book", key="id")
class Book(_Part):
    pass


@message("trip.booked", key="id")
class Booked(_Part):
    pass


@message("trip.refused", key="id")
class Refused(_Part):
    pass


@message("trip.cancel", key="id")
class Cancel(_Part):
    pass


class Travel(Saga[Trip, Requested | Booked | Refused | Overdue]):
    def __init__(self, parts):
        self.parts = parts

    def create(self, message, ctx):
        return Trip(id=message.id) if isinstance(message, Requested) else None

    def transition(self, trip, message, ctx):
        match message:
            case Requested():
                for part in self.parts:
                    ctx.send(Book(trip.id, part))
                ctx.set_timeout("deadline", Overdue(trip.id), after=timedelta(minutes=5))
            case Booked():
                trip.booked.append(message.part)
                if len(trip.booked) == len(self.parts):
                    ctx.complete()
            case _:
                ctx.reject(type(message).__name__)

    def compensate(self, trip, message, ctx):
        if isinstance(message, Booked):
            ctx.send(Cancel(trip.id, message.part))

    on_late = compensate


REPLIES = {Book: lambda command: [Booked(command.id, command.part), Refused(command.id, command.part)]}


def travel_agency(*parts):
    app = Relayer("sqlite://")
    app.consumer("travel").saga(Travel(parts)).build()
    return app


def all_or_nothing(h):
    booked, cancelled = (sorted(each.part for each in h.sent(kind)) for kind in (Booked, Cancel))
    assert cancelled == ([] if h.state(Trip, 1).is_completed else booked)
