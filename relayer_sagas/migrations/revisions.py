"""What `alembic revision --autogenerate` should write about the library's tables and the states' columns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from alembic.autogenerate import renderers
from alembic.autogenerate.api import AutogenContext
from alembic.operations import MigrateOperation, ops
from alembic.runtime.migration import MigrationContext
from sqlalchemy import CHAR, Column, DefaultClause, MetaData
from sqlalchemy.sql import functions

from relayer_sagas.migrations.steps import LATEST, effective_schema, stored_version
from relayer_sagas.storage import exact_keys
from relayer_sagas.storage.compat import variants_of
from relayer_sagas.storage.tables import tables_in
from relayer_sagas.storage.types import MYSQL, UtcDateTime, Xid


def autogenerate(
    schema: str | None = None,
    *,
    include_object: Callable[..., bool] | None = None,
    render_item: Callable[..., Any] | None = None,
    process_revision_directives: Callable[..., None] | None = None,
) -> dict[str, Any]:
    """Options for `env.py`: `context.configure(connection=..., target_metadata=..., **autogenerate())`.

    A new revision then calls `migrate` if the library's tables are behind, and never touches them otherwise.
    `schema` is the one given to `Relayer`. If `env.py` sets any of the other three options, pass them here instead.
    """

    def include(item: Any, name: str | None, kind: str, reflected: bool, compare_to: Any) -> bool:
        if kind == "table" and _is_ours(name or "", reflected):
            return False
        return include_object is None or include_object(item, name, kind, reflected, compare_to)

    def render(kind: str, item: Any, context: AutogenContext) -> Any:
        return _render(kind, item, context) or (render_item is not None and render_item(kind, item, context))

    def process(context: MigrationContext, revision: Any, scripts: list[ops.MigrationScript]) -> None:
        # With revision_environment = true, this also runs for a revision that is to be written by hand.
        if context.opts["revision_context"].command_args["autogenerate"]:
            _amend(context, scripts[-1], schema)
        # Last, so that a hook which drops empty revisions sees the call to migrate.
        if process_revision_directives:
            process_revision_directives(context, revision, scripts)

    return {"include_object": include, "render_item": render, "process_revision_directives": process}


@dataclass(eq=False)
class MigrateCall(MigrateOperation):
    from_version: int
    to_version: int
    schema: str | None

    def reverse(self) -> "MigrateCall":
        return MigrateCall(self.to_version, self.from_version, self.schema)

    def to_diff_tuple(self) -> tuple[Any, ...]:
        return ("migrate_relayer_tables", self.from_version, self.to_version)


@renderers.dispatch_for(MigrateCall)
def _render_call(context: AutogenContext, call: MigrateCall) -> str:
    context.imports.add("import relayer_sagas.migrations")
    schema = f", schema={call.schema!r}" if call.schema else ""
    return f"relayer_sagas.migrations.migrate(from_version={call.from_version}, to_version={call.to_version}{schema})"


def _is_ours(name: str, only_in_database: bool) -> bool:
    # A newer release may have added tables that this one has never heard of.
    return name in tables_in(None).metadata.tables or (only_in_database and name.startswith("relayer_"))


def _render(kind: str, item: Any, context: AutogenContext) -> str | None:
    prefix = context.opts["sqlalchemy_module_prefix"] or ""
    if kind == "type" and isinstance(exact := variants_of(item).get(context.dialect.name), exact_keys.ExactText):
        return _render_key(exact, prefix, context)
    if kind == "type" and isinstance(item, UtcDateTime) and context.dialect.name in MYSQL:
        context.imports.add("from sqlalchemy.dialects import mysql")
        return f"{prefix}DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), 'mysql', 'mariadb')"
    if kind == "type" and isinstance(item, UtcDateTime):
        return f"{prefix}DateTime(timezone=True)"
    # Alembic would write one dialect's SQL, and the revision would fail on the other.
    is_now = isinstance(item, DefaultClause) and isinstance(item.arg, functions.now)
    if kind == "server_default" and is_now and item.column.name == "saga_updated_at":
        is_mysql = context.dialect.name in MYSQL
        return f"{prefix}text('(utc_timestamp(6))')" if is_mysql else f"{prefix}func.now()"
    return None


def _render_key(exact: exact_keys.ExactText, prefix: str, context: AutogenContext) -> str:
    dialect: Any = context.dialect
    stored = exact_keys.stored_type(exact.declared, dialect)
    start = f"{prefix}{'CHAR' if isinstance(exact.declared, CHAR) else 'String'}({getattr(stored, 'length', None)}"
    collation = exact_keys.exact_collation(dialect)
    return f"{start}).with_variant({start}, collation={collation!r}), 'mysql', 'mariadb')"


def _keep_keys_exact(operations: list[MigrateOperation], metadata: MetaData) -> None:
    """A column that is given another type loses its collation."""
    for each in operations:
        if isinstance(each, ops.ModifyTableOps):
            _keep_keys_exact(each.ops, metadata)
        elif isinstance(each, ops.AlterColumnOp) and each.modify_type is not None:
            table = metadata.tables.get(f"{each.schema}.{each.table_name}" if each.schema else each.table_name)
            for column in table.columns if table is not None else ():
                if column.name == each.column_name:
                    each.modify_type = column.type


def _amend(context: MigrationContext, script: ops.MigrationScript, schema: str | None) -> None:
    # An env.py that serves several databases has a list for each; the last is the current one's.
    upgrades, downgrades = script.upgrade_ops_list[-1].ops, script.downgrade_ops_list[-1].ops
    targets = context.opts.get("target_metadata") or ()
    for metadata in [targets] if isinstance(targets, MetaData) else targets:
        exact_keys.apply(metadata, context.dialect)
        if context.dialect.name in MYSQL:
            _keep_keys_exact(upgrades, metadata)
    for operation in upgrades:
        if isinstance(operation, ops.CreateTableOp):
            operation.columns = [
                each for each in operation.columns if not (isinstance(each, Column) and isinstance(each.type, Xid))
            ]
    assert context.connection is not None, "Alembic refuses to autogenerate offline"
    stored = stored_version(context.connection, effective_schema(context, schema))
    if stored < LATEST:
        call = MigrateCall(stored, LATEST, schema)
        upgrades.insert(0, call)
        downgrades.append(call.reverse())
