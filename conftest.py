"""Runs the Python blocks of the README and the manual: each page top to bottom, in a temporary folder of its own."""

import contextlib
import sys
import tempfile
from types import ModuleType

import pytest
from sybil import Sybil
from sybil.parsers.myst import PythonCodeBlockParser, SkipParser

from relayer_sagas import Relayer

MANUAL = Sybil([PythonCodeBlockParser(), SkipParser()], patterns=["README.md", "docs/*.md"])


def pytest_collect_file(file_path, parent):
    return Page.from_parent(parent, path=file_path) if MANUAL.should_parse(file_path) else None


class Page(pytest.File):
    # Sybil's own collector makes a test of each block, which xdist would deal out to different processes.
    def collect(self):
        if any(MANUAL.parse(self.path).examples()):
            yield PageCode.from_parent(self, name="code")


class PageCode(pytest.Item):
    def runtest(self):
        document = MANUAL.parse(self.path)
        # A real module, since dataclasses, pydantic and SQLAlchemy look annotations up in `sys.modules`.
        module = sys.modules["manual_page"] = ModuleType("manual_page")
        document.namespace = vars(module)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                for example in document.examples():
                    example.evaluate()
            finally:
                for value in vars(module).values():
                    if isinstance(value, Relayer):
                        value.close()

    def repr_failure(self, excinfo, style=None):
        return super().repr_failure(excinfo, style="short")

    def reportinfo(self):
        return self.path, 0, self.path.name
