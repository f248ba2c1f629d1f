"""Workers in processes of their own, which race, die, freeze and are told to stop."""

import signal

import pytest

from tests.delivery.shop import Base, Order, Ping, Step, dead_letter, expire_claims, notes, outbox
from tests.support.apps import SyncApp
from tests.support.processes import wait_until
from tests.worker.served import REPLIES, compose

APP = "tests.worker.served:app"


@pytest.fixture
def shop_at():
    made = []

    def make(url):
        made.append(compose(SyncApp(url)))
        made[-1].create(Base.metadata)
        return made[-1]

    yield make
    for app in made:
        app.close()


def starts(folder):
    return (folder / "starts").read_text().split() if (folder / "starts").exists() else []


def test_a_hot_saga_in_several_processes_counts_every_reply_with_no_retries(url, shop_at, processes):
    app = shop_at(url)
    workers = [processes.worker(APP, "--concurrency", "8", env={"SHOP_URL": url}) for _ in range(2)]
    for worker in workers:
        worker.wait_for_output("serving")
    app.post(*[Step(1)] * REPLIES)
    wait_until(lambda: not outbox(app), timeout=90, interval=0.2)
    order = app.sagas.get(Order, 1)
    assert (order.count, order.saga_version, notes(app), app.dead_letters.find()) == (
        REPLIES,
        REPLIES,
        ["completed"],
        [],
    )
    assert [worker.terminate() for worker in workers] == [0, 0]


def test_a_message_that_kills_its_worker_is_dead_lettered_and_those_claimed_with_it_succeed(url, shop_at, processes):
    app, healthy, later = shop_at(url), [str(number) for number in range(9)], ["a", "b"]

    def die_beside(bystanders):
        env = {"SHOP_URL": url, "SHOP_BYSTANDERS": "0" if url.startswith("sqlite") else str(bystanders)}
        assert processes.worker(APP, "--concurrency", bystanders + 1, env=env).wait() == -signal.SIGKILL
        assert app.dead_letters.find() == []
        expire_claims(app)

    app.post(Ping("die"), *map(Ping, healthy))
    die_beside(9)
    die_beside(9)  # after one death they still run side by side
    for text in later:  # two more deaths, each after a recorded start
        # Each waits until the second thread has chosen: this new message, or wrongly one of the nine ahead of it.
        app.post(Ping(text))
        die_beside(1)
    assert processes.worker(APP, "--until-idle", env={"SHOP_URL": url}).wait() == 0
    assert (sorted(notes(app)), outbox(app), starts(processes.folder).count("die")) == (healthy + later, [], 4)
    assert "died" in dead_letter(app).error


def test_the_server_frees_a_frozen_workers_message_and_it_commits_nothing_when_it_thaws(server_url, shop_at, processes):
    app, env = shop_at(server_url), {"SHOP_URL": server_url, "SHOP_LIMIT": "1"}
    app.post(Ping("freeze"))
    frozen = processes.worker(APP, "--lease", "0.5", env=env)
    wait_until(lambda: starts(processes.folder))
    processes.worker(APP, env=env | {"SHOP_IS_HEALTHY": "1"})
    wait_until(lambda: notes(app), interval=0.1)
    frozen.signal(signal.SIGCONT)
    assert frozen.terminate() == 0
    assert (notes(app), outbox(app), app.dead_letters.find()) == (["freeze"], [], [])


def test_sigterm_ends_a_process_whose_handler_hangs(server_url, shop_at, processes):
    app = shop_at(server_url)
    app.post(Ping("hang"))
    worker = processes.worker(APP, "--stop-timeout", "0.2", env={"SHOP_URL": server_url})
    wait_until(lambda: starts(processes.folder))
    assert worker.terminate() == 0
    assert ([row.attempts for row in outbox(app)], notes(app)) == ([0], [])
