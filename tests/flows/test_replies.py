"""`ctx.reply` and `on_missing`."""

from dataclasses import dataclass

import pytest
from sqlalchemy.orm import Mapped, mapped_column

from relayer_sagas import Envelope, Flow, FlowState, Outcome, Saga, message, step
from tests.flows.travel import DAY, Approved, Base, Cancelled, Mail, Requested, Trip, lines, mail, run, serve


class Quote(FlowState, Base):
    __tablename__ = "quotes"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


@message("quotes.asked", key="quote_id")
@dataclass
class Asked:
    quote_id: int


@message("quotes.given")
@dataclass
class Given:
    text: str


@message("quotes.due")
@dataclass
class Due:
    pass


class Asking(Saga[Trip, Requested | Given]):
    """Trip 1 asks quote 2, and trip 2 asks quote 1."""

    def create(self, message, ctx):
        return Trip(id=message.trip_id) if isinstance(message, Requested) else None

    def transition(self, trip, message, ctx):
        if isinstance(message, Requested):
            ctx.send(Asked(3 - trip.id))
        else:
            trip.ticket = message.text


class Answering(Saga[Quote, Asked | Due | Given]):
    def __init__(self, is_slow=False):
        self.is_slow = is_slow

    def create(self, message, ctx):
        return Quote(id=message.quote_id)

    def transition(self, quote, message, ctx):
        assert not isinstance(message, Given)
        if self.is_slow and isinstance(message, Asked):
            ctx.set_timeout("due", Due(), after=DAY)
        else:
            ctx.reply(Given(f"from {quote.id}"))


class Quoting(Flow[Quote, Asked]):
    def create(self, message, ctx):
        return Quote(id=message.quote_id)

    @step(transaction=False, after=DAY)
    def answer(self, quote, ctx):
        ctx.reply(Given(f"from {quote.id}"))


def answer(asked: Asked, ctx):
    ctx.reply(Given(f"from {asked.quote_id}"))


@pytest.mark.parametrize(
    "answerer",
    [
        pytest.param(lambda it: it.saga(Answering()), id="a transition"),
        pytest.param(lambda it: it.saga(Answering(is_slow=True)), id="a timeout"),
        pytest.param(lambda it: it.saga(Quoting()).batch(5), id="a step"),
        pytest.param(lambda it: it.handler(answer), id="a handler"),
    ],
)
def test_a_keyless_reply_reaches_the_saga_that_asked_and_no_other(app, clock, answerer):
    answerer(app.consumer("quotes")).build()
    serve(app, Asking(), lambda it: it.ordered())
    run(app, Requested(1), Requested(2))
    clock.advance(app, DAY)
    assert [app.sagas.get(Trip, key).ticket for key in (1, 2)] == ["from 2", "from 1"]
    assert app.scalars("SELECT type FROM relayer_outbox UNION ALL SELECT type FROM relayer_dead_letters") == []


def test_a_reply_to_a_sender_that_is_no_saga_carries_its_correlation_id(app, clock):
    seen = []

    def note(given: Given, ctx):
        seen.append((ctx.envelope.correlation_id, ctx.envelope.tenant))

    app.consumer("client").handler(note).build()
    serve(app, Quoting())
    run(app, Asked(5), correlation_id="request 9", tenant="acme")
    clock.advance(app, DAY)
    assert seen == [("request 9", "acme")]


def test_a_reply_that_cannot_reach_the_asker_fails_and_says_why(app, clock):
    app.consumer("quotes").saga(Quoting()).history(False).retry([]).build()
    serve(app, Asking())
    run(app, Requested())
    clock.advance(app, DAY)
    assert "Remove .history(False)" in app.dead_letters.find()[0].error


def test_on_missing_may_answer_and_is_then_applied_without_what_create_sent(app):
    class Polite(Saga[Trip, Cancelled | Approved]):
        def create(self, message, ctx):
            ctx.set_timeout("never", Cancelled(), after=DAY)

        def transition(self, trip, message, ctx):
            raise AssertionError

        def on_missing(self, message, ctx):
            ctx.reply(Mail(f"no trip {message.trip_id}"))

    pipeline = app.consumer("trips").saga(Polite()).build()
    app.consumer("mail").handler(mail).build()
    app.create(Base.metadata)
    envelope = Envelope.of(Cancelled(7))
    assert [pipeline.deliver(envelope) for _ in range(2)] == [Outcome.APPLIED, Outcome.DUPLICATE]
    assert (app.run_until_idle(), lines(app), app.scalars("SELECT 1 FROM relayer_outbox")) == (1, ["no trip 7"], [])
