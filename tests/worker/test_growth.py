"""The cost of one message does not depend on how many wait with it. The benchmarks measure larger numbers."""

import gc

import pytest

from relayer_sagas import Envelope
from tests.benchmarks.growth import SCENARIOS, rows_for_each
from tests.delivery.shop import Ping, open_shop
from tests.support.apps import SyncApp


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_message_among_hundreds_reads_and_writes_few_rows(own_postgres, scenario):
    """On a shared server, any other test's open transaction keeps dead index entries in view, and they count."""
    url = f"{own_postgres.url}?options=-cenable_seqscan%3Doff"  # the planner would read so small a table whole
    read, written = rows_for_each(url, SCENARIOS[scenario], 400)
    assert written < 12
    assert read < 50


def test_a_batch_holds_a_bounded_number_of_bytes_and_the_rest_stay_in_the_database(url):
    app, transactions, loaded = SyncApp(url), [], []

    def handle(ping: Ping, ctx):
        transactions.append(ctx.session.connection().get_transaction())
        loaded.append(
            sum(type(each) is Envelope and each.id in ids and len(each.body) > 10**6 for each in gc.get_objects())
        )

    open_shop(app, app.consumer("pings").handler(handle).batch(128))
    ids = app.post(*[Ping("x" * 1_500_000)] * 8)
    gc.collect()
    assert app.run_until_idle() == 8
    assert (len(set(transactions)), loaded[0]) == (4, 2)
    app.close()
