"""The pytest plugin. It adds two fixtures and one setting, and does nothing until a test asks for them."""

import pkgutil
from collections.abc import Iterator
from typing import Any

import pytest

from relayer_sagas.testing import Harness


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("relayer_app", "MODULE:ATTR of the Relayer that the harness fixture runs")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "harness(**options): arguments for Harness, such as raise_errors=False")


@pytest.fixture
def relayer_app(pytestconfig: pytest.Config) -> Any:
    """The application that `harness` runs: the one that the relayer_app setting names, unless you override this."""
    name = pytestconfig.getini("relayer_app")
    if not name:
        pytest.fail(
            'The harness fixture needs your application. Set relayer_app = "MODULE:ATTR" in the pytest configuration, '
            "or define a fixture named relayer_app that returns it.",
            pytrace=False,
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        error.add_note(f"Raised while loading {name!r}, which the relayer_app setting names. Write it as MODULE:ATTR.")
        raise


@pytest.fixture
def harness(request: pytest.FixtureRequest, relayer_app: Any) -> Iterator[Harness]:
    """An open `Harness`. `@pytest.mark.harness(...)` gives it arguments; the mark nearest the test wins."""
    marks = reversed(list(request.node.iter_markers("harness")))
    with Harness(relayer_app, **{name: value for mark in marks for name, value in mark.kwargs.items()}) as opened:
        yield opened
