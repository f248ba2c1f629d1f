"""The forms that change one saga, and pages that must not mislead."""

import html
import re
from contextlib import closing

import pytest

from relayer_sagas import Relayer
from relayer_sagas.operations import DeadLetterFilter, Operations
from tests.console.desk import MARKUP, Opened, Ticket, async_twin
from tests.console.visitor import ROOT, Visitor, text_of
from tests.flows import travel
from tests.flows.test_children import Parent, family
from tests.operations.invoices import Happened, Invoice, Invoicing
from tests.operations.shop import Booked, Booking, Event, Note, Shop
from tests.support.apps import SyncApp


@pytest.fixture
def shop(sqlite_url):
    shop = Shop(sqlite_url)
    shop.app.consumer("invoices").saga(Invoicing()).build()
    with closing(shop.app), Visitor(shop.app) as shop.visitor:
        shop.app.create_tables()
        yield shop


def filled(page, **typed):
    """The edit form's fields as a browser sends them."""
    inputs = re.findall(r'name="((?:set|was):[^"]*)" value="([^"]*)"', page.text)
    return {name: html.unescape(value) for name, value in inputs} | {f"set:{k}": v for k, v in typed.items()}


def test_an_edit_sets_only_what_was_typed_and_the_timeline_tells_it(shop):
    shop.run(Happened())
    form = shop.visitor.follow(shop.visitor.open("/saga", name="invoices", key=1), "Edit")
    assert {"set:id", "set:letters", "set:saga_status"}.isdisjoint(filled(form))
    page = shop.visitor.submit(form, reason=MARKUP, **filled(form, total="19.90"))
    assert "Edited by kim" in text_of(page)
    assert "total 1.00 → 19.90" in text_of(page)
    assert f"Reason: {MARKUP}" in text_of(page)
    assert "<script>" not in page.text
    changes = Operations(shop.app).saga("invoices", 1).history[-1].message.changes
    assert set(changes) - {"updates"} == {"total"}


def test_a_wrong_value_comes_back_in_the_form_with_its_cause(shop):
    shop.run(Happened())
    form = shop.visitor.open("/edit", name="invoices", key=1)
    again = shop.visitor.submit(form, reason="typo", **filled(form, total="5", email="nobody"))
    assert (again.status_code, filled(again)["set:email"]) == (400, "nobody")
    assert "an address has an @" in text_of(again)
    assert shop.app.sagas.get(Invoice, 1).total == 1
    shop.visitor.submit(again, reason="typo", **filled(again, email="b@example.org"))
    assert shop.app.sagas.get(Invoice, 1).total == 5


@pytest.mark.parametrize("path", ["/edit", "/complete", "/reject", "/fire", "/erase"])
def test_a_form_from_an_older_version_is_refused_and_shows_the_new_state(shop, path):
    shop.run(Happened())
    form = shop.visitor.open(path, name="invoices", key=1, timeout="reminder")
    Operations(shop.app).edit("invoices", 1, {"note": "moved on"}, "meanwhile")
    answer = shop.visitor.submit(form, reason="late", force="on", **filled(form, total="2"))
    assert answer.status_code == 409
    assert "The saga moved on" in text_of(answer)
    assert "moved on" in filled(answer).get("set:note", text_of(answer).partition("Version")[2])
    assert len(Operations(shop.app).saga("invoices", 1).history) == 2
    assert shop.visitor.submit(answer, reason="now", force="on", **filled(answer)).status_code == 200


@pytest.mark.parametrize("path", ["/edit", "/complete", "/reject", "/fire", "/erase"])
def test_a_form_for_a_saga_that_was_erased_meanwhile_says_that_there_is_none(shop, path):
    shop.run(Happened())
    form = shop.visitor.open(path, name="invoices", key=1, timeout="reminder")
    Operations(shop.app).erase("invoices", 1, force=True)
    answer = shop.visitor.submit(form, reason="late", force="on", **filled(form, total="2"))
    assert (answer.status_code, shop.count("invoices")) == (404, 0)


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/edit", "Edited."),
        ("/complete", "Completed."),
        ("/reject", "Rejected."),
        ("/fire", "Fired."),
        ("/erase", "The saga is erased."),
    ],
)
def test_a_form_sent_twice_acts_once_and_says_what_it_did(shop, path, said):
    shop.run(Happened())
    form = shop.visitor.open(path, name="invoices", key=1, timeout="reminder")
    for _ in range(2):
        assert said in text_of(shop.visitor.submit(form, reason="x", force="on", **filled(form, total="2")))
    assert shop.count("relayer_history") == (0 if path == "/erase" else 2)


def test_an_async_application_is_repaired_too(each_desk):
    with Visitor(async_twin(each_desk.url)) as visitor:
        form = visitor.open("/edit", name="ticket", key="a")
        visitor.submit(form, reason="x", **filled(form, note="urgent"))
        assert each_desk.app.sagas.get(Ticket, "a").note == "urgent"
        form = visitor.open("/erase", name="ticket", key="a")
        assert "1 dead letter" in text_of(form)
        assert visitor.submit(form).status_code == 409
        visitor.submit(form, force="on")
    assert each_desk.dead() == ["b", "c"]


