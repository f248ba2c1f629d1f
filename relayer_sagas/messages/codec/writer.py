"""The forms in which a value can be written."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from relayer_sagas.messages.codec.json_text import endings_as_marks, without_binary
from relayer_sagas.messages.codec.layouts import Field, Layout
from relayer_sagas.messages.codec.unset import UnsetFields
from relayer_sagas.messages.codec.values import PLAIN, SEQUENCES, SETS, Path, field_names, is_secret


class Writer:
    def __init__(self, serializer: Any, layouts: dict[type, Layout], unset: UnsetFields) -> None:
        self._serializer = serializer
        self._layouts = layouts
        self._unset = unset
        fields = [field for layout in layouts.values() for field in layout.fields.values()]
        self.is_read_as_written = all(field.place == (field.written,) for field in fields)

    def plain(self, value: object, *, marks_unset: bool) -> bytes:
        """Pydantic's own JSON."""
        if not marks_unset:
            body: bytes = self._serializer.to_json(value, by_alias=True, round_trip=True, warnings=False)
            return body
        data = self._serializer.to_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
        self._unset.mark(value, data)
        return endings_as_marks(to_json(data, inf_nan_mode="null"))

    def repaired(self, value: object, dropped: Collection[Field]) -> tuple[bytes, list[Field]]:
        """The slower form, without the defaults of `dropped`. Also gives the fields that could be dropped."""
        data = self._repaired(value, self.dump(value))
        droppable = self._unset.mark_or_drop(value, data, dropped)
        return endings_as_marks(to_json(data)), droppable

    def dump(self, value: object, include: set[str] | None = None) -> Any:
        options: dict[str, Any] = {"mode": "json", "by_alias": True, "round_trip": True, "warnings": False}
        options["fallback"] = _masked
        try:
            return self._serializer.to_python(value, include=include, **options)
        except ValueError:
            return self._serializer.to_python(without_binary(value), include=include, **options)

    def _repaired(self, value: Any, data: Any) -> Any:
        """Put right what pydantic dumped as `data`, wherever that still has the shape of `value`."""
        kind = type(value)
        if kind in PLAIN:
            return data
        if isinstance(value, float) and not math.isfinite(value) and not isinstance(data, str):
            return json.dumps(value)
        if is_secret(value):
            if data not in (str(value), "**********", ""):
                return data  # The model has a serializer of its own for it.
            inner = value.get_secret_value()
            return self._repaired(inner, to_jsonable_python(without_binary(inner)))
        if getattr(kind, "__pydantic_root_model__", False):
            return self._repaired(value.root, data)
        if isinstance(data, dict) and (names := field_names(kind)) is not None:
            return self._repaired_record(value, names, data)
        if isinstance(data, dict) and isinstance(value, Mapping) and len(data) == len(value):
            pairs = zip(data.items(), value.values(), strict=True)
            return {name: self._repaired(value.get(name, item), dumped) for (name, dumped), item in pairs}
        if isinstance(data, list) and isinstance(value, SEQUENCES + SETS) and len(data) == len(value):
            return list(map(self._repaired, value, data))
        return data

    def _repaired_record(self, value: Any, names: tuple[str, ...], data: dict[str, Any]) -> dict[str, Any]:
        layout = self._layouts.get(type(value))
        record: dict[str, Any] = {}
        for name in names:
            field = layout.fields.get(name) if layout else None
            written, place = (field.written, field.place) if field else (name, (name,))
            if written in data:
                _place(record, place, self._repaired(getattr(value, name), data.pop(written)))
        extras = getattr(value, "__pydantic_extra__", None) or {}
        return {name: self._repaired(extras.get(name), item) for name, item in data.items()} | record


def _masked(value: object) -> str:
    """In a union that a default does not fit, pydantic goes by the values, and then may not know a secret."""
    if is_secret(value):
        return str(value)
    raise ValueError(f"{type(value).__name__} has no JSON form.")


def _place(record: dict[str, Any], path: Path, item: object) -> None:
    holder: Any = record
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(step, int):
            holder.extend([None] * (max(step + 1, -step) - len(holder)))
        if following is None:
            holder[step] = item
        elif (holder[step] if isinstance(step, int) else holder.get(step)) is None:
            holder[step] = [] if isinstance(following, int) else {}
        holder = holder[step]
