from itertools import pairwise

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from relayer_sagas import Envelope, Outcome, Relayer
from tests.delivery.accounts import Act, Ledger, take_receipt
from tests.support.internals import drain_only
from tests.support.proxy import Proxy


@pytest.mark.direct_connection
@pytest.mark.parametrize("account", [1, 2], ids=["existing", "new"])
@pytest.mark.parametrize("do", ["add", "timer", "cancel", "complete"])
def test_a_delivery_is_two_round_trips(postgres_url, do, account):
    """BEGIN, admit and load; then save the state with its history and timeouts, and COMMIT."""
    with Proxy(postgres_url) as proxy:
        engine = create_engine(proxy.url, connect_args={"prepare_threshold": None})
        app = Relayer(engine)
        ledger = app.consumer("ledger").saga(Ledger()).build()
        app.create_tables()
        ledger.deliver(Envelope.of(Act(account=1)))
        before = proxy.round_trips
        assert ledger.deliver(Envelope.of(Act(account=account, do=do))) is Outcome.APPLIED
        assert proxy.round_trips - before == 2
        engine.dispose()


@pytest.mark.direct_connection
def test_a_send_adds_no_round_trip(postgres_url):
    with Proxy(postgres_url) as proxy:
        engine = create_engine(proxy.url, connect_args={"prepare_threshold": None})
        app, marks = Relayer(engine), []
        app.consumer("ledger").saga(Ledger()).settle(lambda *_: marks.append(proxy.round_trips)).build()
        app.consumer("receipts").handler(take_receipt).build()
        app.create_tables()
        with Session(engine) as session, session.begin():
            for _ in range(20):
                app.send(session, Act(account=1, do="send"))
        drain_only(app, "ledger")
        assert min(after - before for before, after in pairwise(marks)) == 2
        engine.dispose()
