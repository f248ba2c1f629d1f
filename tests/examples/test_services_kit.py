"""Each service of the example on its own, with no broker."""

from examples.services import orders, warehouse
from examples.services.messages import (
    ParcelRefused,
    ParcelShipped,
    ReleaseStock,
    ReserveStock,
    ShipParcel,
    StockReserved,
)
from relayer_sagas.testing import Harness, explore


def test_the_stock_is_released_exactly_when_the_parcel_is_refused():
    def check(h):
        seen.add((h.state(orders.Order, 1).saga_status, len(h.sent(ReleaseStock))))

    seen = set()
    replies = {
        ReserveStock: [StockReserved(order_id=1)],
        ShipParcel: [ParcelShipped(order_id=1), ParcelRefused(order_id=1, reason="no carrier")],
    }
    report = explore(orders.app, start=[orders.OrderPlaced(order_id=1, country="NL")], check=check, replies=replies)
    assert report.ok and report.exhaustive, report
    assert seen == {("completed", 0), ("rejected", 1)}


def test_the_warehouse_ships_once_and_only_where_it_has_a_carrier():
    with Harness(warehouse.app, metadata=warehouse.Base.metadata) as h:
        h.send(ShipParcel(order_id=1, country="AQ"))
        h.send(ShipParcel(order_id=2, country="NL"))
        h.redeliver(ShipParcel)
        assert [each.order_id for each in h.sent(ParcelRefused)] == [1]
        with h.session() as session:
            assert [(each.order_id, each.kind) for each in session.query(warehouse.Movement)] == [(2, "shipped")]
