"""The `--app` of the campaign's worker processes."""

import os

from tests.campaign import bank
from tests.campaign.sabotage import SABOTAGES

if sabotage := os.environ["CAMPAIGN_SABOTAGE"]:
    SABOTAGES[sabotage].apply()

app = bank.build(os.environ["CAMPAIGN_URL"], os.environ["CAMPAIGN_PATH"], float(os.environ["CAMPAIGN_TIME_LIMIT"]))
