"""Erasing a customer: afterwards no column of the library's holds their text."""

from dataclasses import dataclass
from datetime import timedelta

import pytest
from sqlalchemy import ForeignKey, String, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from relayer_sagas import (
    ChildEnded,
    Envelope,
    Outcome,
    RepairRefusedError,
    Saga,
    SagaDocument,
    SagaNotFoundError,
    SagaState,
    message,
)
from relayer_sagas.operations import DeadLetterFilter
from tests.flows import travel
from tests.operations.shop import Note, Shipped
from tests.support.apps import Event, together
from tests.support.operating import holding, operations_of
from tests.support.servers import await_lock_waiter

KIM, LEE = "kim@example.org", "lee@example.org"
DAY = timedelta(days=1)


class Base(DeclarativeBase):
    pass


class Customer(SagaState, Base):
    __tablename__ = "customers"
    email: Mapped[str] = mapped_column(String(100), primary_key=True)
    street: Mapped[str] = mapped_column(String(100), default="")


class Contract(Base):
    __tablename__ = "contracts"
    email: Mapped[str] = mapped_column(ForeignKey("customers.email"), primary_key=True)


class Campaign(SagaDocument, name="campaign"):
    heard: tuple[str, ...] = ()


@message("customers.acted", key="email")
@dataclass
class Acted:
    email: str
    do: str = "join"


@message("mail.send")
@dataclass
class Mail:
    to: str
    do: str


@message("mail.print")
@dataclass
class Print:
    to: str


@message("campaigns.counted", key="name")
@dataclass
class Counted:
    name: str
    email: str
    do: str = "count"


class Customers(Saga[Customer, Acted]):
    def __init__(self, during=lambda: None):
        self.during = during

    def create(self, message, ctx):
        return Customer(email=message.email)

    def transition(self, customer, message, ctx):
        match message.do:
            case "join":
                ctx.set_timeout("renewal", Acted(message.email, "renew"), after=DAY)
            case "mail":
                self.during()
                ctx.send(Mail(message.email, "later"), after=DAY)
                ctx.send(Mail(message.email, "fail"))
                ctx.send(Mail(message.email, "print"))
            case "count":
                ctx.send(Counted("spring", message.email))
            case "hold":
                ctx.postpone()
            case "fail":
                raise ValueError(f"no luck for {message.email}")
            case "leave":
                ctx.complete()
            case "reject":
                ctx.reject(f"{message.email} is unknown")

    def compensate(self, customer, message, ctx):
        if message.do == "count":
            raise ValueError(f"cannot undo {message.email}")


class Campaigns(Saga[Campaign, Counted | ChildEnded]):
    def __init__(self):
        self.undone, self.can_undo = [], True

    def create(self, message, ctx):
        return Campaign()

    def transition(self, campaign, message, ctx):
        if isinstance(message, ChildEnded):
            campaign.heard += (message.status,)
        elif message.do == "start":
            ctx.start(Acted(KIM))

    def compensate(self, campaign, message, ctx):
        if not self.can_undo:
            raise ConnectionError("not now")
        self.undone.append(message)


def mail(command: Mail, ctx):
    if command.do == "fail":
        raise ValueError(f"no mailbox {command.to}")
    ctx.send(Print(command.to))


def print_(command: Print, ctx):
    raise ValueError(f"no paper for {command.to}")


def audit(message: Acted, ctx):
    if message.do == "mail":
        raise ValueError("the audit is down")


def serve(app, customers=None):
    app.customers = app.consumer("customers").saga(customers or Customers()).retry(delays=[]).build()
    app.consumer("campaigns").saga(campaigns := Campaigns()).retry(delays=[]).build()
    app.consumer("mail").handler(mail).handler(print_).retry(delays=[]).build()
    app.consumer("audit").handler(audit).retry(delays=[]).build()
    app.create(Base.metadata)
    return operations_of(app), campaigns


def live(app, email, *acts):
    for act in acts:
        app.post(Acted(email, act), headers={"customer": email})
        app.run_until_idle()


