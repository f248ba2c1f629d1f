"""The application that worker processes serve, on the database that SHOP_URL names."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

from relayer_sagas import Relayer
from tests.delivery.shop import Counting, Note, Ping, Pong, note_pong

REPLIES = 200

_started = threading.Semaphore(0)


def complete_at_last(order, step, ctx):
    if order.count == REPLIES:
        ctx.send(Pong("completed"))
        ctx.complete()


def act(ping: Ping, ctx):
    ctx.session.add(Note(text=ping.text))
    if os.environ.get("SHOP_IS_HEALTHY"):
        return
    with Path("starts").open("a") as starts:
        print(ping.text, file=starts)
    bystanders = int(os.environ.get("SHOP_BYSTANDERS", 0))  # how many other handlers are running at the death
    if ping.text == "die":
        for _ in range(bystanders):
            _started.acquire()
        os.kill(os.getpid(), signal.SIGKILL)
    if bystanders:
        _started.release()
        threading.Event().wait()
    if ping.text == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if ping.text == "hang":
        time.sleep(600)


def compose(app):
    app.consumer("orders").saga(Counting(complete_at_last)).retry([]).build()
    app.consumer("pings").handler(act).time_limit(timedelta(seconds=float(os.environ.get("SHOP_LIMIT", 300)))).build()
    app.consumer("pongs").handler(note_pong).build()
    return app


def __getattr__(name):
    if name != "app":
        raise AttributeError(name)
    return compose(Relayer(os.environ["SHOP_URL"]))
