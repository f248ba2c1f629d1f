import re
import sys
from types import ModuleType

import pytest

from relayer_sagas.testing import replay
from tests.support.processes import ROOT


def test_the_manual_shows_the_report_that_its_code_prints(monkeypatch):
    code, _, rest = (ROOT / "docs" / "testing.md").read_text().partition("```text\n")
    page = ModuleType("testing_page")
    monkeypatch.setitem(sys.modules, page.__name__, page)  # SQLAlchemy and dataclasses look annotations up there
    exec("\n".join(re.findall(r"```python\n(.*?)```", code, re.DOTALL)), vars(page))
    page.app.close()
    assert str(page.report) == rest.partition("\n```")[0]

    # The first release's report had steps for a saga with nothing to undo, and users have kept it as a test.
    older = [*page.report.steps[:-1], "undo PaymentOverdue", "undo StockReserved", "on_rejected"]
    with pytest.raises(AssertionError, match="the card is charged"):
        replay(page.app, older, start=[page.StockReserved(7)], check=page.charged_only_if_sold, replies=page.replies)
