import sys

import pytest
from sqlalchemy import make_url

from relayer_sagas import AsyncRelayer, Relayer
from tests.support.processes import free_port

SECRET = "hunter2"


@pytest.mark.parametrize("kind", [Relayer, AsyncRelayer])
@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg"])
def test_each_spelling_of_a_url_connects_and_missing_tables_name_the_fix(cli, postgres_url, scheme, kind):
    url = make_url(postgres_url)
    url = url.set(drivername=scheme, password=url.password or SECRET)
    cli.module.app = kind(url.render_as_string(hide_password=False))

    line = cli.error("status", code=2)

    assert "create_tables()" in line and f":{url.password}@" not in line


@pytest.mark.parametrize("command", ["status", "check", "purge", "dead-letters list", "worker --until-idle"])
def test_an_unreachable_database_is_one_line_without_its_password(cli, command):
    cli.module.app = Relayer(f"postgresql://me:{SECRET}@127.0.0.1:{free_port()}/shop?password={SECRET}")

    *_, line = lines = cli(*command.split(), code=3).splitlines()

    assert "is unavailable" in line and SECRET not in line and len(lines) == 1
    assert SECRET not in cli("health", code=1) + cli("health", "--json", code=1)


def test_a_missing_driver_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    cli.module.app = Relayer("postgresql:///shop")

    assert "'postgres' extra" in cli.error("status", code=2)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ("served", "write shop.main:app"),
        ("shop/main.py:app", "write shop.main:app"),
        (f"postgresql://me:{SECRET}@host/shop", "write shop.main:app"),
        ("nowhere.deep:app", "There is no module 'nowhere.deep'"),
        ("served:application", "Try --app served:app"),
        ("served:number", "of type int, not a Relayer"),
        ("needy:app", "needy.py:2. ModuleNotFoundError: No module named 'absent_package'"),
        ("leaky:app", "leaky.py:1. ValueError: bad amqp://me:***@host two"),
        ("typo:app", "typo.py:1. SyntaxError"),
    ],
)
def test_a_wrong_app_is_one_line_that_names_the_fix(cli, tmp_path, monkeypatch, spec, text):
    (tmp_path / "needy.py").write_text("\nimport absent_package")
    (tmp_path / "leaky.py").write_text(f"raise ValueError('bad amqp://me:{SECRET}@host\\ntwo')")
    (tmp_path / "typo.py").write_text("def")
    monkeypatch.chdir(tmp_path)
    cli.module.app, cli.module.number = Relayer("sqlite://"), 7

    line = cli.error("--app", spec, "status", code=2)

    assert text in line and SECRET not in line


def test_the_app_may_be_made_by_a_function_and_named_after_the_command(cli, shop):
    cli.module.app, cli.module.make = None, lambda: shop.app

    assert "checkout" in cli("status", "--app", "served:make")


def test_help_needs_no_application(cli):
    for command in ("", "worker", "sagas show", "dead-letters replay", "purge"):
        assert "Usage:" in cli(*command.split(), "--help")


def test_wrong_arguments_are_refused_before_anything_happens(cli, shop):
    for arguments, text in [
        ("worker --consumer nobody", "This application has: checkout"),
        ("worker --lease 0", "more than zero"),
        ("worker --lease nan", "not a duration"),
        ("purge --ended-sagas 30", "like 90s"),
        ("purge --saga orders", "no age"),
        ("sagas list orders --idle-for 999999999999w", "thousand years"),
        ("sagas list --status active", "orders, seats"),
        ("dead-letters discard", "Say which"),
        ("dead-letters discard 1 --all", "not both"),
        ("dead-letters discard --containing= --all", "is empty"),
    ]:
        assert text in cli(*arguments.split(), code=2), arguments
