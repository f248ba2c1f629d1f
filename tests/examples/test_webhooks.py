import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from examples.webhooks.web import MAX_WEBHOOK_BYTES, create_api, sign
from tests.migrations.environment import engine_for
from tests.support.processes import wait_until

SECRET = "test"


@pytest.fixture
def client(url):
    with TestClient(create_api(url, SECRET)) as client:
        yield client


def payment(**changes):
    return json.dumps({"id": "evt_1", "type": "payment.succeeded", "invoice": "A", "cents": 40} | changes).encode()


def post(client, body, secret=SECRET):
    return client.post("/webhooks/payments", content=body, headers={"X-Signature": sign(secret, body)}).status_code


def count(url, rows):
    with engine_for(url).connect() as connection:
        return connection.exec_driver_sql(f"SELECT count(*) FROM {rows}").scalar()


def invoice_when_idle(client, url):
    wait_until(lambda: count(url, "relayer_outbox") == 0)
    return client.get("/invoices/A").json()


def test_a_webhook_sent_many_times_at_once_is_applied_once(client, url):
    client.put("/invoices/A", json={"cents": 100})
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda body: post(client, body), [payment(), payment(id="evt_2")] * 4)) == {202}
    assert invoice_when_idle(client, url) == {"cents_due": 100, "cents_paid": 80, "settled": False}


def test_a_webhook_that_overtakes_its_invoice_waits_for_it(client, url):
    assert post(client, payment()) == 202
    wait_until(lambda: count(url, "relayer_outbox WHERE held_since IS NOT NULL"))
    assert client.get("/invoices/A").status_code == 404
    client.put("/invoices/A", json={"cents": 40})
    assert invoice_when_idle(client, url) == {"cents_due": 40, "cents_paid": 40, "settled": True}


def test_after_a_restart_a_repeat_is_ignored_and_an_overpayment_counts(url):
    with TestClient(create_api(url, SECRET)) as client:
        client.put("/invoices/A", json={"cents": 40})
        post(client, payment())
        assert invoice_when_idle(client, url)["settled"]
    with TestClient(create_api(url, SECRET)) as client:
        post(client, payment(id="evt_2", cents=5))
        post(client, payment())
        assert invoice_when_idle(client, url)["cents_paid"] == 45


def test_a_webhook_that_is_refused_or_of_no_interest_stores_nothing(client, url):
    assert post(client, payment(), secret="another") == 401
    assert client.post("/webhooks/payments", content=payment()).status_code == 401
    assert post(client, b" " * (MAX_WEBHOOK_BYTES + 1)) == 413
    for body in (b"\xff", b"[]", payment(cents=-1), payment(id=""), payment(id="x" * 256), payment(invoice="x" * 256)):
        assert post(client, body) == 422, body
    assert post(client, payment(type="customer.created")) == 202
    assert count(url, "relayer_outbox") == count(url, "relayer_inbox") == 0


def test_the_demonstration_counts_two_payments(processes):
    demonstration = processes.python("-m", "examples.webhooks")
    assert demonstration.wait(90) == 0, demonstration.output
    assert "'cents_paid': 10000, 'settled': True" in demonstration.output
