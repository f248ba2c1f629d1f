"""Which saga a message starts, and that a new one is new."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import pytest
from sqlalchemy import String, TypeDecorator, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import Envelope, Outcome, Saga, SagaState, message
from tests.delivery.shop import dead_letter, make_due, outbox
from tests.support.apps import Barrier, together


class Base(DeclarativeBase):
    pass


class Upper(TypeDecorator):
    impl, cache_ok = String, True

    def process_bind_param(self, value, dialect):
        return value.upper()


class Loan(SagaState, Base):
    __tablename__ = "loans"
    id: Mapped[str] = mapped_column(primary_key=True)
    log: Mapped[str] = mapped_column(default="")


class Shelf(SagaState, Base):
    __tablename__ = "shelves"
    id: Mapped[str] = mapped_column(Upper, primary_key=True)
    log: Mapped[str] = mapped_column(default="")


class Claim(SagaState, Base):
    __tablename__ = "claims"
    id: Mapped[int] = mapped_column(primary_key=True)
    book: Mapped[str]
    log: Mapped[str] = mapped_column(default="")


@message("library.did", key="book")
@dataclass
class Did:
    book: str
    what: str


@message("library.noted", key="book")
@dataclass
class Noted:
    book: str


class Lending(Saga[Loan, Did]):
    def create(self, message, ctx):
        return Loan(id=message.book)

    def transition(self, loan, message, ctx):
        loan.log += f"+{message.what} "
        if message.what.startswith("lend"):
            ctx.set_timeout(message.what, Did(message.book, f"due-{message.what}"), after=timedelta(days=1))
        if message.what == "lose":
            ctx.reject("lost")


class Undoing(Lending):
    broken = ""

    def compensate(self, loan, message, ctx):
        if message.what == self.broken:
            ctx.dead_letter("broken")
        loan.log += f"-{message.what} "


def do(app, *whats):
    for what in whats:
        app.post(Did("a", what))
        app.run_until_idle()


def serve(app, saga, size=1):
    pipeline = app.consumer("library").saga(saga).retry([]).batch(size).build()
    app.create_tables()
    return pipeline


@pytest.mark.parametrize("size", [1, 8])
def test_a_key_that_starts_again_has_none_of_the_old_runs_timers_or_history(app, size):
    serve(app, Undoing(), size)
    do(app, "lend", "lend-more", "read")
    app.execute("DELETE FROM loans")
    app.post(Did("a", "lend"), Did("b", "read"))
    app.run_until_idle()
    assert ([row.timeout for row in outbox(app)], app.scalars("SELECT name FROM relayer_timeouts")) == (["lend"],) * 2
    make_due(app)
    do(app, "lose")
    assert app.sagas.get(Loan, "a").log == "+lend +due-lend +lose -lose -due-lend -lend "


def test_a_key_that_starts_again_is_not_undone_by_the_old_runs_compensation(app):
    saga = Undoing()
    saga.broken = "read"
    serve(app, saga)
    do(app, "read", "lose")
    assert dead_letter(app).error.startswith("broken")
    app.execute("DELETE FROM loans")
    do(app, "browse")
    assert (app.dead_letters.find(), [each.message.what for each in app.sagas.history(Loan, "a")]) == ([], ["browse"])


def test_a_start_under_another_key_than_its_messages_fails_naming_both(app):
    class Shouting(Lending):
        def create(self, message, ctx):
            return Loan(id=message.book.upper())

    serve(app, Shouting())
    do(app, "read")
    assert "the key 'A', but its message has the key 'a'" in dead_letter(app).error
    assert app.scalars(select(Loan)) == []


def test_a_start_may_spell_its_key_another_way_if_the_column_takes_both_as_one(app):
    class Shelving(Saga[Shelf, Did]):
        def create(self, message, ctx):
            return Shelf(id=message.book.upper())

        def transition(self, shelf, message, ctx):
            shelf.log += message.what

    serve(app, Shelving())
    do(app, "x", "y")
    assert app.scalars(select(Shelf.log)) == ["xy"]


class Claiming(Saga[Claim, Did]):
    def __init__(self, after_looking=lambda: None):
        self.after_looking = after_looking

    def load(self, message, ctx):
        found = ctx.session.scalars(select(Claim).where(Claim.book == message.book)).one_or_none()
        self.after_looking()
        return found

    def create(self, message, ctx):
        ctx.set_timeout("answer", Did(message.book, "!"), after=timedelta(days=1))
        return Claim(book=message.book)

    def transition(self, claim, message, ctx):
        claim.log += message.what


def test_a_saga_whose_key_the_database_makes_starts_and_gets_its_timeout(app):
    serve(app, Claiming())
    do(app, "x", "y")
    make_due(app)
    app.run_until_idle()
    assert app.sagas.get(Claim, 1).log == "xy!"


def test_starts_at_once_by_a_column_that_is_not_unique_make_one_saga(server_apps):
    all_have_looked, apps = Barrier(4), [server_apps() for _ in range(4)]

    def start(app):
        waits = [all_have_looked.wait]
        pipeline = serve(app, Claiming(lambda: waits and waits.pop()()))
        return lambda: pipeline.deliver(Envelope.of(Did("a", "x")))

    assert together(*map(start, apps)) == [Outcome.APPLIED] * 4
    assert apps[0].scalars(select(Claim.log)) == ["xxxx"]


def test_starts_that_looked_for_different_values_run_side_by_side(server_apps):
    both = Barrier(2)

    class Meeting(Claiming):
        def transition(self, claim, message, ctx):
            both.wait()

    starts = [partial(serve(server_apps(), Meeting()).deliver, Envelope.of(Did(book, "x"))) for book in "ab"]
    assert together(*starts) == [Outcome.APPLIED] * 2


def test_a_saga_with_nothing_to_undo_is_rejected_in_one_delivery(app):
    serve(app, Lending(), 64)
    app.post(*[Did("a", "read")] * 50)
    app.run_until_idle()
    assert app.sagas.reject(Loan, "a", "why not")
    assert (app.run_until_idle(), app.sagas.get(Loan, "a").saga_status) == (1, "rejected")


def test_only_the_messages_of_a_class_that_compensates_are_delivered_again(app):
    class Noting(Saga[Loan, Noted]):
        def transition(self, loan, message, ctx):
            pass

    app.consumer("notes").saga(Noting()).build()
    serve(app, Undoing())
    do(app, "read")
    app.post(Noted("a"), Noted("a"))
    app.run_until_idle()
    app.sagas.reject(Loan, "a", "why not")
    assert (app.run_until_idle(), app.sagas.get(Loan, "a").log) == (2, "+read -read ")
