"""A rolling upgrade from the first release, which it takes from the git history."""

import os
import pickle
import subprocess
import sys

from tests.support.processes import ROOT

RELEASE = "4a4ef3a879831c1b8658dfe1629bf1d1cf280f41"


def check_out_release(folder):
    """A Python that starts in the folder returned imports that release."""
    (checkout := folder / "released").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE, "relayer_sagas"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=checkout, check=True)
    return checkout


class Upgrade:
    """The first release makes the tables, sends and works. After `migrate` both do, and in the end the new."""

    def __init__(self, folder, settings):
        self.is_migrated = False
        self._checkout = check_out_release(folder)
        self._sender = subprocess.Popen(
            [sys.executable, "-m", "tests.campaign.customers"],
            cwd=self._checkout,
            env=os.environ | settings.as_environment() | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._await_answer()

    def close(self):
        self._sender.kill()
        self._sender.communicate()

    def migrate(self, app):
        app.create_tables()
        self.is_migrated = True

    def place_for_worker(self, rng, progress):
        """The folder to start it in; None for this release."""
        return self._checkout if not self.is_migrated or (progress < 0.7 and rng.random() < 0.4) else None

    def send(self, requests):
        pickle.dump(requests, self._sender.stdin)
        self._sender.stdin.flush()
        self._await_answer()

    def _await_answer(self):
        if not self._sender.stdout.readline():
            raise RuntimeError("The first release's sender has exited")
