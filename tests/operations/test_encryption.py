"""Bodies at rest, and changing the key."""

from datetime import timedelta

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import select, update

from relayer_sagas import ConfigurationError, Envelope, MissingKeyError, Relayer, SagaHook, current_saga
from relayer_sagas.operations import DeadLetterFilter
from tests.flows import travel
from tests.flows.travel import TABLES
from tests.operations.invoices import Happened, Invoice, Invoicing, Stay, StayBooked, Staying
from tests.sagas.trips import Clock
from tests.support.apps import Event, together
from tests.support.operating import holding, operations_of

OLD, NEW = Fernet.generate_key(), Fernet.generate_key().decode()
SECRET = "Kim Secret"


class Hotel(Staying):
    is_broken = False

    def transition(self, stay, message, ctx):
        if self.is_broken:
            raise ConnectionError("down")
        super().transition(stay, message, ctx)
        ctx.set_timeout("arrival", message, after=timedelta(days=1))

    def compensate(self, stay, message, ctx):
        if self.is_broken:
            raise ConnectionError("down")
        super().compensate(stay, message, ctx)


def start(apps, keys, batch=1):
    app = apps(encryption_keys=keys)
    app.hotel = Hotel()
    app.stays = app.consumer("stays").saga(app.hotel).retry(delays=[]).batch(batch).build()
    app.create_tables()
    return app


def book(app, *ids):
    app.post(*(StayBooked(id=id, guest=SECRET) for id in ids))
    app.run_until_idle()


def fill(app):
    """Documents, history, a timeout, an edit, a dead message, a dead undo and a queued message."""
    book(app, "a", "b")
    app.stays.deliver(Envelope.of(StayBooked(id="c", guest=SECRET)))
    operations_of(app).edit("stay", "c", {"guest": f"{SECRET} Junior"}, "renamed")
    operations_of(app).reject("stay", "b", "cancelled")
    app.hotel.is_broken = True
    book(app, "d")
    app.hotel.is_broken = False
    operations_of(app).send("stay.booked", {"id": "e", "guest": SECRET})


def finish(app):
    """Every copy that `fill` made is read."""
    operations = operations_of(app)
    assert operations.check().findings == ()
    assert all(SECRET.encode() in each.envelope.body for each in app.dead_letters.find())
    assert operations.saga("stay", "c").history[-1].message.changes["guest"][1] == f"{SECRET} Junior"
    assert operations.replay(DeadLetterFilter()).count == 2
    operations.fire("stay", "c", "arrival")
    app.run_until_idle()
    assert [app.sagas.get(Stay, id).guest for id in "abcde"] == [SECRET, f"not {SECRET}", SECRET, SECRET, SECRET]
    assert [each.message.guest for each in app.sagas.history(Stay, "a")] == [SECRET]


@pytest.mark.parametrize("batch", [1, 16])
def test_every_copy_of_a_body_is_encrypted_and_reads_back(apps, batch):
    app = start(apps, [NEW], batch)
    fill(app)
    assert holding(app, SECRET) == set()
    finish(app)
    assert holding(app, SECRET) == set()


@pytest.mark.parametrize("before", [None, [OLD]], ids=["clear", "old key"])
def test_older_rows_stay_readable_and_are_rewritten_under_the_first_key(apps, before):
    fill(first := start(apps, before))
    places = {"outbox.body", "history.body", "dead_letters.body", "documents.body"}
    assert holding(first, SECRET) == (set() if before else places)

    both, shown = start(apps, [NEW, OLD]), []
    operations = operations_of(both)
    assert both.sagas.get(Stay, "a").guest == SECRET
    planned = operations.reencrypt(dry_run=True).remaining
    report = operations.reencrypt(progress=lambda what, count: shown.append(what))
    assert (report.messages, report.dead_letters, report.documents, report.remaining) == (3, 2, 3, 0)
    assert planned == 8 + report.history
    assert len(set(shown)) == 4
    assert operations.reencrypt().history == 0
    assert holding(both, SECRET) == set()
    finish(start(apps, [NEW]))


def test_an_interrupted_rewrite_keeps_what_it_did_and_is_run_again(apps):
    fill(start(apps, [OLD]))
    operations = operations_of(start(apps, [NEW, OLD]))

    def interrupt(what, count):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        operations.reencrypt(progress=interrupt)
    report = operations.reencrypt()
    assert (report.messages, report.dead_letters, report.remaining) == (0, 2, 0)


def test_a_rewrite_beside_a_delivery_loses_neither(server_apps):
    book(start(server_apps, [OLD]), "a")
    app, loaded, rewritten = start(server_apps, [NEW, OLD]), Event(), Event()
    operations, other = operations_of(app), server_apps(encryption_keys=[NEW, OLD])

    class Slow(Staying):
        def transition(self, stay, message, ctx):
            loaded.set()
            rewritten.wait()
            stay.guest += message.guest

    other.consumer("stays").saga(Slow()).build()
    other.post(StayBooked(id="a", guest="!"))

    def rewrite():
        loaded.wait()
        assert operations.reencrypt().documents == 1
        rewritten.set()

    together(other.run_until_idle, rewrite)
    assert start(server_apps, [NEW]).sagas.get(Stay, "a").guest == f"{SECRET}!"


