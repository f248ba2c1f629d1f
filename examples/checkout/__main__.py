"""The example's command line."""

import logging
import sys
import time

import click
from sqlalchemy.exc import DBAPIError

from examples.checkout import URL
from examples.checkout.audit import audit
from examples.checkout.customers import place_orders
from examples.checkout.provider import Provider
from examples.checkout.shop import create_app
from relayer_sagas import Relayer, RelayerError

PATIENCE_SECONDS = 30


@click.command()
@click.argument("action", default="run", type=click.Choice(["run", "place", "audit", "break", "mend"]))
@click.option("--url", default=URL, help="The database. By default $CHECKOUT_URL, or else sqlite:///checkout.db.")
@click.option("--orders", default=300, type=click.IntRange(min=0), show_default=True, help="How many to place.")
@click.option("--seed", default=0, show_default=True)
def main(action: str, url: str, orders: int, seed: int) -> None:
    """Run a shop's checkout. Each run adds to what the database already holds.

    \b
    run    place orders, work until they have ended, and audit (the default)
    place  only place orders, for: relayer-sagas --app examples.checkout:app worker
    audit  check that stock and money add up; exit 1 if they do not
    break  take the payment provider down, so that charges become dead letters
    mend   bring it back
    """
    # The provider fails on purpose, and each retry would be logged.
    logging.getLogger("relayer_sagas").setLevel(logging.CRITICAL)
    try:
        app = create_app(url)
        try:
            _act(app, action, orders, seed)
        finally:
            app.close()
    except RelayerError as error:
        raise click.ClickException(str(error)) from error
    except DBAPIError as error:
        raise click.ClickException(str(error.orig)) from error


def _act(app: Relayer, action: str, orders: int, seed: int) -> None:
    if action != "audit":
        app.create_tables()
    if action in ("break", "mend"):
        Provider(lambda: app.engine).set_broken(action == "break")
        click.echo(f"The payment provider is {'down' if action == 'break' else 'up'}.")
    if action in ("run", "place"):
        place_orders(app, orders, seed)
        click.echo(f"Placed {orders} orders in {app.engine.url.set(query={})}.")
    if action == "run":
        with app.worker():
            _watch(app)
        app.run_until_idle()
    if action in ("run", "audit"):
        result = audit(app.engine)
        click.echo(f"\n{result}")
        if app.dead_letters.find(limit=1):
            click.echo("There are dead letters. See: relayer-sagas --app examples.checkout:app dead-letters list")
        if not result.is_clean:
            sys.exit(1)


def _watch(app: Relayer) -> None:
    """Show progress until everything adds up, or nothing changes any more."""
    before, changed_at = None, time.monotonic()
    while True:
        now = audit(app.engine)
        if now != before:
            before, changed_at = now, time.monotonic()
            click.echo(
                f"{now.figures['checkouts started']:>6} started"
                f"{now.figures['cents charged']:>12,} cents charged"
                f"{sum(now.orders.values()) - now.orders.get('open', 0):>6} ended"
                f"{now.figures['cents refunded']:>10,} cents refunded"
            )
        patience = 5 if app.dead_letters.find(limit=1) else PATIENCE_SECONDS
        if now.is_clean or time.monotonic() - changed_at > patience:
            return
        time.sleep(0.5)


if __name__ == "__main__":
    main()
