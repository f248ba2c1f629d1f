"""Replaying, discarding and rejecting."""

import pytest

from tests.console.desk import Opened, Ticket
from tests.console.visitor import ROOT, text_of


@pytest.mark.parametrize("verb", ["Replay", "Discard"])
def test_a_group_is_changed_only_as_far_as_the_operator_was_shown(desk, visitor, verb):
    question = visitor.follow(visitor.open("/dead-letters", error_type="ConnectionError"), verb)
    assert f"{verb} 2 dead letters?" in text_of(question)
    desk.send(Opened(ticket="later"))
    assert desk.dead() == ["a", "b", "c", "later"]
    assert f"2 dead letters {verb.lower()}ed." in text_of(visitor.submit(question))
    assert desk.dead() == ["c", "later"]
    desk.mailer.is_broken = False
    desk.app.run_until_idle()
    assert desk.app.sagas.get(Ticket, "a").is_completed == (verb == "Replay")


def test_a_second_click_says_what_the_first_did_and_another_page_that_nothing_changed(desk, visitor):
    page, other = (visitor.open("/saga", name="ticket", key="a") for _ in range(2))
    visitor.submit(page)
    assert "1 dead letter replayed." in text_of(visitor.submit(page))
    assert "Nothing changed." in text_of(visitor.submit(other))
    assert desk.app.run_until_idle() == 1


def test_a_change_to_many_needs_the_moment_of_its_confirmation(desk, visitor):
    visitor.open("/")
    for query in ("", "?id=", "?as_of=soon", "?as_of=2999-01-01"):
        answer = visitor.post(f"{ROOT}/discard{query}", data={"csrf": visitor.cookies["relayer_csrf"]})
        assert answer.status_code == 400
    assert desk.dead() == ["a", "b", "c"]


def test_rejecting_takes_a_reason_which_the_timeline_then_shows(desk, visitor):
    question = visitor.follow(visitor.open("/saga", name="ticket", key="a"), "Reject")
    assert visitor.submit(question, reason=" ").status_code == 400
    page = visitor.submit(question, reason="asked to cancel ✓")
    desk.app.run_until_idle()
    assert desk.app.sagas.get(Ticket, "a").saga_status == "rejected"
    assert "Reason: asked to cancel ✓" in text_of(visitor.get(page.url))
    assert "It is rejected, and only an active saga can be rejected." in text_of(
        visitor.submit(question, reason="again")
    )


def test_each_change_is_logged_with_who_asked_on_lines_that_input_cannot_forge(visitor, caplog):
    visitor.submit(visitor.open("/discard", error_type="TimeoutError"))
    visitor.submit(visitor.open("/reject", name="ticket", key="a"), reason="x\n'root' did it")
    lines = [record.getMessage() for record in caplog.records if record.name == "relayer_sagas.console"]
    assert lines[0].startswith("'kim' at 'testclient' asked the console to discard dead letters: {'error_type': 'Timeo")
    assert lines[1] == "For 'kim', the console discarded 1 dead letter."
    assert "reject a saga: {'name': 'ticket', 'key': 'a'" in lines[2]
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("back", ["https://elsewhere.invalid/", "//elsewhere.invalid", f"{ROOT}/saga/../../x"])
def test_a_change_leads_back_only_to_the_console(desk, visitor, back):
    question = visitor.open("/replay", id=desk.app.dead_letters.find()[0].id, back=back)
    visitor.follow_redirects = False
    assert visitor.submit(question).headers["location"] == f"{ROOT}/dead-letters"