def test_no_column_holds_the_customers_text_and_another_customer_loses_nothing(app):
    operations, _ = serve(app)
    for email in (KIM, LEE):
        live(app, email, "join", "mail", "count", "hold", "fail")
        operations.edit("customers", email, {"street": f"{email} street"}, f"{email} phoned")
    app.post(Acted(KIM, "join"))
    others, columns = operations.saga("customers", LEE), holding(app, KIM)
    assert {"outbox.body", "history.reason", "history.headers", "dead_letters.error", "timeouts.subject"} <= columns

    with pytest.raises(RepairRefusedError, match="is active"):
        operations.erase("customers", KIM)
    planned = operations.erase("customers", KIM, dry_run=True)
    assert holding(app, KIM) == columns
    assert operations.erase("customers", KIM, force=True) == planned
    assert (planned.timeouts, planned.messages, planned.dead_letters, planned.copies) == (1, 4, 4, 1)
    assert planned.others == (("campaign", "spring", None),)

    assert holding(app, KIM) == set()
    assert app.scalars(select(Customer.email)) == [LEE]
    after = operations.saga("customers", LEE)
    assert (after.history, [each.id for each in after.waiting]) == (others.history, [e.id for e in others.waiting])
    with pytest.raises(SagaNotFoundError, match="nothing is stored"):
        operations.erase("customers", KIM)


def test_a_half_done_compensation_is_erased_with_its_reason(app):
    operations, _ = serve(app)
    live(app, KIM, "join", "count", "reject")
    assert "dead_letters.undo" in holding(app, KIM)
    assert operations.erase("customers", KIM, force=True).status == "compensating"
    assert holding(app, KIM) == set()


def test_a_repeat_of_any_old_message_does_not_bring_it_back(app):
    operations, _ = serve(app)
    envelopes = [Envelope.of(Acted(KIM, act)) for act in ("join", "hold", "fail")]
    for envelope in envelopes:
        app.customers.deliver(envelope)
    [queued] = app.post(Acted(KIM))
    operations.erase("customers", KIM, force=True)
    assert [app.customers.deliver(each) for each in envelopes] == [Outcome.DUPLICATE] * 3
    app.post(Acted(KIM), id=queued)
    app.run_until_idle()
    assert (app.sagas.get(Customer, KIM), holding(app, KIM)) == (None, set())
    live(app, KIM, "join")
    assert len(operations.saga("customers", KIM).history) == 1


def test_a_saga_that_it_wrote_to_can_still_be_compensated(app):
    operations, campaigns = serve(app)
    for email in (KIM, LEE):
        live(app, email, "count", "leave")
    operations.erase("customers", KIM)
    assert operations.check().ok
    operations.reject("campaign", "spring", "over")
    app.run_until_idle()
    [letter] = app.dead_letters.find()
    assert "erased" in letter.error
    operations.discard(DeadLetterFilter())
    app.run_until_idle()
    assert (campaigns.undone, app.sagas.get(Campaign, "spring").saga_status) == ([Counted("spring", LEE)], "rejected")


def test_the_parent_of_an_erased_child_hears_of_its_end(app):
    operations, _ = serve(app)
    app.post(Counted("spring", "", "start"))
    app.run_until_idle()
    operations.erase("customers", KIM, force=True)
    app.run_until_idle()
    assert app.sagas.get(Campaign, "spring").saga_status == "rejected"
    assert holding(app, KIM) == set()


@pytest.mark.parametrize("can_undo", [True, False])
def test_a_reason_that_a_parent_took_from_it_goes_too(app, can_undo):
    operations, campaigns = serve(app)
    campaigns.can_undo = can_undo
    app.post(Counted("spring", "", "start"))
    app.run_until_idle()
    live(app, KIM, "reject")
    assert KIM in operations.saga("campaign", "spring").reason
    operations.erase("customers", KIM)
    assert holding(app, KIM) == set()
    campaigns.can_undo = True
    operations.replay(DeadLetterFilter())
    app.run_until_idle()
    assert operations.discard(DeadLetterFilter(error_type="ErasedError")).count == (not can_undo)
    app.run_until_idle()
    assert (app.sagas.get(Campaign, "spring").saga_status, holding(app, KIM)) == ("rejected", set())


