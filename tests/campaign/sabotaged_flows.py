"""The proof that the agency's checker notices each missing defence. It takes minutes: `nox -s sabotage`."""

import pytest

from tests.campaign.rounds import Round
from tests.campaign.sabotage import SABOTAGES

pytestmark = [pytest.mark.timeout(600), pytest.mark.usefixtures("postgres_binaries")]


@pytest.mark.parametrize("defence", [name for name, each in SABOTAGES.items() if each.scenario == "flows"])
def test_the_campaign_fails_without_a_defence(defence, tmp_path):
    # The round ends at the first sign of damage, long before these counts.
    result = Round("flows", "sync", tmp_path, seed=1, messages=20_000, faults=100, sabotages=(defence,)).run()
    assert SABOTAGES[defence].breaks in {violation.rule for violation in result.violations}, str(result)