def test_a_read_only_console_offers_no_repair_and_refuses_each(shop):
    shop.run(Happened())
    with Visitor(shop.app, read_only=True) as visitor:
        page = visitor.open("/saga", name="invoices", key=1)
        assert "…" not in text_of(page)
        for path in ("/edit", "/complete", "/reject", "/fire", "/erase"):
            address = f"{ROOT}{path}?name=invoices&key=1&timeout=reminder"
            form = {"csrf": visitor.cookies["relayer_csrf"], "reason": "x", "force": "on", "set:total": "2"}
            assert (visitor.get(address).status_code, visitor.post(address, data=form).status_code) == (403, 403)


@pytest.mark.parametrize("path", ["/reject", "/complete"])
def test_no_form_opens_to_end_a_saga_that_has_ended(shop, path):
    shop.run(Event(1, "complete"))
    page = shop.visitor.open(path, name="orders", key=1)
    assert "It is completed" in text_of(page)
    assert 'method="post"' not in page.text


def test_a_confirmation_lists_each_error_and_one_can_be_discarded_alone(shop):
    shop.run(Note("a", fail="503"), Note("b", fail="503"), Note("c", fail="400"))
    question = text_of(shop.visitor.open("/discard", error_type="ValueError"))
    assert re.search("2 . ValueError: 503 1 . ValueError: 400", question)
    assert "error=ValueError%3A+400" in shop.visitor.open("/dead-letters").text
    assert "1 dead letter discarded" in text_of(
        shop.visitor.submit(shop.visitor.open("/discard", error="ValueError: 400"))
    )


def test_a_charge_of_a_rejected_order_is_replayed_only_after_a_warning(shop):
    shop.broken.add("provider")
    shop.run(Event(7, "charge"), Event(8, "charge"))
    opened_before = shop.visitor.open("/saga", name="orders", key=8)
    Operations(shop.app).reject("orders", 8, "cancelled")
    shop.broken.clear()
    assert "has since been rejected" in text_of(shop.visitor.submit(opened_before))
    question = shop.visitor.open("/replay")
    assert "Replay 1 dead letter?" in text_of(question)
    assert "1 dead letter left out." in text_of(question)
    shop.visitor.submit(question)
    shop.run()
    assert shop.charged == [7]
    warning = shop.visitor.follow(shop.visitor.open("/replay"), "Include it")
    assert "nothing will undo" in text_of(warning)
    shop.visitor.submit(warning)
    shop.run()
    assert shop.charged == [7, 8]


def test_a_timeline_does_not_say_all_undone_after_a_discarded_undo(shop):
    shop.broken.add("undo")
    shop.run(Event(1), Event(1, "reject"))
    Operations(shop.app).discard(DeadLetterFilter())
    shop.broken.clear()
    shop.run()
    text = text_of(shop.visitor.open("/saga", name="orders", key=1))
    assert ("Ended with work not undone" in text, "All undone" in text) == (True, False)


def test_search_finds_and_names_every_tenant(shop):
    class Picky(Booking):
        def transition(self, seat, message, ctx):
            if ctx.envelope.tenant != "initech":
                raise ValueError("no such hall")

    with closing(Relayer(shop.url)) as shop.app:
        shop.app.consumer("seats").saga(Picky()).retry([]).build()
        for tenant in ("acme", "globex", "initech"):
            shop.run(Booked("a", 779), tenant=tenant)
    found = text_of(shop.visitor.open("/search", key='["a",779]'))
    assert (found.count("has not started"), "initech" in found) == (2, True)
    for text in (found, text_of(shop.visitor.open("/dead-letters"))):
        assert all(tenant in text for tenant in ("acme", "globex"))


def test_a_row_that_cannot_be_loaded_is_marked_among_the_rest(shop):
    shop.run(Happened(1), Happened(2))
    shop.sql("UPDATE invoices SET stage = 'DISPUTED' WHERE id = 2")
    assert text_of(shop.visitor.open("/sagas", name="invoices")).count("cannot be loaded") == 1
    assert "DISPUTED" in text_of(shop.visitor.open("/saga", name="invoices", key=2))


def test_keys_as_people_paste_and_choose_them(shop, desk, visitor):
    shop.run(Event(7))
    assert "key=7" in shop.visitor.open("/sagas", name="orders", key=" 7 ").text
    assert "does not fit" in text_of(shop.visitor.open("/sagas", name="orders", key="seven"))
    desk.send(Opened(ticket=""), Opened(ticket="山田\u3000太郎"))
    listing = visitor.open("/sagas", name="ticket")
    assert "山田\u3000太郎" in listing.text
    assert "Waiting for" in text_of(visitor.follow(listing, "(empty)"))


def test_an_action_leads_back_to_the_filter_and_the_page(desk, visitor):
    page = visitor.open("/dead-letters", error_type="ConnectionError", after=0)
    assert visitor.submit(visitor.follow(page, "Traceback")).url == page.url
    assert visitor.submit(visitor.follow(page, "Discard")).url == page.url


def test_flows_are_counted_by_step_and_parents_and_children_link_to_each_other(sqlite_url):
    with closing(SyncApp(sqlite_url)) as app:
        family(app, Parent())
        travel.run(app, travel.Requested())
        with Visitor(app.real) as visitor:
            assert "Active, by step book 0 confirmation 3" in text_of(visitor.open("/sagas", name="legs"))
            child = visitor.follow(visitor.open("/saga", name="trips", key=1), "legs 2")
            assert "legs 2 active at confirmation" in text_of(child)
            assert "Sagas that it started" in text_of(visitor.follow(child, "trips 1"))
