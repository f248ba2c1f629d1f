"""Sending, editing, completing and firing by hand."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

from relayer_sagas import MessageError, RepairRefusedError, SagaNotFoundError, step
from relayer_sagas.operations.typed_values import Typed
from tests.flows import travel
from tests.operations.invoices import Address, Happened, Invoice, Invoicing, Stage, Stay, StayBooked, serve
from tests.operations.shop import Booked
from tests.support.apps import Event, together
from tests.support.operating import operations_of
from tests.support.processes import wait_until

PAYER = UUID("0190a000-0000-7000-8000-000000000001")


def invoice(app):
    return app.sagas.get(Invoice, 1)


def test_values_are_read_as_people_type_them(app):
    serve(app)
    operations = operations_of(app)
    for column, text, value in [
        ("total", "19.90", Decimal("19.90")),
        ("total", " 7 ", Decimal(7)),
        ("stage", "PAID", Stage.PAID),
        ("stage", "draft", Stage.DRAFT),
        ("stage", "p", Stage.PAID),
        ("due", "2030-01-31", date(2030, 1, 31)),
        ("due", "null", None),
        ("tags", '["a", "ü"]', ["a", "ü"]),
        ("note", "null", None),
        ("note", '"null"', "null"),
        ("note", "007", "007"),
        ("note", "'; --", "'; --"),
        ("note", "", ""),
        ("email", "Kim@Example.org", "kim@example.org"),
        ("is_open", "False", False),
        ("is_open", "yes", True),
        ("payer", str(PAYER).upper(), PAYER),
        ("reminders", "3", 3),
    ]:
        operations.edit("invoices", 1, {column: Typed(text)}, "a test")
        assert getattr(invoice(app), column) == value, (column, text)
    operations.edit("invoices", "1", {"paid_at": "2030-01-31T09:00+02:00", "remark": "by its column"}, "a test")
    assert invoice(app).paid_at.astimezone(UTC if invoice(app).paid_at.tzinfo else None).hour == 7
    assert invoice(app).note == "by its column"
    operations.edit("invoices", 1, {"note": "null", "due": date(2031, 1, 1), "stage": Stage.DRAFT}, "from Python")
    assert (invoice(app).note, invoice(app).due, invoice(app).stage) == ("null", date(2031, 1, 1), Stage.DRAFT)


def test_a_wrong_column_or_value_is_named_and_nothing_changes(app):
    serve(app)
    operations = operations_of(app)
    before = operations.saga("invoices", 1)
    for column, text, why in [
        ("totl", "1", "no such column. Those that can be are: total, stage"),
        ("id", "2", "part of the saga's key"),
        ("saga_status", "completed", "the library keeps it"),
        ("saga_version", "9", "the library keeps it"),
        ("letters", "9", "the database computes it"),
        ("total", "19,90", "valid decimal"),
        ("total", "19.905", "2 decimal places"),
        ("total", "1000000", "6 digits"),
        ("total", "NaN", "finite"),
        ("total", "null", "cannot be null"),
        ("stage", "SENT", "DRAFT"),
        ("due", "31.01.2030", "ISO 8601"),
        ("due", "2030", "ISO 8601"),
        ("paid_at", "2030-01-31T09:00", "needs a time zone"),
        ("tags", "['a']", "must be JSON"),
        ("tags", "[1]", "valid string"),
        ("note", "x" * 21, "holds 20"),
        ("note", "a\0b", "cannot store"),
        ("email", "nobody", "an address has an @"),
        ("is_open", "perhaps", "boolean"),
        ("reminders", "1.5", "integer"),
        ("reminders", "9" * 30, "refused"),
        ("reminders", "-1", "reminders_not_negative"),
    ]:
        with pytest.raises(MessageError) as refusal:
            operations.edit("invoices", 1, {"payer": str(PAYER), column: Typed(text)}, "a test")
        assert column in str(refusal.value), text
        assert why in str(refusal.value)
    with pytest.raises(MessageError, match="Give a reason"):
        operations.edit("invoices", 1, {"total": "2"}, " ")
    with pytest.raises(SagaNotFoundError):
        operations.edit("invoices", 2, {"total": "2"}, "a test")
    after = operations.saga("invoices", 1)
    assert (after.saga.state, after.saga.version, after.history) == (before.saga.state, 1, before.history)


def test_an_edit_is_recorded_with_all_that_it_changed_and_is_never_compensated(app):
    saga, operations = serve(app), operations_of(app)
    changes = operations.edit("invoices", 1, {"total": "19.90", "reminders": "2"}, "ticket 12", by="kim")
    assert changes == {"total": ("1.00", "19.90"), "reminders": (0, 2), "letters": (1, 3), "updates": (0, 1)}
    entry = operations.saga("invoices", 1).history[-1]
    assert (entry.role, entry.by, entry.reason, entry.message.action) == ("repair", "kim", "ticket 12", "edit")
    assert dict(entry.message.changes) == changes
    assert abs(entry.time - datetime.now(UTC)) < timedelta(minutes=5)
    assert invoice(app).saga_version == 2

    operations.reject("invoices", 1, "void")
    app.run_until_idle()
    assert saga.undone == [Happened()]
    assert (invoice(app).saga_status, invoice(app).total) == ("rejected", Decimal("19.90"))
    assert operations.check().ok


def test_an_edit_wakes_a_held_message(app):
    serve(app)
    app.post(Happened(do="close"))
    app.run_until_idle()
    operations_of(app).edit("invoices", 1, {"stage": "PAID"}, "paid in cash")
    app.run_until_idle()
    assert invoice(app).is_completed


def test_an_edit_mends_a_value_that_the_code_cannot_load(sqlite_url, api, apps):
    app = apps(sqlite_url)  # which has no type of its own for an enum
    serve(app)
    app.execute("UPDATE invoices SET stage = 'GONE'")
    assert operations_of(app).edit("invoices", 1, {"stage": "PAID"}, "a bad deploy")["stage"] == ("GONE", "p")
    assert invoice(app).stage is Stage.PAID


def test_a_document_is_edited_under_its_own_rules(app):
    serve(app)
    app.post(StayBooked(id="a", guest="Kim"))
    app.run_until_idle()
    operations = operations_of(app)
    with pytest.raises(MessageError, match=r"arrives.*it ends before it begins"):
        operations.edit("stay", "a", {"arrives": "2030-02-01"}, "moved")
    with pytest.raises(MessageError, match="no such field"):
        operations.edit("stay", "a", {"guets": "Lee"}, "moved")
    changes = {"arrives": "2030-02-01", "leaves": "2030-02-03", "guestName": "Lee", "address": '{"city": "Oslo"}'}
    assert operations.edit("stay", "a", changes, "moved")["guest"] == ("Kim", "Lee")
    stay = app.sagas.get(Stay, "a")
    assert (stay.guest, stay.leaves, stay.address) == ("Lee", date(2030, 2, 3), Address(city="Oslo"))


def test_a_repair_keeps_to_its_tenant(shop, ops):
    for tenant in ("north", "south"):
        shop.run(Booked("A", 7), tenant=tenant)
    assert ops.erase("seats", ("A", 7), tenant="north").status == "completed"
    assert [each.tenant for each in ops.find_sagas('["A",7]')] == ["south"]
    assert len(ops.saga("seats", ("A", 7), tenant="south").history) == 1


def test_a_repair_made_for_an_older_version_is_refused(app):
    serve(app)
    operations = operations_of(app)
    app.post(Happened(do="remind"))
    app.run_until_idle()
    for repair in (
        lambda: operations.edit("invoices", 1, {"total": "2"}, "why", version=1),
        lambda: operations.complete("invoices", 1, "why", version=1),
        lambda: operations.reject("invoices", 1, "why", version=1),
        lambda: operations.fire("invoices", 1, "reminder", version=1),
        lambda: operations.erase("invoices", 1, force=True, version=1),
    ):
        with pytest.raises(RepairRefusedError, match="version"):
            repair()
    detail = operations.saga("invoices", 1)
    assert (detail.saga.version, len(detail.history), len(detail.waiting)) == (2, 2, 1)
    assert operations.complete("invoices", 1, "why", version=2)


@pytest.mark.parametrize("batch", [1, 8])
def test_an_edit_that_races_a_delivery_loses_neither(server_app, batch):
    app, loaded, edited = server_app, Event(), Event()
    app.consumer("invoices").saga(Invoicing(lambda: (loaded.set(), edited.wait()))).batch(batch).build()
    app.create(Invoice.metadata)
    app.post(Happened())
    app.run_until_idle()
    app.post(Happened(do="remind"), Happened(do="remind"))

    def edit():
        loaded.wait()
        operations_of(app).edit("invoices", 1, {"reminders": "10", "total": "5"}, "a race")
        edited.set()

    together(app.run_until_idle, edit)
    assert (invoice(app).reminders, invoice(app).total) == (12, 5)
    assert app.dead_letters.find() == []


def test_completing_ends_a_saga_once_and_cancels_its_timeouts(app):
    serve(app)
    operations = operations_of(app)
    assert operations.complete("invoices", 1, "settled by phone", by="kim")
    assert not operations.complete("invoices", 1, "again")
    detail = operations.saga("invoices", 1)
    assert (detail.saga.status, detail.saga.version, detail.waiting) == ("completed", 2, ())
    assert [(each.role, each.by, each.reason) for each in detail.history[1:]] == [("repair", "kim", "settled by phone")]
    assert app.scalars("SELECT name FROM relayer_timeouts") == []


def test_firing_makes_a_timeout_due_once(app):
    serve(app)
    operations = operations_of(app)
    with pytest.raises(MessageError, match=r"no timeout or sleep named 'remindr'. It has: 'reminder'"):
        operations.fire("invoices", 1, "remindr")
    assert operations.fire("invoices", 1, "reminder", by="kim")
    assert not operations.fire("invoices", 1, "reminder")
    app.run_until_idle()
    assert invoice(app).reminders == 1
    _, fired, _ = operations.saga("invoices", 1).history
    assert (fired.by, fired.message.timeout) == ("kim", "reminder")


def test_a_running_worker_takes_a_fired_timeout_without_polling(app):
    serve(app)
    with app.worker(poll_interval=timedelta(hours=1)):
        app.post(Happened(do="remind"))
        wait_until(lambda: invoice(app).reminders == 1)
        operations_of(app).fire("invoices", 1, "reminder")
        wait_until(lambda: invoice(app).reminders == 2)


class Resting(travel.TripFlow):
    @step(after=travel.DAY)
    def rest(self, trip, ctx):
        self.do("rest", trip, ctx)

    @step(on=travel.Approved, within=travel.DAY)
    def approval(self, trip, message, ctx):
        self.do("approval", trip, ctx)


def test_a_flows_sleep_and_wait_are_fired_by_the_name_of_their_step(app):
    flow, operations = travel.serve(app, Resting()), operations_of(app)
    travel.run(app, travel.Requested())
    assert operations.fire("trips", 1, "rest")
    travel.run(app)
    assert (flow.calls, travel.standing(app)) == (["rest"], ("active", "approval"))
    assert operations.fire("trips", 1, "approval")
    assert travel.run(app).saga_status == "rejected"


@pytest.mark.parametrize("fired", [0, 1])
def test_a_completed_flow_runs_no_more_steps_and_leaves_nothing(app, fired):
    flow, operations = travel.serve(app, Resting()), operations_of(app)
    travel.run(app, travel.Requested())
    if fired:
        operations.fire("trips", 1, "rest")
        travel.run(app)
    assert operations.complete("trips", 1, "done by hand")
    travel.run(app)
    assert (flow.calls, travel.standing(app)) == (["rest"] * fired, ("completed", None))
    assert (travel.queued(app), app.dead_letters.find()) == ([], [])


def test_json_is_validated_as_its_message_and_sent(app):
    serve(app)
    operations = operations_of(app)
    for type, body, why in [
        ("stay.boked", "{}", "no message type named 'stay.boked'. This application has: invoice.event, stay.booked"),
        ("stay.booked", "{'id': 'a'}", "must be JSON"),
        ("stay.booked", "{}", "id"),
        ("stay.booked", '{"id": "a", "gest": "Kim"}', "no field 'gest'"),
        ("stay.booked", {"id": "a", "guest": "K" * 31}, "at most 30"),
        ("stay.booked", b"\xff", "UTF-8"),
    ]:
        with pytest.raises(MessageError, match=why):
            operations.send(type, body)
    assert operations.send("stay.booked", '\ufeff{"id": "a", "guest": "Zoë"}\r\n'.encode(), id="once") == "once"
    operations.send("StayBooked", {"id": "a", "guest": "a repeat"}, id="once")
    operations.send("stay.booked", {"id": "b"}, after=timedelta(hours=1))
    app.run_until_idle()
    assert (app.sagas.get(Stay, "a").guest, app.sagas.get(Stay, "b")) == ("Zoë", None)


def test_a_duration_can_be_set_and_a_value_that_comes_back_changed_is_refused(app):
    serve(app)
    operations = operations_of(app)
    operations.edit("invoices", 1, {"grace": "PT5M"}, "more time")
    with pytest.raises(MessageError, match="calls_at cannot be set"):
        operations.edit("invoices", 1, {"grace": "PT6M", "calls_at": "09:00+02:00"}, "abroad")
    assert app.sagas.get(Invoice, 1).grace == timedelta(minutes=5)


def test_send_refuses_a_mistyped_name_at_any_depth(app):
    serve(app)
    with pytest.raises(MessageError, match=r"stay\.booked\.addresses has no field 'zip'"):
        operations_of(app).send("stay.booked", '{"id": "a", "addresses": [{"city": "Bern", "zip": 1}]}')