@pytest.mark.parametrize("keys", [None, [OLD]], ids=["no keys", "another key"])
@pytest.mark.parametrize("batch", [1, 16])
def test_a_worker_without_the_key_leaves_the_message_for_one_that_has_it(apps, keys, batch):
    app, lacking, clock = start(apps, [NEW, OLD]), start(apps, keys, batch), Clock()
    for each in (app, lacking):
        clock.drive(each)
    book(app, "a")
    app.post(StayBooked(id="b", guest=SECRET))
    lacking.post(StayBooked(id="a", guest="Lee"), StayBooked(id="c"))  # the first needs an encrypted document
    for _ in range(3):
        clock.advance(lacking, timedelta(minutes=5))
    assert (lacking.dead_letters.find(), lacking.sagas.get(Stay, "c").guest) == ([], "")
    assert set(app.scalars(select(TABLES.outbox.c.attempts))) == {0}
    with pytest.raises(MissingKeyError, match="encryption_keys"):
        lacking.sagas.get(Stay, "a")
    assert not operations_of(lacking).check().ok
    assert "key" in operations_of(lacking).saga("stay", "b").diagnosis
    assert "encryption_keys" in operations_of(lacking).sagas("stay").items[0].error
    clock.advance(app, timedelta(minutes=5))
    assert [app.sagas.get(Stay, id).guest for id in "ab"] == ["Lee", SECRET]


def test_a_rewrite_reports_what_it_cannot_read_and_leaves_it(apps):
    book(start(apps, [OLD]), "a")
    report = operations_of(start(apps, [NEW])).reencrypt()
    assert (report.remaining, report.unreadable) == (3, 3)
    assert "Add that key" in report.error
    assert start(apps, [OLD]).sagas.get(Stay, "a").guest == SECRET


def test_a_damaged_body_becomes_a_dead_letter_that_says_so(apps):
    app = start(apps, [NEW])
    app.post(StayBooked(id="a"))
    [body] = app.scalars(select(TABLES.outbox.c.body))
    app.execute(update(TABLES.outbox).values(body=body[:-9] + body[-9:][::-1]))
    app.run_until_idle()
    assert "changed after it was encrypted" in app.dead_letters.find()[0].error


def test_a_flow_and_its_undo_run_encrypted(apps):
    app = apps(encryption_keys=[NEW])
    flow = travel.serve(app, travel.Approving(confirm=travel.SoldOut()))
    travel.run(app, travel.Approved(by=SECRET), travel.Requested())
    assert flow.calls == ["quote", "approval", "confirm", "undo quote", "on_rejected"]
    assert (app.sagas.get(travel.Trip, 1).ticket, holding(app, SECRET)) == (SECRET, set())
    assert operations_of(app).reencrypt(dry_run=True).remaining == 0


def test_the_values_of_an_edit_to_a_row_are_encrypted(apps):
    app = apps(encryption_keys=[NEW])
    app.consumer("invoices").saga(Invoicing()).build()
    app.create(Invoice.metadata)
    app.post(Happened())
    app.run_until_idle()
    operations_of(app).edit("invoices", 1, {"note": SECRET}, "a note")
    assert holding(app, SECRET) == set()


def test_a_document_that_a_handler_only_reads_is_not_written_again(apps):
    app, seen = start(apps, [NEW]), []
    book(app, "a")
    [before] = app.scalars(select(TABLES.documents.c.body))
    reader = apps(encryption_keys=[NEW])

    def read(message: StayBooked, ctx):
        seen.append(current_saga(Stay).state.guest)

    reader.consumer("reader").handler(read).hook(SagaHook(Stay, StayBooked)).build()
    book(reader, "a")
    assert seen == [SECRET]
    assert app.scalars(select(TABLES.documents.c.body)) == [before]


@pytest.mark.parametrize("keys", [NEW, [], ["a password"], [None]], ids=["bare", "empty", "no key", "unset"])
def test_keys_that_cannot_be_used_are_refused_without_being_shown(keys):
    with pytest.raises(ConfigurationError, match="encryption_keys") as refusal:
        Relayer("sqlite://", encryption_keys=keys)
    assert NEW not in str(refusal.value)
    assert "a password" not in str(refusal.value)


def test_a_reply_that_waits_for_its_key_keeps_the_time_limit_from_passing(apps):
    old, both = apps(encryption_keys=[OLD]), apps(encryption_keys=[NEW, OLD])
    for each in (old, both):
        travel.serve(each, travel.Approving())
    travel.run(old, travel.Requested())
    both.post(travel.Approved())
    outbox = TABLES.outbox
    [sent_at] = old.scalars(select(outbox.c.due_at).where(outbox.c.timeout.is_(None)))
    old.execute(update(outbox).where(outbox.c.timeout.is_not(None)).values(due_at=sent_at + timedelta(seconds=4)))
    old.run_until_idle()
    reply, limit = old.scalars(select(outbox.c.due_at).order_by(outbox.c.timeout.is_not(None)))
    assert limit > max(reply, sent_at + timedelta(seconds=4))