@pytest.mark.parametrize("erased", [KIM, "root"])
def test_its_reason_goes_from_every_generation_of_its_family(app, erased):
    below = {"root": ["branch"], "branch": [KIM, LEE]}

    class Family(Customers):
        def transition(self, customer, message, ctx):
            for email in below.get(message.email, ()) if message.do == "join" else ():
                ctx.start(Acted(email))
            if message.do == "reject":
                ctx.reject("a secret")

    operations, _ = serve(app, Family())
    live(app, "root", "join")
    live(app, erased, "reject")
    assert set(app.scalars(select(Customer.saga_status))) == {"rejected"}
    operations.erase("customers", erased)
    assert holding(app, "a secret") == set()
    assert erased == "root" or holding(app, KIM) == set()


def test_a_message_that_a_custom_load_may_give_to_another_saga_is_left_and_reported(app):
    class ByStreet(Customers):
        def load(self, message, ctx):
            column = Customer.street if message.do == "leave" else Customer.email
            return ctx.session.scalar(select(Customer).where(column == message.email))

    operations, _ = serve(app, ByStreet())
    for email in (KIM, LEE):
        live(app, email, "join")
    operations.edit("customers", LEE, {"street": KIM}, "moved")
    app.post(Acted(KIM, "leave"))
    report = operations.erase("customers", KIM, force=True)
    assert (report.timeouts, report.messages, report.untraced) == (1, 0, 1)
    app.run_until_idle()
    assert app.sagas.get(Customer, LEE).is_completed


def test_the_report_names_what_it_sent_that_will_never_run(app):
    operations, _ = serve(app)
    operations.pause("campaigns")
    live(app, KIM, "count", "leave")
    report = operations.erase("customers", KIM, dry_run=True)
    assert (report.undelivered, report.others) == (("campaigns.counted",), (("campaign", "spring", None),))


def test_a_flow_is_erased_with_its_steps_and_held_messages(app):
    travel.serve(app, travel.Approving(quote=ConnectionError(KIM)))
    travel.run(app, travel.Requested(), travel.Approved(by=KIM))
    assert {"outbox.body", "outbox.last_error"} <= holding(app, KIM)
    operations_of(app).erase("trips", 1, force=True)
    assert holding(app, KIM) | holding(app, "trips\t") == set()


def test_what_a_running_delivery_sends_is_erased_too(server_app):
    app, running, asked = server_app, Event(), Event()
    operations, _ = serve(app, Customers(lambda: (running.set(), asked.wait())))
    live(app, KIM, "join")
    app.post(Acted(KIM, "mail"))

    def release():
        running.wait()
        await_lock_waiter(app)
        asked.set()

    def erase():
        running.wait()
        operations.erase("customers", KIM, force=True)

    with app.worker(consumers=["customers"]):
        together(release, erase)
    assert (app.sagas.get(Customer, KIM), holding(app, KIM)) == (None, set())


def test_a_foreign_key_that_forbids_it_is_named_and_nothing_goes(server_app):
    app = server_app
    operations, _ = serve(app)
    live(app, KIM, "join", "mail", "leave")
    app.execute(Contract.__table__.insert().values(email=KIM))
    before = operations.erase("customers", KIM, dry_run=True)
    with pytest.raises(RepairRefusedError, match=r"nothing was erased.*contracts"):
        operations.erase("customers", KIM)
    assert operations.erase("customers", KIM, dry_run=True) == before


def test_cascades_apply_and_a_message_that_only_shares_the_key_is_left_and_reported(shop, ops):
    shop.send(Note("1", fail="another matter"), correlation_id="1")
    shop.run(Shipped(1), Shipped(2))
    assert ops.erase("parcels", 1).untraced == 1
    assert (shop.count("labels"), shop.count("relayer_dead_letters")) == (2, 1)
