"""`python -m tests.campaign`: every scenario on every path, with a line of figures for each round."""

import json
import math
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import click

from tests.campaign.rounds import Round
from tests.campaign.sabotage import SABOTAGES
from tests.campaign.scenarios import PATHS, SCENARIOS
from tests.support.processes import clean_up_on_sigterm

LONGEST_ROUND = 15_000  # messages
FIGURES = ("rounds", "sagas", "messages", "faults", "timed_out", "violations")


def plan(scenarios, paths, messages, faults):
    """Each round's scenario, path, part and size. The first parts come first, so that a fault is found early."""
    rounds = []
    for scenario in scenarios:
        chosen = [path for path in paths if path in SCENARIOS[scenario].paths]
        for path in chosen:
            share = SCENARIOS[scenario].share / sum(SCENARIOS[name].share for name in scenarios) / len(chosen)
            parts = math.ceil(messages * share / LONGEST_ROUND)
            size = {"messages": math.ceil(messages * share / parts), "faults": math.ceil(faults * share / parts)}
            rounds += [(scenario, path, part, size) for part in range(1, parts + 1)]
    return sorted(rounds, key=lambda each: (each[2], PATHS.index(each[1])))


def summary(entries):
    totals, kinds = defaultdict(Counter), Counter()
    for entry in entries:
        kinds.update(entry["kinds"])
        for scenario in (entry["scenario"], "all"):
            totals[scenario].update({name: entry[name] for name in FIGURES})
    rows = [("scenario", *FIGURES)]
    rows += [(name, *(f"{totals[name][each]:,}" for each in FIGURES)) for name in (*SCENARIOS, "all") if name in totals]
    lines = [f"{name:14}" + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows]
    return "\n".join([*lines, ", ".join(f"{count} {fault}" for fault, count in kinds.most_common())])


@click.command(context_settings={"show_default": True})
@click.option("--seed", default=1, help="Decides the requests and the order of the faults, but not their timing.")
@click.option("--messages", default=100_000, type=click.IntRange(1), help="Apply at least this many, over all rounds.")
@click.option("--faults", default=300, type=click.IntRange(1), help="Inject at least this many, over all rounds.")
@click.option("--scenario", "scenarios", type=click.Choice(list(SCENARIOS)), multiple=True, default=list(SCENARIOS))
@click.option("--path", "paths", type=click.Choice(PATHS), multiple=True, default=PATHS)
@click.option("--sabotage", "sabotages", type=click.Choice(list(SABOTAGES)), multiple=True, help="Remove a defence.")
@click.option("--jobs", default=1, help="How many rounds run at a time.")
@click.option("--journal", type=click.Path(path_type=Path), help="Note clean rounds here, and skip those noted.")
def main(seed, messages, faults, scenarios, paths, sabotages, jobs, journal):
    """Run sagas and flows under faults, and check the books. Exits with 1 on any violation."""
    clean_up_on_sigterm()
    logs = Path(tempfile.mkdtemp(prefix="relayer-campaign-"))
    noted = map(json.loads, journal.read_text().splitlines()) if journal and journal.exists() else ()
    noted = {entry["name"]: entry for entry in noted}
    entries, rounds = [], {}
    for scenario, path, part, size in plan(scenarios, paths, messages, faults):
        name = "-".join(map(str, (scenario, path, part, "seed", seed, *size.values(), *sabotages)))
        if name in noted:
            entries.append(noted[name])
            continue
        (logs / name).mkdir()
        rounds[name] = scenario, Round(scenario, path, logs / name, seed=f"{seed}.{part}", sabotages=sabotages, **size)

    is_clean = True
    with ProcessPoolExecutor(jobs) as pool:
        names = {pool.submit(each.run): name for name, (_, each) in rounds.items()}
        for done in as_completed(names):
            name = names[done]
            if error := done.exception():
                click.echo(f"{name}: {error.__cause__ or repr(error)}")
                is_clean = False
                continue
            click.echo(f"{name}: {(result := done.result())}")
            figures = (
                1,
                result.sagas,
                result.messages,
                result.faults.total(),
                result.timed_out,
                len(result.violations),
            )
            entry = {"name": name, "scenario": rounds[name][0], "kinds": result.faults}
            entries.append(entry | dict(zip(FIGURES, figures, strict=True)))
            is_clean &= not result.violations
            if journal and not result.violations:
                with journal.open("a") as file:
                    file.write(json.dumps(entries[-1]) + "\n")

    click.echo(f"\n{summary(entries)}")
    if not is_clean:
        sys.exit(f"Some rounds failed. The workers' logs are in {logs}")
    shutil.rmtree(logs)


if __name__ == "__main__":
    main()
