from contextlib import closing, contextmanager

import pytest

from tests.console.desk import Desk, Opened
from tests.console.visitor import Visitor


@contextmanager
def _desk(url):
    desk = Desk(url)
    with closing(desk.app):
        desk.app.create_tables()
        desk.send(Opened(ticket="a"), Opened(ticket="b"), Opened(ticket="c", note="slow"))
        yield desk


@pytest.fixture
def desk(sqlite_url):
    """Three tickets, each stuck on a dead letter: two with one error and one with another."""
    with _desk(sqlite_url) as made:
        yield made


@pytest.fixture
def each_desk(url):
    """The same, on each kind of database."""
    with _desk(url) as made:
        yield made


@pytest.fixture
def visitor(desk):
    with Visitor(desk.app) as client:
        yield client
