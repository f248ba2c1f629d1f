"""The `relayer-sagas` command."""

from relayer_sagas.cli.root import main

__all__ = ["main"]
