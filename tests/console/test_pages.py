"""What the console shows."""

import re
from contextlib import closing

import pytest

from relayer_sagas import Relayer
from relayer_sagas.console.pages import PAGE
from tests.console.desk import MARKUP, Desk, Notified, Opened, async_twin
from tests.console.visitor import ROOT, Visitor, text_of
from tests.support.processes import free_port


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_stuck_saga_is_found_explained_and_repaired(each_desk, is_async):
    desk = each_desk
    with Visitor(async_twin(desk.url) if is_async else desk.app) as visitor:
        overview = text_of(visitor.open("/"))
        assert "Dead letters 3" in overview
        assert "ticket 3 0 0 0" in overview
        page = visitor.open("/search", key=" c ")
        assert "Stuck. The tickets.notify that it sent to mail is dead letter" in text_of(page)
        assert "TimeoutError: no mail: slow" in text_of(page)
        assert "State note slow" in text_of(page)
        assert "notifying it is here" in text_of(page)
        assert "in notify" in text_of(visitor.follow(page, "Traceback"))
        desk.mailer.is_broken = False
        assert "1 dead letter replayed." in text_of(visitor.submit(page))
        desk.app.run_until_idle()
        after = text_of(visitor.get(page.url))
        assert "It has ended as completed. It waits for nothing." in after
        assert "replayed" not in after
        assert "notifying 2 sagas here" in text_of(visitor.open("/diagram"))
    assert desk.dead() == ["a", "b"]


def test_a_saga_that_has_ended_shows_its_dead_letter_but_is_not_called_stuck(desk, visitor):
    desk.send(Notified(ticket="a"))
    text = text_of(visitor.open("/saga", name="ticket", key="a"))
    assert "It has ended as completed. The tickets.notify that it sent to mail is dead letter" in text
    assert "Stuck" not in text


def test_dead_letters_are_grouped_by_error_and_can_be_filtered(visitor):
    page = visitor.open("/dead-letters")
    assert re.search("2 ConnectionError tickets.notify for mail.*1 TimeoutError tickets.notify", text_of(page))
    assert "ConnectionError" not in text_of(visitor.follow(page, "TimeoutError"))
    assert "No dead letter matches." in text_of(visitor.open("/dead-letters", containing="%"))


def test_long_lists_come_in_pages(desk, visitor):
    desk.send(*(Opened(ticket=f"t{number:03}") for number in range(PAGE)))
    for path in ("/sagas", "/dead-letters"):
        first = visitor.open(path)
        second = visitor.follow(first, "Next page")
        assert [len(re.findall(r"\bt\d{3}\b", text_of(page))) for page in (first, second)] == [PAGE - 3, 3]
        assert "Next page" not in second.text


def test_a_long_timeline_starts_at_its_newest_entries(desk, visitor):
    desk.send(*(Opened(ticket="a", note=f"n{number}.") for number in range(PAGE)))
    newest = visitor.open("/saga", name="ticket", key="a")
    assert f"n{PAGE - 1}." in newest.text
    assert "Sent tickets.notify" not in text_of(newest)
    assert "Sent tickets.notify" in text_of(visitor.follow(newest, "← Earlier"))


def test_sagas_are_filtered_by_status_and_idle_time(desk, visitor):
    desk.send(Notified(ticket="b"))
    assert re.findall(r"key=(\w)", visitor.open("/sagas", status="active").text) == ["a", "c"]
    assert "No saga matches." in text_of(visitor.open("/sagas", idle=3600))


def test_a_key_that_several_tenants_have_offers_each(desk, visitor):
    desk.send(Opened(ticket="a", note="theirs"), tenant="acme")
    links = re.findall(rf'href="({ROOT}/saga\?[^"]*)"', visitor.open("/search", key="a").text)
    pages = [visitor.get(link.replace("&amp;", "&")) for link in links]
    assert ["theirs" in page.text for page in pages] == [False, True]


