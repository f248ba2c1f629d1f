"""A saga's state as a pydantic model, for sagas that want no table of their own."""

from datetime import datetime
from typing import Any, ClassVar

from pydantic import BaseModel, PrivateAttr

from relayer_sagas.base.errors import ConfigurationError
from relayer_sagas.messages.declare import check_version
from relayer_sagas.sagas.state import DocumentMeta, SagaStatus


class SagaDocument(BaseModel):
    """Declare as `class Cart(SagaDocument, name="cart")`. It is stored as JSON, by name, tenant and key.

    When old documents no longer fit, raise `version=` and add `@app.upcast("cart", from_version=...)`.
    """

    __saga_name__: ClassVar[str | None] = None
    __saga_body_version__: ClassVar[int] = 1
    _standing: DocumentMeta = PrivateAttr(default_factory=DocumentMeta)  # the name is in pickles

    def __init_subclass__(cls, *, name: str | None = None, version: int = 1, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_version(version, f"The version of {cls.__name__}")
        if name is not None and not isinstance(name, str):
            raise ConfigurationError(f"The name of {cls.__name__} must be text, not {name!r}.")
        cls.__saga_name__, cls.__saga_body_version__ = name, version

    def __saga_loaded__(self, meta: DocumentMeta) -> None:
        self._standing = meta

    @property
    def saga_version(self) -> int:
        """0 for a document that has not been saved."""
        return self._standing.version

    @property
    def saga_status(self) -> SagaStatus:
        return self._standing.status

    @property
    def saga_updated_at(self) -> datetime | None:
        return self._standing.updated_at

    @property
    def saga_step(self) -> str | None:
        """As `FlowState.saga_step`, when this was loaded."""
        return self._standing.step

    @property
    def is_completed(self) -> bool:
        return self.saga_status == SagaStatus.COMPLETED
