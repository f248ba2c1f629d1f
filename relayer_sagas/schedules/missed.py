"""Apart from the rest, so that an application with no schedule does not import what they need."""

from typing import Literal

Missed = Literal["latest", "all", "none"]
