from tests.sagas.ordinary_rows.rows import rows  # noqa: F401
