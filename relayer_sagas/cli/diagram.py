"""The `diagram` command."""

import click

from relayer_sagas.app.relayer import BaseRelayer
from relayer_sagas.app.wiring import Wiring, wiring_of
from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.cli.loading import pass_app, run_blocking
from relayer_sagas.operations.locating import stores_of
from relayer_sagas.sagas.diagrams import history
from relayer_sagas.sagas.diagrams.graph import SagaGraph
from relayer_sagas.sagas.stores import StateStore

_FORMATS = {"mermaid": SagaGraph.mermaid, "dot": SagaGraph.dot, "svg": SagaGraph.svg}


@click.command()
@click.argument("name", required=False)
@click.option("--format", "format_", type=click.Choice(list(_FORMATS)), default="mermaid", show_default=True)
@click.option("--declared", is_flag=True, help="Only the declaration. This needs no database.")
@click.option("--observed", is_flag=True, help="Only history, as if nothing were declared.")
@click.option(
    "--sample",
    type=click.IntRange(1, 10**9),
    default=history.SAMPLE,
    show_default=True,
    metavar="N",
    help="Read the history of at most this many sagas.",
)
@pass_app
def diagram(app: BaseRelayer, name: str | None, format_: str, declared: bool, observed: bool, sample: int) -> None:
    """Draw a saga's process, as declared and as observed in history.

    Without NAME, every saga is drawn in turn. Where the two differ is marked, and listed in comments at the top.
    """
    if declared and observed:
        raise click.UsageError("Give --declared or --observed, or neither to have both.")
    wiring = wiring_of(app)
    stores = _chosen(wiring, name)
    if len(stores) > 1 and format_ == "svg":
        raise ConfigurationError(f"A picture shows one saga. Name one of: {_names(stores)}.")
    if declared:
        graphs = [graph for store in stores if (graph := history.declared(wiring.catalog, store)).is_declared]
        if not graphs:
            raise ConfigurationError(
                f"No diagram is declared for {_names(stores)}. Set 'diagram = Diagram()...' on the Saga class, "
                "or leave out --declared to draw it from history."
            )
    else:
        graphs = run_blocking(
            app,
            lambda: [history.observe(wiring.catalog, store, sample, use_declaration=not observed) for store in stores],
        )
    # As bytes, since all three formats are UTF-8 whatever the terminal's encoding is.
    click.echo("\n".join(map(_FORMATS[format_], graphs)).encode(), nl=False)


def _chosen(wiring: Wiring, name: str | None) -> list[StateStore]:
    stores = stores_of(wiring)
    if not stores:
        raise ConfigurationError("This application has no sagas, so there is no process to draw.")
    if name is None:
        return stores
    if store := wiring.catalog.named(name):
        return [store]
    raise ConfigurationError(f"There is no saga named {name!r}. Name one of: {_names(stores)}.")


def _names(stores: list[StateStore]) -> str:
    return ", ".join(store.name for store in stores)
