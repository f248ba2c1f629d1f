"""The commands that send a message, change one saga, or change the key."""

import getpass
from contextlib import closing
from decimal import Decimal

import pytest
from cryptography.fernet import Fernet

from relayer_sagas import Relayer, Saga, SagaDocument
from tests.operations.invoices import Invoice, Invoicing, Stage
from tests.operations.shop import Added, Charge, Event, Note, Shop


@pytest.fixture
def billing(cli, sqlite_url):
    with closing(Relayer(sqlite_url)) as app:
        app.consumer("invoices").saga(Invoicing()).build()
        app.create_tables()
        cli.module.app = app
        cli("send", "invoice.event", '{"id": 1}')
        app.run_until_idle()
        yield app


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_send_reads_a_file_as_editors_and_shells_save_it(cli, shop, encoding):
    cli("send", "note", "-", input='{"key": "Zoë"}\r\n'.encode(encoding))
    shop.run()
    assert shop.notes == ["Zoë"]


def test_send_takes_the_envelope_and_a_repeat_of_its_id_is_a_duplicate(cli, shop):
    for _ in range(2):
        assert cli.json("send", "note", '{"key": "a"}', "--id", "n-1", "--header", "trace=a=b") == {"id": "n-1"}
    cli("send", "note", '{"key": "later"}', "--after", "15m")
    cli("send", "note", '{"key": "much later"}', "--at", "2999-01-31T09:00Z")
    shop.run()
    assert shop.notes == ["a"]
    assert shop.count("relayer_outbox") == 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["noet", "{}"], "noet"),
        (["note", "{key: 1}"], "JSON"),
        (["note", "{}"], "key"),
        (["note", '{"key": "a", "fial": "x"}'], "fial"),
        (["note", '{"key": "a"}', "--at", "2030-01-31T09:00"], "zone"),
    ],
)
def test_send_refuses_what_would_not_arrive_as_typed(cli, shop, arguments, named):
    assert named in cli.error("send", *arguments, code=2)
    assert shop.count("relayer_outbox") == 0


def test_edit_takes_values_as_typed_and_show_tells_who_why_and_what(cli, billing):
    values = ["total=19.90", "stage = PAID", "due=2030-01-31", 'tags=["a"]', "note=null"]
    said = cli("sagas", "edit", "invoices", 1, *(f"--set={each}" for each in values), "--reason", "ticket 12")
    invoice = billing.sagas.get(Invoice, 1)
    assert (invoice.total, invoice.stage, invoice.tags, invoice.note) == (Decimal("19.90"), Stage.PAID, ["a"], None)
    shown = cli("sagas", "show", "invoices", 1)
    for text in (said, shown):
        assert '"1.00" -> "19.90"' in text
    assert f"{getpass.getuser()}  ticket 12" in shown
    changed = cli.json("sagas", "edit", "invoices", 1, "--set", "reminders=2", "--reason", "x")["changes"]
    assert changed["reminders"] == [0, 2]


@pytest.mark.parametrize(
    ("options", "code", "named"),
    [
        (["--set", "totl=1"], 2, "totl"),
        (["--set", "total=lots"], 2, "lots"),
        (["--set", "email=nobody"], 2, "an address has an @"),
        (["--set", "saga_status=completed"], 2, "saga_status"),
        (["--set", "total"], 2, "COLUMN=VALUE"),
        (["--set", "reminders=6"], 2, "twice"),
        (["--if-version", "9"], 1, "version"),
        (["--if-version", "c0ffee"], 1, "not c0ffee"),
    ],
)
def test_a_refused_edit_names_the_cause_and_changes_nothing(cli, billing, options, code, named):
    assert named in cli("sagas", "edit", "invoices", 1, "--set", "reminders=5", "--reason", "x", *options, code=code)
    assert billing.sagas.get(Invoice, 1).reminders == 0


