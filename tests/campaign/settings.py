"""What the processes of one round agree on."""

import json
import os
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Settings:
    business: str  # "bank" or "agency"
    url: str
    path: str
    time_limit: float
    folder: str
    broker_url: str = ""
    sabotages: tuple = ()

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ["CAMPAIGN"]))

    def as_environment(self):
        return {"CAMPAIGN": json.dumps(asdict(self))}
