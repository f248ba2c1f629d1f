"""The `--app` of the campaign's worker processes, of this release and of the first."""

from importlib import import_module

from tests.campaign.settings import Settings

settings = Settings.from_environment()
for name in settings.sabotages:
    import_module("tests.campaign.sabotage").SABOTAGES[name].apply()

app = import_module(f"tests.campaign.{settings.business}.app").build(settings)
