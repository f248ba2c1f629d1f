"""Who gets in, and what they may change."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, HTTPException
from starlette.authentication import SimpleUser, UnauthenticatedUser
from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.testclient import TestClient

from relayer_sagas import ConfigurationError
from relayer_sagas.console import Console
from relayer_sagas.console.application import _CHANGES, _PAGES
from relayer_sagas.operations import Operations
from tests.console.visitor import ROOT, Visitor, text_of


async def refuse_later(request):
    return False


def crash(request):
    raise RuntimeError("password=hunter2")


def challenge(request):
    raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})


def test_a_console_cannot_be_made_without_authorization(desk):
    with pytest.raises(TypeError, match="authorize"):
        Console(desk.app)
    with pytest.raises(ConfigurationError, match="needs authorize="):
        Console(desk.app, authorize=None)


@pytest.mark.parametrize(
    ("authorize", "status"),
    [
        (lambda request: False, 403),
        (lambda request: None, 403),
        (lambda request: "", 403),
        (refuse_later, 403),
        (lambda request: refuse_later(request), 403),
        (lambda request: object(), 500),
        (crash, 500),
        (challenge, 401),
        (lambda request: RedirectResponse("/login"), 307),
    ],
)
def test_only_a_clear_yes_admits_a_request(desk, authorize, status):
    token = "0" * 64
    with Visitor(desk.app, authorize) as visitor:
        visitor.follow_redirects, visitor.cookies["relayer_csrf"] = False, token
        query = {"id": desk.app.dead_letters.find()[0].id, "name": "ticket", "key": "a"}
        answers = [visitor.open(path, **query) for path in (*_PAGES, *_CHANGES)]
        answers += [visitor.post(ROOT + path, params=query, data={"csrf": token}) for path in _CHANGES]
    for answer in answers:
        assert answer.status_code == status
        assert answer.headers.get("www-authenticate") == ("Basic" if status == 401 else None)
        assert "ticket" not in answer.text
        assert "hunter2" not in answer.text
    assert desk.dead() == ["a", "b", "c"]


def test_it_mounts_in_fastapi_and_the_callback_sees_that_application(desk):
    async def authorize(request):
        return request.headers.get("x-user") in request.app.state.staff

    api = FastAPI()
    api.state.staff = {"kim"}
    api.mount("/admin/sagas", Console(desk.app, authorize=authorize))
    assert TestClient(api).get("/admin/sagas").status_code == 403
    assert 'href="/admin/sagas/dead-letters"' in TestClient(api, headers={"x-user": "kim"}).get("/admin/sagas").text


@pytest.mark.parametrize(
    "forgery",
    [
        {"csrf": ""},
        {"csrf": "0" * 64},
        {"csrf": "é"},
        {"headers": {"sec-fetch-site": "cross-site"}},
        {"headers": {"sec-fetch-site": "same-site"}},
        {"headers": {"origin": "http://testserver:81"}},
        {"headers": {"origin": "null"}},
        {"headers": {"cookie": "relayer_csrf="}, "csrf": ""},
    ],
)
def test_a_change_must_come_from_the_consoles_own_form(desk, visitor, forgery):
    question = visitor.open("/discard")
    assert visitor.submit(question, **forgery).status_code == 403
    assert desk.dead() == ["a", "b", "c"]
    assert visitor.submit(question, headers={"origin": "http://testserver"}).status_code == 200
    assert desk.dead() == []


def test_a_form_from_one_process_is_good_in_another(desk, visitor):
    question = visitor.open("/discard")
    with Visitor(desk.app) as other:
        other.cookies = visitor.cookies
        assert other.submit(question).status_code == 200
    assert desk.dead() == []


def test_an_oversized_form_and_other_methods_change_nothing(desk, visitor):
    assert visitor.submit(visitor.open("/discard"), padding="x" * 100_000).status_code == 413
    assert visitor.delete(f"{ROOT}/discard").status_code == 405
    assert visitor.post(f"{ROOT}/dead-letters").headers["allow"] == "GET, HEAD"
    assert desk.dead() == ["a", "b", "c"]


def name_for(path, desk):
    return Operations(desk.app).status()[0].consumer if path == "/pause" else "ticket"


def test_a_read_only_console_offers_no_change_and_refuses_each(desk, visitor):
    form = visitor.open("/reject", name="ticket", key="a")
    with Visitor(desk.app, read_only=True) as reader:
        reader.cookies = visitor.cookies
        saga = reader.open("/saga", name="ticket", key="a")
        for page in (saga, reader.follow(saga, "Traceback"), reader.open("/dead-letters")):
            assert "ConnectionError" in page.text
            assert not [path for path in _CHANGES if ROOT + path in page.text]
        for path in _CHANGES:
            question = SimpleNamespace(text=form.text.replace("/reject?", f"{path}?"))
            assert "read-only" in text_of(reader.submit(question, reason="because"))
    assert desk.dead() == ["a", "b", "c"]
    assert desk.app.run_until_idle() == 0


def test_no_answer_may_be_stored_framed_or_run_a_script(desk, visitor):
    visitor.follow_redirects = False
    query = {"id": desk.app.dead_letters.find()[0].id, "name": "ticket", "key": "a"}
    for path in (*_PAGES, *_CHANGES, "/nowhere"):
        headers = visitor.open(path, **query).headers
        assert headers["cache-control"] == "no-store"
        assert headers["content-security-policy"].startswith("default-src 'none'; style-src 'sha256-")
        assert "frame-ancestors 'none'" in headers["content-security-policy"]


def test_the_manuals_authorize_turns_strangers_away(desk):
    manual = (Path(__file__).parents[2] / "docs/console.md").read_text()
    exec(re.search(r"def staff_name.*?\n\n", manual, re.DOTALL)[0], names := {"Request": Request})
    member = SimpleUser("kim")
    member.is_staff = True
    users = [UnauthenticatedUser(), SimpleUser("lee"), member]
    assert [names["staff_name"](Request({"type": "http", "user": each})) for each in users] == [False, False, "kim"]
