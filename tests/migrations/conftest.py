import sys

import pytest

from tests.migrations.environment import Environment


@pytest.fixture(autouse=True)
def _no_bytecode(monkeypatch):
    # A revision is rewritten within the second, which a cached copy could hide.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def environment(tmp_path, url):
    return Environment(tmp_path, url)
