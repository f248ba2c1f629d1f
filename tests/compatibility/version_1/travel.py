"""The application whose database is stored here. It stands for a user's code, which an upgrade does not rewrite."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from relayer_sagas import Action, Context, Relayer, Saga, SagaDocument, TenantSagaState, message

TENANT = "acme"
FOR_EVER = timedelta(days=36_500)  # the stored rows grow older with every run


class Base(DeclarativeBase):
    pass


class Trip(TenantSagaState, Base):
    __tablename__ = "trips"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    log: Mapped[str] = mapped_column(default="")


class Basket(SagaDocument, name="basket"):
    items: tuple[str, ...] = ()


@message("trips.booked", key="trip")
@dataclass
class Booked:
    trip: int
    part: str


@message("trips.ended", key="trip")
@dataclass
class Ended:
    trip: int
    how: str


@message("baskets.added", key="basket")
@dataclass
class Added:
    basket: str
    item: str


@message("mail.send")
@dataclass
class SendMail:
    text: str


class Broken(Exception):
    pass


class Travel(Saga[Trip, Booked | Ended]):
    def __init__(self, broken):
        self.broken = broken

    def create(self, message, ctx):
        return Trip(id=message.trip) if message == Booked(message.trip, "flight") else None

    def transition(self, trip, message, ctx):
        if ctx.is_new:
            ctx.set_timeout("expiry", Ended(trip.id, "expired"), after=timedelta(minutes=15))
        if isinstance(message, Booked):
            trip.log += f"+{message.part} "
        elif message.how == "confirmed":
            ctx.complete()
        else:
            ctx.reject(message.how)

    def compensate(self, trip, message, ctx):
        if isinstance(message, Booked):
            if message.part in self.broken:
                raise Broken(message.part)
            trip.log += f"-{message.part} "

    def on_rejected(self, trip, ctx):
        trip.log += ctx.reason

    def on_late(self, trip, message, ctx):
        trip.log += "late"


class Shopping(Saga[Basket, Added]):
    def __init__(self, broken):
        self.broken = broken

    def create(self, message, ctx):
        return Basket()

    def transition(self, basket, message, ctx):
        if message.item in self.broken:
            raise Broken(message.item)
        basket.items += (message.item,)


def create_app(url, mails, broken=()):
    def send_mail(command: SendMail, ctx: Context):
        if command.text in broken:
            raise Broken(ctx.idempotency_key) if command.text == "dead" else TimeoutError()
        mails.append((command.text, ctx.attempt, dict(ctx.envelope.headers), ctx.idempotency_key))

    app = Relayer(url, inbox_retention=FOR_EVER)
    for consumer in (
        app.consumer("travel").saga(Travel(broken)).hold_early(FOR_EVER),
        app.consumer("shopping").saga(Shopping(broken)).ordered(),
        app.consumer("mail").handler(send_mail),
    ):
        consumer.on_error(Broken, Action.DEAD_LETTER).build()
    return app


def send(app, message, **options):
    with Session(app.engine) as session, session.begin():
        app.send(session, message, tenant=TENANT, **options)
