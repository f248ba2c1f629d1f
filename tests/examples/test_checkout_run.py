"""The checkout example, run as its README and help say."""

import json
from contextlib import closing

import pytest
from sqlalchemy import func, select, text

from examples.checkout.audit import audit
from examples.checkout.customers import place_orders
from examples.checkout.provider import ProviderRequest
from examples.checkout.shop import create_app
from tests.support.processes import ROOT, wait_until

APP = "examples.checkout:app"


def finished(process):
    assert process.wait(90) == 0, process.output
    return process.output


def alembic(processes, url, *arguments):
    return finished(
        processes.python("-m", "alembic", "-c", ROOT / "alembic.ini", *arguments, env={"CHECKOUT_URL": url})
    )


def wait_for_a_clean_audit(app):
    wait_until(lambda: audit(app.engine).is_clean, timeout=90, interval=0.2, what=lambda: str(audit(app.engine)))


def test_the_example_runs_to_a_clean_audit_through_every_ending(processes):
    output = finished(processes.python("-m", "examples.checkout", "--orders", "100"))
    assert "The audit is clean." in output
    with closing(create_app(f"sqlite:///{processes.folder / 'checkout.db'}")) as app:
        result = audit(app.engine)
    assert set(result.orders) == {"paid", "out of stock", "card declined", "payment overdue"}
    assert sum(result.orders.values()) == 100
    assert result.figures["cents refunded"] > 0
    assert result.figures["repeated calls to the provider"] > 0


def test_the_examples_revisions_match_its_models(processes, url):
    alembic(processes, url, "upgrade", "head")
    alembic(processes, url, "check")
    alembic(processes, url, "downgrade", "base")


def test_two_workers_reach_a_clean_audit_though_one_is_killed_midway(processes, postgres_url):
    alembic(processes, postgres_url, "upgrade", "head")
    with closing(create_app(postgres_url)) as app, app.engine.connect() as blocker:

        def scalar(query):
            with app.engine.connect() as connection:
                return connection.scalar(query)

        place_orders(app, 200)
        # Until this lock goes, whoever books a payment is stuck in the middle of a delivery.
        blocker.execute(text("LOCK TABLE payments IN SHARE MODE"))
        stuck = text(
            "SELECT count(*) FROM pg_locks WHERE relation = 'payments'::regclass AND NOT granted "
            "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
        environment = {"CHECKOUT_URL": postgres_url}
        victim = processes.worker(APP, "--lease", "1", env=environment)
        wait_until(lambda: scalar(stuck), timeout=60, what=lambda: victim.output)
        survivor = processes.worker(APP, "--lease", "1", env=environment)
        wait_until(lambda: scalar(stuck) > 4, timeout=60, what="both workers to be stuck: each has four threads")
        assert scalar(select(func.count()).select_from(ProviderRequest)) > 0
        victim.kill()
        blocker.rollback()

        wait_for_a_clean_audit(app)
        assert survivor.terminate() == 0
        app.run_until_idle()
        result = audit(app.engine)
        assert result.is_clean, str(result)
        assert sum(result.orders.values()) == 200
        assert app.dead_letters.find() == []


def test_a_broken_provider_gives_dead_letters_that_replay_once_it_is_mended(processes, sqlite_url):
    environment = {"CHECKOUT_URL": sqlite_url}
    finished(processes.python("-m", "examples.checkout", "break", env=environment))
    with closing(create_app(sqlite_url)) as app:
        place_orders(app, 12)
        with app.worker():
            breaches = "every charge reached the provider"
            wait_until(lambda: 0 < len(app.dead_letters.find()) == len(audit(app.engine).breaches[breaches]))
            assert processes.python("-m", "examples.checkout", "audit", env=environment).wait() == 1
            listed = finished(processes.cli("--app", APP, "dead-letters", "list", "--json", env=environment))
            assert {letter["type"] for letter in json.loads(listed)} == {"payments.charge"}

            finished(processes.python("-m", "examples.checkout", "mend", env=environment))
            replay = ("dead-letters", "replay", "--all", "--even-if-rejected")  # it refunds an overdue order's charge
            finished(processes.cli("--app", APP, *replay, env=environment))
            wait_for_a_clean_audit(app)


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        ("UPDATE orders SET status = 'open'", "every order is paid or cancelled"),
        ("UPDATE provider_requests SET cents = NULL", "every charge reached the provider"),
        ("UPDATE products SET available = available - 1", "stock received = available + sold"),
        ("UPDATE orders SET cents = cents + 1", "the provider holds the price of each paid order, and nothing else"),
        (
            "INSERT INTO payments (order_id, cents) SELECT order_id, cents FROM payments",
            "the books agree with the provider",
        ),
    ],
)
def test_the_audit_notices_damage(sqlite_url, damage, rule):
    with closing(create_app(sqlite_url)) as app:
        app.create_tables()
        place_orders(app, 3, seed=4)
        app.run_until_idle()
        assert audit(app.engine).is_clean
        with app.engine.begin() as connection:
            connection.execute(text(damage))
        assert audit(app.engine).breaches[rule]
