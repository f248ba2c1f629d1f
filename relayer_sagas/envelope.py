"""A message as it is stored and carried: its bytes and its identity."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Envelope:
    id: str
    type: str
    body: bytes
    version: int = 1
    source: str = "relayer"
    correlation_id: str | None = None
    causation_id: str | None = None
    tenant: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
