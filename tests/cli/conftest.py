import json
import logging
import signal
import sys
from types import ModuleType

import pytest
from click.testing import CliRunner

from relayer_sagas.cli import main, output
from tests.operations.shop import Shop


class Cli:
    """Runs commands in this process, on whatever `app` is."""

    def __init__(self, module):
        self.module = module

    def __call__(self, *arguments, code=0, input=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=input, env={"RELAYER_APP": "served:app"})
        assert result.exception is None or isinstance(result.exception, SystemExit), repr(result.exception)
        assert result.exit_code == code, result.output
        return result.output

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code))

    def error(self, *arguments, code):
        [line] = self(*arguments, code=code).splitlines()
        return line


@pytest.fixture
def cli(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "served", module := ModuleType("served"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    caplog.set_level(logging.NOTSET, "relayer_sagas")  # restored afterwards, whatever level a command sets
    # The worker command takes over the process's signals.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield Cli(module)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def shop(cli, sqlite_url):
    shop = Shop(sqlite_url)
    shop.app.create_tables()
    cli.module.app = shop.app
    yield shop
    shop.app.close()


@pytest.fixture
def terminal(monkeypatch):
    """Commands ask as they do at a terminal, and read the answer from `input`."""
    monkeypatch.setattr(output, "will_ask", lambda yes: not yes)
