"""The plugin as a user meets it: in a pytest run of its own."""

import os
import subprocess
import sys
from pathlib import Path

USERS_TESTS = """
import sys
import pytest
from tests.testing.shop import Order, OrderPlaced, PaymentCaptured, shop

def test_the_plugin_needs_no_extra():
    assert not {"factory", "aiosqlite", "aio_pika", "starlette"} & set(sys.modules)

class TestOwnFixture:
    @pytest.fixture
    def relayer_app(self):
        return shop()

    @pytest.mark.harness(raise_errors=False)
    def test_options(self, harness):
        harness.send(PaymentCaptured())
        assert harness.pending() == [PaymentCaptured()]

@pytest.mark.parametrize("again", [1, 2])
def test_setting(harness, again):
    assert harness.state(Order, 7) is None
    harness.send(OrderPlaced())
    assert harness.state(Order, 7).step == "paying"

def test_no_setting(request, pytestconfig, monkeypatch):
    monkeypatch.setattr(pytestconfig, "getini", lambda name: "")
    with pytest.raises(pytest.fail.Exception, match="Set relayer_app"):
        request.getfixturevalue("harness")
    monkeypatch.undo()
"""


def run(*arguments, cwd):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(cwd), str(Path(__file__).parents[2])]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
    }
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_harness_fixture_runs_the_named_application(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nrelayer_app = my_shop:app\n")
    (tmp_path / "my_shop.py").write_text("from tests.testing.shop import shop\napp = shop()\n")
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    # By the name of its entry point.
    assert "5 passed" in run("-m", "pytest", "-q", "--strict-markers", "-p", "relayer_sagas", cwd=tmp_path)


def test_the_kit_imports_without_pytest_or_factory_boy(tmp_path):
    script = """
import sys
sys.modules.update(pytest=None, factory=None)
from relayer_sagas.testing import Harness, explore
try:
    import relayer_sagas.testing.factories
except Exception as error:
    print(error)
"""
    assert "pip install factory-boy" in run("-c", script, cwd=tmp_path)
