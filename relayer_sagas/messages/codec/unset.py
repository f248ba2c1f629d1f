"""Carrying which fields were never set, in a body that still holds their values."""

from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from relayer_sagas.messages.codec.comparison import difference
from relayer_sagas.messages.codec.json_text import UNSET, marks_as_endings
from relayer_sagas.messages.codec.layouts import Field, Layout
from relayer_sagas.messages.codec.values import MISSING, SEQUENCES, SETS, Path

_Visit = Callable[[Any, Layout, dict[str, Any]], None]


class UnsetFields:
    """Walks a value side by side with its plain data, wherever the two have the same shape."""

    def __init__(self, layouts: dict[type, Layout]) -> None:
        self._layouts = layouts
        self.are_possible = any(layout.is_model and layout.defaulted for layout in layouts.values())

    def mark(self, value: object, data: Any) -> None:
        """Mark in `data` the unset fields of every model."""
        self._walk(value, data, _mark_model)

    def mark_or_drop(self, value: object, data: Any, dropped: Collection[Field]) -> list[Field]:
        """Mark the defaults of dataclasses too, and take out those of `dropped`. Returns all that could be dropped."""
        droppable: dict[Field, None] = {}

        def visit(record: Any, layout: Layout, members: dict[str, Any]) -> None:
            for field in layout.defaulted:
                if layout.is_model and field.name in record.__pydantic_fields_set__:
                    continue
                is_default = field.is_default(getattr(record, field.name, None))
                if is_default and not field.is_tag:
                    droppable[field] = None
                if is_default and field in dropped:
                    _drop(members, field.place)
                elif layout.is_model or (is_default and field.default is not MISSING):
                    _mark(members, field.place)

        self._walk(value, data, visit)
        return list(droppable)

    def restore(self, value: object, body: bytes) -> bool:
        """Unset the fields that `body` marks, in the value that was read from it. Says whether that changed a value."""
        replaced: list[Field] = []
        self._walk(value, from_json(marks_as_endings(body)), partial(_restore, replaced))
        return bool(replaced)

    def _walk(self, value: Any, data: Any, visit: _Visit) -> None:
        if layout := self._layouts.get(type(value)):
            if layout.is_root:
                self._walk(value.root, data, visit)
            elif type(data) is dict:
                for field in layout.nested:
                    self._walk(getattr(value, field.name, None), _at(data, field.place), visit)
                if layout.defaulted:
                    visit(value, layout, data)
        elif type(data) is list and isinstance(value, SEQUENCES) and len(value) == len(data):
            for item, dumped in zip(value, data, strict=True):
                self._walk(item, dumped, visit)
        elif type(data) is list and isinstance(value, SETS) and any(type(dumped) is dict for dumped in data):
            # A set that was read has an order of its own.
            members = {to_json(item, by_alias=True, round_trip=True, serialize_unknown=True): item for item in value}
            for dumped in data:
                self._walk(members.get(to_json(dumped).replace(UNSET.encode(), b"")), dumped, visit)
        elif type(data) is dict and isinstance(value, Mapping) and len(value) == len(data):
            for (name, dumped), item in zip(data.items(), value.values(), strict=True):
                self._walk(value.get(name, item), dumped, visit)


def _mark_model(record: Any, layout: Layout, members: dict[str, Any]) -> None:
    if layout.is_model:
        fields_set = record.__pydantic_fields_set__
        for field in layout.defaulted:
            if field.name not in fields_set:
                _mark(members, field.place)


def _restore(replaced: list[Field], record: Any, layout: Layout, members: dict[str, Any]) -> None:
    for field in layout.defaulted:
        holder, name = _holder(members, field.place)
        if (name := name + UNSET) not in holder:
            continue
        if layout.is_model:
            record.__pydantic_fields_set__.discard(field.name)
        # Validation does not see a default, so it may be a value that reading would never give.
        item = getattr(record, field.name)
        if item is not field.default and field.is_written_default(holder[name]) and difference(item, field.default):
            object.__setattr__(record, field.name, deepcopy(field.default))
            replaced.append(field)


def _mark(members: dict[str, Any], place: Path) -> None:
    holder, name = _holder(members, place)
    if name not in holder:
        return
    following = []
    while (member := holder.popitem())[0] != name:
        following.append(member)
    holder[name + UNSET] = member[1]
    if following:
        holder.update(reversed(following))


def _drop(members: dict[str, Any], place: Path) -> None:
    holder = _at(members, place[:-1])
    if type(holder) is dict:
        holder.pop(place[-1], None)
    elif type(holder) is list and place[-1] in (-len(holder), len(holder) - 1) and holder:
        holder.pop(place[-1])


def _holder(members: dict[str, Any], place: Path) -> tuple[dict[str, Any], str]:
    """The object that has a field's member, and the member's name. An item of an array has neither."""
    if len(place) == 1:
        return members, place[0]
    holder = _at(members, place[:-1])
    return (holder, place[-1]) if type(holder) is dict and type(place[-1]) is str else ({}, "")


def _at(data: Any, place: Path) -> Any:
    for step in place:
        if type(data) is dict and type(step) is str:
            data = data[step] if step in data else data.get(step + UNSET)
        elif type(data) is list and type(step) is int and -len(data) <= step < len(data):
            data = data[step]
        else:
            return None
    return data
