import contextlib
import http.client
import json
import os
import re
import signal
import socket
import time
from pathlib import Path

import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from tests.cli.worker_app import Job, make
from tests.support.processes import free_port, wait_until
from tests.support.proxy import Proxy

APP = "tests.cli.worker_app:app"
PATIENCE = 90


@pytest.fixture
def app(postgres_url):
    app = make(postgres_url)
    app.create_tables()
    yield app
    app.close()


@pytest.fixture
def start(processes, app, postgres_url):
    return lambda *arguments, **env: processes.worker(APP, *arguments, env={"URL": postgres_url, **env})


@pytest.fixture
def held(app, tmp_path):
    """A job that runs until `held.unlink()`."""
    (tmp_path / "slow.hold").touch()
    send(app, "slow")
    return tmp_path / "slow.hold"


def send(app, *names):
    with Session(app.engine) as session, session.begin():
        for name in names:
            app.send(session, Job(name))


def queued(app):
    with app.engine.connect() as connection:
        return connection.execute(text("SELECT attempts FROM relayer_outbox")).scalars().all()


def probe(port, path):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, json.load(response)
    return None, {}


def serving(process, count):
    def pids():
        found = re.findall(r"\[(\d+)\] The worker is serving", process.output)
        return list(map(int, found)) if len(found) >= count else None

    return wait_until(pids, timeout=PATIENCE, what=lambda: process.output)


def has_ended(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    # In a container, nothing may be there to reap an orphan.
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    return False


@pytest.mark.parametrize(("kind", "number"), [("sync", signal.SIGINT), ("async", signal.SIGTERM)])
def test_a_signal_lets_the_running_delivery_finish(start, app, held, kind, number):
    port = free_port()
    worker = start("--health-port", port, "--stop-timeout", "60", KIND=kind)
    wait_until(held.with_suffix(".started").exists, timeout=PATIENCE)

    worker.signal(number)
    wait_until(lambda: probe(port, "/ready")[1]["problems"] == ["The worker is not running."])
    held.unlink()

    assert (worker.wait(), queued(app)) == (0, [])


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_signal_during_until_idle_rolls_back_and_says_so(start, app, held, kind):
    worker = start("--until-idle", KIND=kind)
    wait_until(held.with_suffix(".started").exists, timeout=PATIENCE)

    assert (worker.terminate(), queued(app)) == (1, [0])
    assert worker.output == "Error: Stopped before the work was done.\n"


def test_a_worker_without_its_database_is_live_but_not_ready(start, postgres_url):
    port = free_port()
    with Proxy(postgres_url) as proxy:
        start("--health-port", port, "--poll-interval", "0.05", URL=proxy.url)
        wait_until(lambda: probe(port, "/ready")[0] == 200, timeout=PATIENCE)

        proxy.refuse()
        proxy.cut()
        wait_until(lambda: probe(port, "/ready")[0] == 503)
        assert probe(port, "/live")[0] == 200

        proxy.accept()
        wait_until(lambda: probe(port, "/ready")[0] == 200)


def test_a_health_port_that_is_taken_is_one_line(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--health-port" in cli.error("worker", "--health-port", taken.getsockname()[1], code=2)


def test_a_child_that_dies_and_one_that_hangs_at_start_up_are_reported_and_replaced(start, app, tmp_path):
    began = time.monotonic()
    start("--until-idle").wait(PATIENCE)
    ample = 2 + 3 * (time.monotonic() - began)  # for a healthy start, on this machine as busy as it is
    (tmp_path / "hang").touch()
    port = free_port()
    parent = start("--processes", "2", "--hang-timeout", f"{ample:.1f}", "--health-port", port)

    [first, *_] = serving(parent, 1)
    os.kill(first, signal.SIGKILL)
    _, *replacements = serving(parent, 3)

    [hung] = (int(path.suffix[1:]) for path in tmp_path.glob("hung.*"))
    assert f"process {first} was ended by signal 9" in parent.output
    assert f"process {hung} did not start within" in parent.output and has_ended(hung)
    wait_until(lambda: probe(port, "/ready") == (200, {"ok": True, "problems": [], "warnings": []}))
    send(app, "a", "b")
    wait_until(lambda: not queued(app))
    assert parent.terminate() == 0
    assert parent.output.count("The worker has stopped.") == 2 and all(map(has_ended, replacements))


def test_children_do_not_outlive_a_killed_parent_even_while_starting(start, tmp_path):
    (tmp_path / "hang").touch()
    parent = start("--processes", "2", "--hang-timeout", "600")
    [running] = serving(parent, 1)
    [hung] = wait_until(lambda: [int(path.suffix[1:]) for path in tmp_path.glob("hung.*")])

    parent.signal(signal.SIGKILL)

    wait_until(lambda: has_ended(running) and has_ended(hung))
    assert "The worker has stopped." in parent.output


def test_processes_until_idle_end_when_the_work_is_done(start, app):
    send(app, *"abcd")

    assert (start("--processes", "2", "--until-idle").wait(PATIENCE), queued(app)) == (0, [])


def test_a_child_never_uses_a_connection_that_its_parent_opened(processes, app, postgres_url):
    send(app, *"abcd")
    launcher = "import tests.cli.connected_app; from relayer_sagas.cli import main; main()"
    arguments = ["--app", "tests.cli.connected_app:app", "worker", "--processes", "2", "--until-idle"]

    parent = processes.python("-c", launcher, *arguments, env={"URL": postgres_url})

    assert parent.wait() == 0, parent.output
    uses = re.findall(r"Process (\d+) used a connection of process (\d+)", parent.output)
    assert [opener for _, opener in uses] == [user for user, _ in uses]
    assert len(uses) == 4 and str(parent.pid) not in dict(uses)


def test_a_wrong_set_up_ends_the_supervisor_too(start):
    parent = start("--processes", "2", "--consumer", "nobody")

    assert parent.wait(PATIENCE) == 2
    assert "There is no consumer named 'nobody'" in parent.output and "Traceback" not in parent.output
