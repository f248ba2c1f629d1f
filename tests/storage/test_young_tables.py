"""A plan that the server settled on while the tables were empty must not read them whole as they grow."""

from sqlalchemy.orm import Session

from relayer_sagas import Relayer
from tests.delivery.accounts import Act, Ledger
from tests.support.postgres import connect, table_activity

SAGAS = 200


def test_starting_a_saga_does_not_read_the_history_of_the_others(postgres_url):
    app = Relayer(postgres_url)
    app.consumer("ledger").saga(Ledger()).build()
    app.create_tables()
    with connect(postgres_url) as connection:
        connection.execute("ALTER TABLE relayer_history SET (autovacuum_enabled = false)")
    with Session(app.engine) as session, session.begin():
        for account in range(SAGAS):
            app.send(session, Act(account=account))
    assert app.run_until_idle() == SAGAS
    app.close()
    assert table_activity(postgres_url, "relayer_history").read < 2 * SAGAS
