"""The campaign in about a minute, and the proof that its checker notices a missing defence."""

import pytest

from tests.campaign.rounds import Round
from tests.campaign.sabotage import SABOTAGES
from tests.campaign.scenarios import SCENARIOS

pytestmark = [pytest.mark.campaign, pytest.mark.timeout(400), pytest.mark.usefixtures("postgres_binaries")]


@pytest.mark.parametrize(
    ("scenario", "path"), [("outages", "sync"), ("flows", "batched"), ("stalls", "async"), ("sqlite", "ordered")]
)
def test_the_books_are_right_after_every_kind_of_fault(scenario, path, tmp_path):
    kinds = SCENARIOS[scenario].faults
    result = Round(scenario, path, tmp_path, seed=1, messages=300, faults=len(kinds)).run()
    assert not result.violations, str(result)
    assert set(result.faults) == set(kinds)


@pytest.mark.parametrize("defence", [name for name, each in SABOTAGES.items() if each.scenario != "flows"])
def test_the_campaign_fails_without_a_defence(defence, tmp_path):
    sabotage = SABOTAGES[defence]
    # The round ends at the first sign of damage, long before these counts.
    result = Round(sabotage.scenario, "sync", tmp_path, seed=1, messages=5000, faults=100, sabotages=(defence,)).run()
    assert sabotage.breaks in {violation.rule for violation in result.violations}, str(result)
