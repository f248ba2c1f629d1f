"""The contract between the two services: all that they share, apart from the broker."""

from pydantic import BaseModel

from relayer_sagas import message


class AboutAnOrder(BaseModel):
    order_id: int


@message("stock.reserve", key="order_id")
class ReserveStock(AboutAnOrder):
    pass


@message("stock.release", key="order_id")
class ReleaseStock(AboutAnOrder):
    pass


@message("parcels.ship", key="order_id")
class ShipParcel(AboutAnOrder):
    country: str


@message("stock.reserved", key="order_id")
class StockReserved(AboutAnOrder):
    pass


@message("parcels.shipped", key="order_id")
class ParcelShipped(AboutAnOrder):
    pass


@message("parcels.refused", key="order_id")
class ParcelRefused(AboutAnOrder):
    reason: str


Command = ReserveStock | ReleaseStock | ShipParcel
Reply = StockReserved | ParcelShipped | ParcelRefused
