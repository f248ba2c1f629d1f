"""What any application has already."""

import os

from sqlalchemy.orm import DeclarativeBase

URL = os.environ.get("BOOKING_URL", "sqlite://")


class Base(DeclarativeBase):
    pass
