"""`python -m tests.campaign`: every scenario on every path, with a line of figures for each round."""

import itertools
import math
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import click

from tests.campaign.bank import PATHS
from tests.campaign.rounds import SCENARIOS, Round
from tests.campaign.sabotage import SABOTAGES
from tests.support.processes import clean_up_on_sigterm

SHARES = {"outages": 6, "stalls": 2, "amnesia": 1, "sqlite": 1, "mysql": 3, "mysql-stalls": 1}


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1, help="Decides the transfers and the order of the faults, but not their timing.")
@click.option("--messages", default=100_000, help="Apply at least this many, over all rounds.")
@click.option("--faults", default=300, help="Inject at least this many, over all rounds.")
@click.option("--scenario", "scenarios", type=click.Choice(list(SCENARIOS)), multiple=True, default=list(SCENARIOS))
@click.option("--path", "paths", type=click.Choice(PATHS), multiple=True, default=PATHS)
@click.option("--sabotage", type=click.Choice(list(SABOTAGES)), help="Remove a defence, to watch the checker object.")
@click.option("--jobs", default=1, help="How many rounds run at a time.")
def main(seed, messages, faults, scenarios, paths, sabotage, jobs):
    """Run a bank of transfer sagas under faults, and check its books. Exits with 1 on any violation."""
    clean_up_on_sigterm()
    logs = Path(tempfile.mkdtemp(prefix="relayer-campaign-"))
    rounds = {}
    for scenario, path in itertools.product(scenarios, paths):
        share = SHARES[scenario] / sum(SHARES[name] for name in scenarios) / len(paths)
        size = {"messages": math.ceil(messages * share), "faults": math.ceil(faults * share)}
        folder = logs / f"{scenario}-{path}"
        folder.mkdir()
        rounds[f"{scenario}, {path}"] = Round(scenario, path, folder, seed=seed, sabotage=sabotage or "", **size)

    results = []
    with ProcessPoolExecutor(jobs) as pool:
        names = {pool.submit(each.run): name for name, each in rounds.items()}
        for done in as_completed(names):
            click.echo(f"{names[done]}: {done.exception() or done.result()}")
            if not done.exception():
                results.append(done.result())

    injected = sum((result.faults for result in results), Counter())
    violations = sum(len(result.violations) for result in results)
    click.echo(
        f"\nIn all: {sum(r.transfers for r in results)} transfers, {sum(r.messages for r in results)} messages, "
        f"{injected.total()} faults, {violations} violations, {len(results)} of {len(rounds)} rounds finished"
    )
    click.echo(", ".join(f"{count} {fault}" for fault, count in injected.most_common()))
    if violations or len(results) < len(rounds):
        sys.exit(f"The workers' logs are in {logs}")
    shutil.rmtree(logs)


if __name__ == "__main__":
    main()
