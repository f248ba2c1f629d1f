import json
import os
import pty
import subprocess
import sys
from contextlib import closing
from itertools import count

import click
from click.testing import CliRunner

from examples.checkout.__main__ import main as example
from examples.checkout.audit import audit
from examples.checkout.shop import create_app
from relayer_sagas import Envelope, Relayer
from relayer_sagas.cli import main, output
from tests.console.desk import Desk, Opened, async_twin
from tests.operations.shop import Added, Charge, Event, Note
from tests.support.processes import ROOT, wait_until

HOSTILE = "\x1b]0;x\x07\x1b[2J\r\x9b\u202e"


def test_a_stuck_order_is_found_explained_and_finished_with_commands_alone(cli, url):
    def shop(*arguments):
        example.main([*arguments, "--url", url], standalone_mode=False)

    def work_until(condition):
        wait_until(lambda: cli("worker", "--until-idle") and condition(), interval=0.1, what=lambda: cli("status"))

    app = cli.module.app = create_app(url)
    shop("break")
    shop("place", "--orders", "1", "--seed", "2")  # a kettle, which is in stock, and a good card
    work_until(lambda: "1 dead letter." in cli("status"))

    [stuck] = cli.json("sagas", "list", "checkouts", "--status", "active")
    story = cli("sagas", "show", "checkouts", stuck["key"])
    assert "The payments.charge that it sent to payments is dead letter" in story
    assert "503: the payment provider is down" in story
    look, replay = (line.partition("run: ")[2].split() for line in story.splitlines()[-2:])
    assert "provider.py" in cli(*look)

    shop("mend")
    assert cli(*replay) == "Replayed 1 dead letter.\n"
    work_until(lambda: audit(app.engine).is_clean)

    assert "It has ended as completed. It waits for nothing." in cli("sagas", "show", "checkouts", stuck["key"])
    assert cli.json("dead-letters", "list") == []
    assert "can use all" in cli("check")


def test_each_command_works_on_an_async_application(cli, url):
    desk = Desk(url)
    with closing(desk.app):
        desk.app.create_tables()
        desk.send(*(Opened(ticket=ticket) for ticket in "abc"))
    cli.module.app = lambda: async_twin(url)

    assert "3 dead letters." in cli("status")
    assert [each["key"] for each in cli.json("sagas", "list", "ticket")] == list("abc")
    assert "is dead letter" in cli("sagas", "show", "ticket", "a")
    assert "notifying<br>3 sagas here" in cli("diagram")
    assert cli.json("check")["checked"]["dead letters"] == 3
    assert cli.json("health")["ok"]
    first, *_ = cli.json("dead-letters", "list")
    assert "no mail" in cli("dead-letters", "show", first["id"])
    assert cli.json("dead-letters", "discard", first["id"])["count"] == 1
    assert cli.json("dead-letters", "replay", "--all")["count"] == 2
    cli("sagas", "reject", "ticket", "a")
    cli("worker", "--until-idle")
    assert cli.json("purge", "--ended-sagas", "0")["sagas"] == 1


def test_long_work_shows_its_progress_apart_from_its_result(shop, monkeypatch):
    monkeypatch.setattr(output, "monotonic", count(step=60).__next__)
    shop.run(Event(1, "fail"), Event(2, "fail"), Event(3, "complete"))

    for arguments, line in [
        ("check", "2 dead letters"),
        ("dead-letters replay --all", "2 replayed"),
        ("purge --ended-sagas 0", "1 sagas"),
    ]:
        result = CliRunner().invoke(main, ["--app", "served:app", *arguments.split(), "--json"])
        assert line in result.stderr.splitlines()
        assert json.loads(result.stdout)


def test_json_lists_everything_and_a_table_pages(cli, shop, monkeypatch):
    monkeypatch.setattr(output, "LARGEST_PAGE", 2)
    shop.broken.add("provider")
    shop.run(*(Event(n, "charge") for n in range(5)))

    letters = cli.json("dead-letters", "list")
    assert [letter["key"] for letter in letters] == list("01234")
    assert (letters[0]["consumer"], letters[0]["type"]) == ("payments", "order.charge")
    assert letters[0]["error"] == "ConnectionError: provider is down"
    assert cli.json("dead-letters", "list", "--limit", 3) == letters[:3]
    assert cli.json("dead-letters", "show", letters[1]["id"])["envelope"]["body"] == '{"id":1}'
    assert cli.json("dead-letters", "groups")[0]["count"] == cli.json("status")[-1]["dead"] == 5

    first = cli("sagas", "list", "orders", "--limit", 3)
    rest = cli("sagas", "list", "orders", first.split()[-1])
    assert [line.split()[0] for line in rest.splitlines()] == ["KEY", "3", "4"]
    assert cli.json("sagas", "list", "orders", "--idle-for", "1h30m") == []
    assert cli.json("sagas", "list")[0]["active"] == 5

    shown = cli.json("sagas", "show", "orders", 2)
    assert (shown["status"], shown["state"], shown["is_stuck"]) == ("active", {"id": 2, "step": "charge"}, True)
    assert shown["history"][0]["sent"][0]["id"] == shown["waiting"][0]["message_id"]