def test_a_saga_that_has_not_started_is_found_by_the_message_held_for_it(desk, visitor):
    desk.send(Notified(ticket="early"))
    assert "The incoming tickets.notified has been held" in text_of(visitor.open("/search", key="early"))
    assert "No saga has this key." in text_of(visitor.open("/search", key="never"))


def test_the_diagram_lists_differences_and_can_be_downloaded(visitor):
    page = visitor.open("/diagram")
    assert "Declared but not seen: tickets.notified from notifying to completed." in text_of(page)
    assert "after tickets.opened" in text_of(visitor.follow(page, "Show history alone"))
    for words, start in [("SVG", "<svg"), ("Mermaid", "flowchart"), ("Graphviz", "digraph")]:
        download = visitor.follow(page, words)
        assert download.text.startswith(start)
        assert download.headers["content-disposition"].startswith("attachment")


def test_stored_text_stays_text_on_every_page(desk, visitor):
    desk.send(Opened(ticket=MARKUP, note=f"{MARKUP}\u202e\x1b[2J"), tenant=MARKUP, headers={"x": MARKUP}, id=MARKUP)
    saga = visitor.open("/search", key=MARKUP)
    pages = [saga, *(visitor.follow(saga, words) for words in ("Traceback", "Discard", "Reject"))]
    pages += [visitor.open("/sagas", key=MARKUP), visitor.open("/dead-letters", containing=MARKUP)]
    pages += [visitor.open("/saga", name="ticket", key=f"{MARKUP}!"), visitor.open("/search", key=f"{MARKUP}!")]
    for page in pages:
        assert "<script>alert(1)</script>" in text_of(page)
        assert not re.search("<script|<img|\u202e|\x1b", page.text)
    assert r"\u202e\x1b[2J" in text_of(saga)


def test_a_large_body_is_cut_on_the_page_and_whole_in_the_download(desk, visitor):
    desk.send(Opened(ticket="big", note="é" * 500_000))
    letter = desk.app.dead_letters.find()[-1]
    page = visitor.open("/dead-letter", id=letter.id)
    assert "more bytes" in page.text
    assert len(page.text) < 150_000
    assert visitor.follow(page, "Download").content == letter.envelope.body


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("/nowhere", 404, "no such page"),
        ("/saga?name=ticket", 400, "lacks its 'key'"),
        ("/saga?name=nope&key=a", 404, "This application has: ticket."),
        ("/saga?name=ticket&key=a&before=x", 400, "whole number"),
        ("/saga?name=ticket&key=%00", 400, "key"),
        ("/sagas?status=odd", 400, "status is one of"),
        ("/sagas?after=%FF", 400, "does not mark a page"),
        ("/dead-letters?consumer=%00", 400, "must be text"),
        ("/dead-letters?after=-1", 400, "whole number"),
        ("/dead-letter?id=99999999999999999999", 404, "dead letter"),
        ("/diagram?format=png", 400, "one of mermaid, dot, svg"),
    ],
)
def test_a_wrong_address_is_explained(visitor, address, status, words):
    page = visitor.get(ROOT + address)
    assert page.status_code == status
    assert words in text_of(page)


def test_an_application_with_nothing_in_it_has_every_page(sqlite_url):
    with closing(Relayer(sqlite_url)) as app, Visitor(app) as visitor:
        missing = visitor.open("/")
        assert missing.status_code == 500
        assert "create_tables" in text_of(missing)
        app.create_tables()
        for path in ("/", "/sagas", "/dead-letters", "/diagram"):
            assert re.search("has no consumers|has no sagas|no dead letters", text_of(visitor.open(path)))


def test_an_outage_is_a_page_that_holds_no_password():
    desk = Desk(f"postgresql://shop:hunter2@127.0.0.1:{free_port()}/shop")
    with closing(desk.app), Visitor(desk.app) as visitor:
        page = visitor.open("/")
    assert page.status_code == 503
    assert "hunter2" not in page.text
