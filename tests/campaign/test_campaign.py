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


OF_FLOWS = tuple(name for name, each in SABOTAGES.items() if each.scenario == "flows")


@pytest.mark.parametrize("defences", [("inbox",), ("version",), ("fence",), OF_FLOWS], ids="+".join)
def test_the_campaign_fails_without_a_defence(defences, tmp_path):
    scenario = SABOTAGES[defences[0]].scenario
    # The round ends at the first sign of damage, long before these counts.
    result = Round(scenario, "sync", tmp_path, seed=1, messages=8000, faults=100, sabotages=defences).run()
    assert {SABOTAGES[name].breaks for name in defences} <= {each.rule for each in result.violations}, str(result)
