"""The application whose database is stored here. It stands for a user's code, which an upgrade does not rewrite."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import String
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from relayer_sagas import Action, Context, Flow, FlowState, Relayer, SagaDocument, message, step

KEY = "YSBrZXkgZm9yIHRoZSBzdG9yZWQgZGF0YWJhc2UuLi4="
FOR_EVER = timedelta(days=36_500)  # the stored rows grow older with every run


class Base(DeclarativeBase):
    pass


class Tour(FlowState, Base):
    __tablename__ = "tours"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    log: Mapped[str] = mapped_column(String(200), default="")


class Stop(SagaDocument, name="stop"):
    town: str = ""


@message("tours.wanted", key="tour")
@dataclass
class Wanted:
    tour: int


@message("tours.paid", key="tour")
@dataclass
class Paid:
    tour: int


@message("stops.wanted", key="town")
@dataclass
class StopWanted:
    town: str


@message("stops.confirmed", key="town")
@dataclass
class Confirmed:
    town: str


@message("mail.send")
@dataclass
class SendMail:
    text: str


class Broken(Exception):
    pass


def create_app(url, calls, broken=()):
    """`calls` gets the outside calls and the mails. `broken` names those that fail."""

    class Touring(Flow[Tour, Wanted]):
        def create(self, message, ctx):
            return Tour(id=message.tour, log="")

        @step(transaction=False, retry=[timedelta(hours=1)], concurrency_limit=2)
        def coach(self, tour, ctx):
            if f"coach {tour.id}" in broken:
                raise TimeoutError(ctx.idempotency_key)
            calls.append((f"coach {tour.id}", ctx.idempotency_key))
            tour.log += "+coach "

        @coach.undo
        def cancel_coach(self, tour, ctx):
            if f"cancel {tour.id}" in broken:
                raise Broken(ctx.step_key)
            calls.append((f"cancel {tour.id}", ctx.step_key))
            tour.log += "-coach " if ctx.was_applied else "?coach "

        @step
        def stops(self, tour, ctx):
            ctx.send(SendMail(f"brochure {tour.id}"), after=timedelta(days=1), cancel_on_reject=True)
            ctx.start(StopWanted(f"Köln {tour.id}"))

        @step(on=Paid, within=FOR_EVER, parallel=True)
        def payment(self, tour, message, ctx):
            tour.log += "+paid "

        @step(after=timedelta(hours=1), parallel=True)
        def rest(self, tour, ctx):
            tour.log += "+rested "

        def on_rejected(self, tour, ctx):
            tour.log += ctx.reason

    class Stopping(Flow[Stop, StopWanted]):
        def create(self, message, ctx):
            return Stop(town=message.town)

        @step(on=Confirmed)
        def confirmation(self, stop, message, ctx):
            pass

    def send_mail(command: SendMail, ctx: Context):
        if command.text in broken:
            ctx.defer(timedelta(hours=1))
        calls.append((command.text, None))

    app = Relayer(url, inbox_retention=FOR_EVER, encryption_keys=[KEY])
    app.consumer("tours").saga(Touring()).on_error(Broken, Action.DEAD_LETTER).build()
    app.consumer("stops").saga(Stopping()).build()
    app.consumer("mail").handler(send_mail).rate_limit(20, per=timedelta(seconds=1)).hold_early(FOR_EVER).build()
    app.schedule("newsletter", SendMail("newsletter"), cron="0 0 1 2 *")
    return app


def send(app, message, **options):
    with Session(app.engine) as session, session.begin():
        app.send(session, message, **options)
