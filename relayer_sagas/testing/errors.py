"""The test kit's error."""

from relayer_sagas.base.errors import RelayerError


class HarnessError(RelayerError):
    """The test kit was used in a way that cannot work, or the application never came to rest."""