def test_fire_and_complete(cli, billing):
    assert "reminder" in cli.error("sagas", "fire", "invoices", 1, "remnder", code=2)
    cli("sagas", "fire", "invoices", 1, "reminder", "--by", "kim")
    assert "already due" in cli.error("sagas", "fire", "invoices", 1, "reminder", code=1)
    billing.run_until_idle()
    cli("sagas", "complete", "invoices", 1, "--reason", "paid by hand")
    assert "already ended" in cli.error("sagas", "complete", "invoices", 1, code=1)
    invoice = billing.sagas.get(Invoice, 1)
    assert (invoice.reminders, invoice.saga_status) == (1, "completed")
    shown = cli("sagas", "show", "invoices", 1)
    assert all(each in shown for each in ("fire reminder", "kim", "paid by hand"))


def test_erase_needs_force_for_an_active_saga_and_its_dry_run_says_so(cli, shop):
    shop.run(Event(1, "wait"))
    planned = cli("sagas", "erase", "orders", 1, "--dry-run")
    assert all(each in planned for each in ("Would erase orders 1", "1 timeout", "needs --force"))
    assert "force" in cli.error("sagas", "erase", "orders", 1, code=1)
    report = cli.json("sagas", "erase", "orders", 1, "--force")
    assert (report["history"], report["timeouts"], shop.count("orders")) == (1, 1, 0)
    cli.error("sagas", "erase", "orders", 1, code=1)


@pytest.mark.parametrize(("answer", "code", "left"), [("y", 0, 0), ("n", 1, 1)])
def test_erase_asks_at_a_terminal(cli, shop, terminal, answer, code, left):
    shop.run(Event(1, "complete"))
    assert "Erase orders 1 for good (" in cli("sagas", "erase", "orders", 1, input=answer, code=code)
    assert shop.count("orders") == left


def test_reencrypt_exits_0_only_when_no_older_key_is_needed(cli, shop):
    old, new = Fernet.generate_key(), Fernet.generate_key()
    assert "encryption_keys" in cli.error("reencrypt", code=2)
    with closing((first := Shop(shop.url, encryption_keys=[old])).app):
        first.run(Added("c"), Note("a", fail="down"))
    with closing(Shop(shop.url, encryption_keys=[new]).app) as cli.module.app:
        assert "Keep the older keys, for 3 bodies" in cli("reencrypt", code=1)
    with closing(Shop(shop.url, encryption_keys=[new, old]).app) as cli.module.app:
        assert cli("reencrypt", "--dry-run") == "Would rewrite 3 bodies.\n"
        assert "Every stored body is under the first key." in cli("reencrypt")
        assert cli.json("reencrypt")["remaining"] == 0


@pytest.mark.parametrize("verb", ["replay", "discard", "list", "groups"])
@pytest.mark.parametrize(("option", "known"), [("--consumer", "payments"), ("--type", "order.charge")])
def test_an_unknown_name_in_a_filter_is_an_error(cli, shop, verb, option, known):
    line = cli.error("dead-letters", verb, option, "typo", code=2)
    assert "typo" in line
    assert known in line


def test_a_replay_says_what_it_skipped_and_how_to_include_it(cli, shop):
    shop.broken.add("provider")
    shop.run(Event(8, "charge"))
    cli("sagas", "reject", "orders", 8)
    shop.broken.clear()
    shop.run()
    assert "dead-letters replay" not in cli("sagas", "show", "orders", 8)
    assert "Skipped 1" in cli("dead-letters", "replay", "--all")
    assert "Replayed 1" in cli("dead-letters", "replay", "--all", "--even-if-rejected")


def test_a_question_lists_each_error_that_a_discard_would_take(cli, shop, terminal):
    shop.run(Note("a", fail="503"), Note("b", fail="503"), Note("c", fail="400"))
    question = cli("dead-letters", "discard", "--all", input="n", code=1)
    assert all(each in question for each in ("2: ValueError: 503", "1: ValueError: 400", "Discard 3 dead letters"))


def test_repeats_are_counted(cli, shop):
    class Payout(SagaDocument, name="payout"):
        pass

    class Paying(Saga[Payout, Added]):
        def create(self, message, ctx):
            return Payout()

        def transition(self, payout, message, ctx):
            for number in range(200):
                ctx.send(Charge(number))

    shop.app.consumer("payouts").saga(Paying()).build()
    shop.run(Added("1"))
    shown = cli("sagas", "show", "payout", 1)
    assert "order.charge \N{MULTIPLICATION SIGN}200" in shown
    assert max(map(len, shown.splitlines())) < 200