def test_stored_text_cannot_steer_a_terminal_and_errors_show_no_password(cli, shop):
    shop.run(Note(HOSTILE, fail=f"{HOSTILE} amqp://me:hunter2@host"), Added(HOSTILE), Event(1, HOSTILE))
    shop.payments.deliver(Envelope("1", "order.charge", HOSTILE.encode() + b"\xff", headers={"h": HOSTILE}))
    ids = [letter["id"] for letter in cli.json("dead-letters", "list")]

    for arguments in [
        ("dead-letters", "list"),
        ("dead-letters", "groups"),
        ("dead-letters", "show", ids[1]),
        ("sagas", "list", "cart"),
        ("sagas", "show", "cart", HOSTILE, "--bodies"),
        ("sagas", "show", "orders", 1),
    ]:
        for shown in (cli(*arguments), cli(*arguments, "--json")):
            assert shown.replace("\n", "").isprintable() and "[2J" in shown and "hunter2" not in shown, arguments
    assert "amqp://me:***@host" in cli("dead-letters", "show", ids[0])


def test_ids_that_are_gone_fail_the_command_but_not_the_other_ids(cli, shop):
    shop.broken.add("provider")
    shop.run(Charge(1), Charge(2))

    assert "There is no dead letter 404" in cli("dead-letters", "replay", 1, 404, code=1)
    assert "There is no dead letter" in cli.error("dead-letters", "show", 1, code=1)
    assert "Would discard 1 dead letter." in cli("dead-letters", "discard", "--all", "--dry-run")
    assert (shop.count("relayer_outbox"), shop.count("relayer_dead_letters")) == (1, 1)
    assert cli.json("dead-letters", "replay", "--consumer", "payments")["count"] == 1


def test_only_what_was_counted_in_the_question_is_discarded(cli, shop, terminal, monkeypatch):
    shop.broken.add("provider")
    shop.run(Charge(1), Charge(2))
    assert "Discard 2 dead letters for good?" in cli("dead-letters", "discard", "--all", input="n\n", code=1)

    monkeypatch.setattr(click, "confirm", lambda *question, **options: shop.run(Charge(3)))
    assert "Discarded 2 dead letters." in cli("dead-letters", "discard", "--all")
    assert shop.count("relayer_dead_letters") == 1


def test_at_a_real_terminal_a_bulk_replay_asks_first(shop, tmp_path):
    shop.run(Event(1, "fail"))
    (tmp_path / "mine.py").write_text(f"from tests.operations.shop import Shop\napp = Shop({shop.url!r}).app")
    keyboard, stdin = pty.openpty()
    os.write(keyboard, b"n\n")
    command = [sys.executable, "-m", "relayer_sagas.cli", "--app", "mine:app", "dead-letters", "replay", "--all"]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}

    result = subprocess.run(command, stdin=stdin, capture_output=True, text=True, cwd=tmp_path, env=env, timeout=90)
    os.close(keyboard)
    os.close(stdin)

    assert "Replay 1 dead letter?" in result.stderr
    assert (result.returncode, shop.count("relayer_dead_letters")) == (1, 1)


def test_purge_says_that_a_key_can_start_again(cli, shop, terminal):
    shop.run(Event(1, "complete"))

    assert "0 ended sagas" in cli("purge")
    assert "can start again" in cli("purge", "--ended-sagas", "0", input="n\n", code=1)
    assert cli.json("purge", "--ended-sagas", "0s", "--dry-run")["sagas"] == shop.count("orders") == 1
    assert "can start again" in cli("purge", "--ended-sagas", "0", "--yes")
    assert shop.count("orders") == 0


def test_a_saga_is_rejected_once(cli, shop):
    shop.run(Event(1))

    cli("sagas", "reject", "Order", 1, "--reason", "fraud")
    assert "already" in cli.error("sagas", "reject", "orders", 1, code=1)
    assert cli("worker", "--until-idle").endswith("Idle after 2 attempts.\n")
    assert cli.json("sagas", "show", "orders", 1)["history"][-1]["reason"] == "fraud"


def test_check_and_health_exit_1_with_what_is_wrong(cli, shop):
    shop.send(Charge(1))
    assert cli.json("check")["ok"] and cli.json("health")["ok"]
    assert "payments has been due" in cli("health", "--max-due-age", "0", code=1)

    cli.module.app = Relayer(shop.url)
    assert "Breaks: 1 message of type order.charge for payments" in cli("check", code=1)
    assert "Not in this application" in cli("status")
