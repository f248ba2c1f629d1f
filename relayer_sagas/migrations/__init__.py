"""The library's tables in an application's own Alembic history."""

from relayer_sagas.migrations.revisions import autogenerate
from relayer_sagas.migrations.steps import migrate

__all__ = ["autogenerate", "migrate"]
