"""The test kit: `Harness` runs one story on a virtual clock, and `explore` tries every order of it.

Base factories for factory-boy are in `relayer_sagas.testing.factories`.
"""

from relayer_sagas.testing.errors import HarnessError
from relayer_sagas.testing.exploration.budget import Progress
from relayer_sagas.testing.exploration.explorer import explore, replay
from relayer_sagas.testing.exploration.report import Report
from relayer_sagas.testing.harness import Harness

__all__ = ["Harness", "HarnessError", "Progress", "Report", "explore", "replay"]
