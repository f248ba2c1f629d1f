"""A small application whose mail server is down."""

from datetime import timedelta

from pydantic import BaseModel
from sqlalchemy.orm import Session

from relayer_sagas import AsyncRelayer, AsyncSaga, Diagram, Relayer, Saga, SagaDocument, message

MARKUP = "<script>alert(1)</script>\"'><img src=x>&amp;/../?#{{7*7}}"


@message("tickets.opened", key="ticket")
class Opened(BaseModel):
    ticket: str
    note: str = ""


@message("tickets.notify", key="ticket")
class Notify(BaseModel):
    ticket: str
    note: str


@message("tickets.notified", key="ticket")
class Notified(BaseModel):
    ticket: str


class Ticket(SagaDocument, name="ticket"):
    note: str = ""


class Handling(Saga[Ticket, Opened | Notified]):
    diagram = Diagram().start(Opened, to="notifying", sends=Notify).step("notifying", on=Notified, to="completed")

    def create(self, message, ctx):
        return Ticket(note=message.note) if isinstance(message, Opened) else None

    def transition(self, state, message, ctx):
        if isinstance(message, Notified):
            ctx.complete()
        elif ctx.is_new:
            ctx.send(Notify(ticket=message.ticket, note=message.note))


class AsyncHandling(AsyncSaga[Ticket, Opened | Notified]):
    diagram = Handling.diagram

    async def transition(self, state, message, ctx):
        Handling().transition(state, message, ctx)


class Mailer:
    is_broken = True

    def notify(self, command: Notify, ctx):
        if self.is_broken:
            raise (TimeoutError if command.note == "slow" else ConnectionError)(f"no mail: {command.note}")
        ctx.send(Notified(ticket=command.ticket))


def async_twin(url):
    async def notify(command: Notify, ctx): ...

    app = AsyncRelayer(url)
    app.consumer("tickets").saga(AsyncHandling()).build()
    app.consumer("mail").handler(notify).build()
    return app


class Desk:
    def __init__(self, url):
        self.url, self.mailer = url, Mailer()
        self.app = Relayer(url)
        self.app.consumer("tickets").saga(Handling()).hold_early(timedelta(hours=1)).build()
        self.app.consumer("mail").handler(self.mailer.notify).retry(delays=[]).build()

    def send(self, *messages, **options):
        with Session(self.app.engine) as session, session.begin():
            for each in messages:
                self.app.send(session, each, **options)
        self.app.run_until_idle()

    def dead(self):
        return sorted(letter.envelope.correlation_id for letter in self.app.dead_letters.find())
