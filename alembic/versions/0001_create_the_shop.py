"""Create the shop"""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

import relayer_sagas.migrations

revision = "0001"
down_revision = None
branch_labels = None
depends_on = None


def upgrade() -> None:
    moment = sa.DateTime(timezone=True).with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
    is_mysql = op.get_context().dialect.name in ("mysql", "mariadb")
    now = sa.text("(utc_timestamp(6))") if is_mysql else sa.func.now()
    relayer_sagas.migrations.migrate(from_version=0, to_version=2)
    op.create_table(
        "products",
        sa.Column("sku", sa.String(255), nullable=False),
        sa.Column("cents", sa.Integer(), nullable=False),
        sa.Column("received", sa.Integer(), nullable=False),
        sa.Column("available", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("sku"),
    )
    op.create_table("provider_outages", sa.Column("id", sa.Integer(), nullable=False), sa.PrimaryKeyConstraint("id"))
    op.create_table(
        "provider_requests",
        sa.Column("idempotency_key", sa.String(255), nullable=False),
        sa.Column("order_id", sa.Integer(), nullable=False),
        sa.Column("calls", sa.Integer(), nullable=False),
        sa.Column("cents", sa.Integer(), nullable=True),
        sa.PrimaryKeyConstraint("idempotency_key"),
    )
    with op.batch_alter_table("provider_requests", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_provider_requests_order_id"), ["order_id"], unique=False)

    op.create_table(
        "orders",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("sku", sa.String(255), nullable=False),
        sa.Column("quantity", sa.Integer(), nullable=False),
        sa.Column("cents", sa.Integer(), nullable=False),
        sa.Column("card", sa.String(255), nullable=False),
        sa.Column("status", sa.String(255), nullable=False),
        sa.Column("cancel_reason", sa.String(255), nullable=True),
        sa.ForeignKeyConstraint(
            ["sku"],
            ["products.sku"],
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "checkouts",
        sa.Column("order_id", sa.Integer(), nullable=False),
        sa.Column("step", sa.String(255), nullable=False),
        sa.Column("pay_within", sa.Interval(), nullable=False),
        sa.Column("saga_version", sa.BigInteger(), server_default=sa.text("1"), nullable=False),
        sa.Column(
            "saga_status",
            sa.Enum("active", "completed", "compensating", "rejected", name="sagastatus", native_enum=False, length=16),
            server_default="active",
            nullable=False,
        ),
        sa.Column("saga_updated_at", moment, server_default=now, nullable=False),
        sa.Column("saga_last_delivery", sa.String(length=64), nullable=True),
        sa.ForeignKeyConstraint(
            ["order_id"],
            ["orders.id"],
        ),
        sa.PrimaryKeyConstraint("order_id"),
    )
    op.create_table(
        "payments",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("order_id", sa.Integer(), nullable=False),
        sa.Column("cents", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(
            ["order_id"],
            ["orders.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    with op.batch_alter_table("payments", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_payments_order_id"), ["order_id"], unique=False)


def downgrade() -> None:
    op.drop_table("payments")
    op.drop_table("checkouts")
    op.drop_table("orders")
    with op.batch_alter_table("provider_requests", schema=None) as batch_op:
        batch_op.drop_index(batch_op.f("ix_provider_requests_order_id"))

    op.drop_table("provider_requests")
    op.drop_table("provider_outages")
    op.drop_table("products")
    relayer_sagas.migrations.migrate(from_version=2, to_version=0)
