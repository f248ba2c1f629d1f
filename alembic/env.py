"""The checkout example's migrations. To use this as a template, import your own `app` and `Base`."""

import logging

from alembic import context
from sqlalchemy import NullPool, create_engine

from examples.checkout import app
from examples.checkout.models import Base
from relayer_sagas.migrations import autogenerate

logging.basicConfig(format="%(message)s")
logging.getLogger("alembic.runtime.migration").setLevel(logging.INFO)

if context.is_offline_mode():
    context.configure(url=app.engine.url, target_metadata=Base.metadata, literal_binds=True)
    with context.begin_transaction():
        context.run_migrations()
else:
    # Not app.engine: on SQLite it enforces foreign keys, which stops a batch operation from rebuilding a table.
    with create_engine(app.engine.url, poolclass=NullPool).connect() as connection:
        context.configure(connection=connection, target_metadata=Base.metadata, render_as_batch=True, **autogenerate())
        with context.begin_transaction():
            context.run_migrations()
