"""What a send accepted arrives, however late. Every other body is validated in full."""

import dataclasses
import json
import time
from datetime import UTC, datetime, timedelta
from typing import Annotated, Generic, Literal, TypeVar

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, FutureDatetime, WrapValidator, model_validator

from relayer_sagas import DecodeError, MessageError
from relayer_sagas.messages.codec import Codec
from tests.messages.test_codec import as_plain_json, dataclass_of, model_of

T = TypeVar("T")


class Clock:
    day = 0


@pytest.fixture(autouse=True)
def _first_day():
    Clock.day = 0


def ahead(day):
    if day <= Clock.day:
        raise ValueError("is over")
    return day


def behind(day):
    if day > Clock.day:
        raise ValueError("is to come")
    return day


Ahead = Annotated[int, AfterValidator(ahead)]


class After(BaseModel, extra="forbid"):
    item: int

    @model_validator(mode="after")
    def check(self):
        ahead(self.item)
        return self


class Before(BaseModel):
    item: int

    @model_validator(mode="before")
    @classmethod
    def check(cls, data):
        ahead(data["item"])
        return data


class PostInit(BaseModel):
    item: int
    _seen: bool = False

    def model_post_init(self, context):
        ahead(self.item)


@dataclasses.dataclass
class Plain:
    item: int

    def __post_init__(self):
        ahead(self.item)


@pydantic.dataclasses.dataclass(frozen=True, slots=True)
class Validated:
    item: Ahead


class Flagged(BaseModel):
    item: int
    is_late: bool = False

    @model_validator(mode="after")
    def flag(self):
        self.is_late = self.item <= Clock.day
        return self


REJECTING = [
    model_of(Ahead),
    dataclass_of(Ahead),
    model_of(Annotated[int, BeforeValidator(ahead)]),
    model_of(Annotated[int, WrapValidator(lambda day, handler: ahead(handler(day)))]),
    model_of(Annotated[int, WrapValidator(lambda day, handler: handler(ahead(day)))]),
    model_of(Annotated[int, pydantic.PlainValidator(ahead)]),
    After,
    Before,
    PostInit,
    Plain,
    Validated,
]
CHANGING = [model_of(Annotated[int, AfterValidator(lambda day: max(day, Clock.day))]), Flagged]


def test_a_future_datetime_arrives_after_it_has_passed():
    box = model_of(list[model_of(FutureDatetime)])
    codec = Codec(box)
    moment = datetime.now(UTC) + timedelta(seconds=1)
    body = codec.encode(sent := box(item=[{"item": moment}]))
    while datetime.now(UTC) <= moment + timedelta(milliseconds=10):
        time.sleep(0.05)
    assert Codec(box).decode(body) == sent
    with pytest.raises(DecodeError, match="in the future"):
        Codec(box).decode(json.dumps(as_plain_json(body)).encode())
    with pytest.raises(MessageError, match="in the future"):
        Codec(box).encode(sent)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("cls", REJECTING + CHANGING)
def test_a_value_arrives_as_sent_although_its_validator_has_changed_its_mind(cls, is_nested):
    sent = model_of(dict[str, cls])(item={"a": cls(item=5)}) if is_nested else cls(item=5)
    body = Codec(type(sent)).encode(sent)
    assert pydantic.TypeAdapter(type(sent)).validate_json(body) == sent
    Clock.day = 9
    assert Codec(type(sent)).decode(body) == sent


@pytest.mark.parametrize("cls", REJECTING)
def test_a_foreign_or_an_edited_body_is_validated(cls):
    body = Codec(cls).encode(cls(item=5))
    Clock.day = 9
    for other in (b'{"item":5}', b'{"item":5}' + b" " * 56, body.replace(b"5", b"6"), body[:-1]):
        with pytest.raises(DecodeError):
            Codec(cls).decode(other)


def test_a_verdict_binds_only_the_validator_that_gave_it():
    body = Codec(box := model_of(Ahead)).encode(box(item=5))
    Clock.day = 9
    with_new_field = pydantic.create_model("Renamed", item=(Ahead, ...), added=(Ahead, 99))
    assert Codec(with_new_field).decode(body).item == 5
    for stricter in (pydantic.Field(gt=5), AfterValidator(lambda day: ahead(day - 1))):
        with pytest.raises(DecodeError):
            Codec(model_of(Annotated[Ahead, stricter])).decode(body)


def test_a_union_gives_the_member_that_was_sent():
    over, coming = model_of(Annotated[int, AfterValidator(behind)]), model_of(Ahead)
    box = model_of(over | coming)
    body = Codec(box).encode(box(item=coming(item=5)))
    Clock.day = 9
    assert type(Codec(box).decode(body).item) is coming


def test_a_validator_still_runs_for_what_else_it_does():
    class Indexed(BaseModel):
        names: list[str]
        _index: dict[str, int]

        @model_validator(mode="after")
        def index(self):
            self._index = {name: number for number, name in enumerate(self.names)}
            return self

    codec = Codec(Indexed)
    assert codec.decode(codec.encode(Indexed(names=["a"])))._index == {"a": 0}


def test_a_value_that_was_read_late_can_be_changed_and_stored_again():
    cls = pydantic.create_model("Offer", until=(Ahead, ...), views=(int, 0))
    codec = Codec(cls)
    body = codec.encode(cls(until=5))
    Clock.day = 9
    offer = codec.decode(body)
    assert codec.encode(offer) == body
    offer.views += 1
    assert codec.decode(codec.encode(offer)) == offer


def test_a_verdict_covers_a_lifted_value_only_if_the_send_saw_it():
    codec = Codec(box := model_of(Ahead))
    body = codec.encode(box(item=5))
    Clock.day = 9
    assert codec.decode(b'{"item":5,"added":1}', lifted_from=body).item == 5
    with pytest.raises(DecodeError, match="is over"):
        codec.decode(b'{"item":6}', lifted_from=body)


def test_a_validator_may_still_translate_a_value_that_the_class_no_longer_takes():
    renamed = {}
    translated = BeforeValidator(lambda name: renamed.get(name, name))
    body = Codec(box := model_of(Annotated[Literal["old"], translated])).encode(box(item="old"))
    renamed["old"] = "new"
    assert Codec(model_of(Annotated[Literal["new"], translated])).decode(body).item == "new"


def test_recursive_generic_and_root_models_keep_their_verdicts():
    class Days(pydantic.RootModel[list[Ahead]]):
        _seen: bool = True

    class Node(BaseModel, Generic[T], extra="allow"):
        item: T
        children: "list[Node[T]]" = []

    sent = Node[Days](item=[5], children=[{"item": [6]}], more=1)
    body = Codec(Node[Days]).encode(sent)
    Clock.day = 9
    arrived = Codec(Node[Days]).decode(body)
    assert arrived == sent
    assert arrived.model_dump(exclude_unset=True) == sent.model_dump(exclude_unset=True)


def test_an_error_names_the_members_of_a_union_by_their_classes():
    with pytest.raises(DecodeError, match=r"Box\.item\.Plain\.item.*Box\.item\.PostInit\.item"):
        Codec(model_of(Plain | PostInit)).decode(b'{"item": {}}')
