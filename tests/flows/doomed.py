"""A worker whose process kills itself once, at the point that DIE_AT names. Outside calls go to the file `calls`."""

import os
import signal
from pathlib import Path

from relayer_sagas import Action, EnvelopeHook, Relayer
from tests.flows.travel import Booking, SoldOut, Trip


def reach(point):
    if point == os.environ.get("DIE_AT"):
        os.kill(os.getpid(), signal.SIGKILL)


class Recorded(Booking):
    def __init__(self, app, calls, script):
        super().__init__()
        self.app, self.file, self.script = app, calls, script

    def do(self, name, trip, ctx):
        with self.file.open("a") as calls:
            print(
                f"{name}{'' if ctx.was_applied else '?'}|{ctx.idempotency_key}|{ctx.step_key}|{trip.room}", file=calls
            )
        match self.script.get(name):
            case "cancel":
                self.app.sagas.reject(Trip, 1, "cancelled")
            case "reject":
                ctx.reject("no")
            case "sold out":
                reach(name)
                raise SoldOut
            case "fail":
                reach(name)
                raise OSError
        reach(name)


class BeforeCommit(EnvelopeHook):
    def before_dispatch(self, envelope, ctx):
        reach(f"before {envelope.type}")

    def after_dispatch(self, envelope, ctx):
        reach(f"after {envelope.type}")


def compose(app, calls, script):
    consumer = app.consumer("trips").saga(Recorded(app, calls, script)).hook(BeforeCommit()).retry([])
    consumer.on_error(SoldOut, Action.REJECT).when_exhausted(Action.REJECT).build()
    return app


if __name__ == "__main__":
    script = dict(pair.split("=") for pair in os.environ["SCRIPT"].split(",") if pair)
    compose(Relayer(os.environ["URL"]), Path("calls"), script).run_until_idle()
