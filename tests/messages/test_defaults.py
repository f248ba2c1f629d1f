"""Defaults, unset fields, and attributes that a class makes for itself."""

import dataclasses
import json
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from enum import Enum, IntEnum
from functools import cached_property
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import (
    AfterValidator,
    AliasPath,
    BaseModel,
    Field,
    RootModel,
    SecretStr,
    TypeAdapter,
    create_model,
    model_serializer,
    model_validator,
)
from typing_extensions import TypedDict

from relayer_sagas import DecodeError
from relayer_sagas.messages.codec import Codec
from relayer_sagas.messages.upcasting import Upcasters
from tests.messages.test_codec import Colour, Size, Step, as_plain_json, carried, dataclass_of, model_of, refusal

Lowered = Annotated[str | None, AfterValidator(lambda text: text.lower())]


class Patch(BaseModel, extra="forbid", frozen=True):
    name: str = ""
    email: str | None = None


class Patches(TypedDict):
    first: Patch
    second: Patch


def lifted(body, cls, upcaster):
    upcasters = Upcasters()
    upcasters.add("patch", 1, upcaster)
    return upcasters.decode(Codec(cls), "patch", body, stored=1, current=2)


def test_an_unset_field_arrives_unset_and_its_default_is_on_the_wire():
    body = Codec(Patch).encode(Patch(name="x"))
    assert Codec(Patch).decode(body).model_dump(exclude_unset=True) == {"name": "x"}
    assert as_plain_json(body) == {"name": "x", "email": None}
    assert Patch.model_validate_json(body) == Patch(name="x")
    assert carried(Patch(email=None)).model_fields_set == {"email"}


@pytest.mark.parametrize("box", [model_of, dataclass_of])
@pytest.mark.parametrize(
    ("annotation", "item"),
    [
        (Patch | None, Patch()),
        (list[Patch], [Patch(name="a"), Patch(email=None), Patch()]),
        (deque[Patch], deque([Patch(name="a")])),
        (dict[int, tuple[Patch, int]], {2: (Patch(name=""), 1), 1: (Patch(), 1)}),
        (frozenset[Patch], frozenset([Patch(name="a"), Patch(email="b"), Patch(name="c", email=None)])),
        (Patches, {"second": Patch(name=""), "first": Patch()}),
        (RootModel[list[Patch]], RootModel[list[Patch]]([Patch()])),
        (tuple[Patch, SecretStr], (Patch(), SecretStr("x"))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unset_fields_arrive_unset_at_any_depth(box, annotation, item):
    def patches(value):
        if isinstance(value, Patch):
            return [(value.name, value.email or "", sorted(value.model_fields_set))]
        value = getattr(value, "root", value)
        inner = value.values() if isinstance(value, dict) else value if hasattr(value, "__iter__") else ()
        return sorted(found for each in inner for found in patches(each))

    sent = box(annotation)(item=item)
    assert patches(carried(sent).item) == patches(item) != []
    assert Codec(type(sent)).encode(sent).count(b'"email"') == len(patches(item))


@pytest.mark.parametrize(
    "alias", [{"alias": "N"}, {"serialization_alias": "N"}, {"validation_alias": AliasPath("a", "b")}]
)
def test_an_unset_field_with_an_alias_arrives_unset(alias):
    cls = create_model("Box", count=(int, Field(7, **alias)))
    assert carried(cls()).model_fields_set == set()
    assert b"7" in Codec(cls).encode(cls())


def test_an_unset_field_keeps_the_value_that_it_had():
    class Cart(BaseModel):
        id: UUID = Field(default_factory=uuid4)
        items: list[str] = []
        vat: int = 19

    class Later(Cart):
        vat: int = 21

    cart = Cart()
    cart.items.append("tea")
    arrived = Codec(Later).decode(Codec(Cart).encode(cart))
    assert (arrived.id, arrived.items, arrived.vat, arrived.model_fields_set) == (cart.id, ["tea"], 19, set())


def test_a_value_that_was_read_is_written_as_the_same_bytes():
    codec = Codec(box := create_model("Box", patch=(Patch, Patch()), email=(Lowered, None), name=(Lowered, "")))
    body = codec.encode(box(name="a"))
    assert codec.encode(codec.decode(body)) == body


def test_a_foreign_body_sets_every_field_that_it_has_however_it_is_laid_out():
    for body in (b'{"name":"x","email":null}', b'{\n\t"name"\t : "x",\n\t"email"\t : null\n}'):
        assert Codec(Patch).decode(body).model_fields_set == {"name", "email"}


def test_text_that_looks_like_a_mark_is_carried():
    assert carried(Patch(name='"\t :')) == Patch(name='"\t :')


def test_a_field_stays_unset_through_upcasters_unless_they_change_it():
    body = Codec(Patch).encode(Patch())
    assert lifted(body, Patch, lambda data: data | {"name": "x"}).model_fields_set == {"name"}
    assert lifted(body, Patch, lambda data: {key: data[key] for key in data}).model_fields_set == set()
    assert lifted(body, model_of(Patch), lambda data: {"item": data}).item.model_fields_set == set()
    assert lifted(body, model_of(str), lambda data: {"item": json.dumps(data)}).item == '{"name": "", "email": null}'


def test_a_validator_that_counts_the_set_fields_sees_what_the_senders_saw():
    class Contact(BaseModel):
        email: str | None = None
        phone: str | None = None

        @model_validator(mode="after")
        def has_one(self):
            assert len(self.model_fields_set) == 1
            return self

    assert carried(Contact(phone="1")).model_fields_set == {"phone"}


def test_a_model_that_writes_itself_in_another_shape_still_arrives():
    class Money(BaseModel):
        amount: int
        currency: str = "EUR"

        @model_serializer
        def as_text(self):
            return f"{self.amount} {self.currency}"

        @model_validator(mode="before")
        @classmethod
        def from_text(cls, data):
            return dict(zip(("amount", "currency"), data.split(), strict=True)) if isinstance(data, str) else data

    assert carried(model_of(Money)(item=Money(amount=1))).item == Money(amount=1)


@pytest.mark.parametrize("kind", ["model", "dataclass"])
@pytest.mark.parametrize(
    ("annotation", "default", "is_written"),
    [
        (Lowered, None, False),
        (Annotated[str, Field(min_length=1)], "", False),
        (int, None, False),
        (Lowered, "Bob", True),
        (Sequence[str], (), True),
        (list[int], (1, 2), True),
        (Decimal, "1.50", True),
        (Colour, "red", True),
        (Any, (1, Colour.RED), True),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_default_that_validation_would_not_give_arrives_as_it_is(kind, annotation, default, is_written):
    fields = {"item": (annotation, default), "other": (int, 5)}
    if kind == "model":
        cls = create_model("Box", **fields)
    else:
        cls = dataclasses.make_dataclass("Box", [(name, *field) for name, field in fields.items()])
    assert repr(carried(cls())) == repr(cls())
    body = Codec(cls).encode(cls())
    assert set(as_plain_json(body)) == ({"item", "other"} if is_written else {"other"})
    TypeAdapter(cls).validate_json(body)


def test_a_rejected_default_is_still_rejected_as_a_value():
    cls = create_model("Box", item=(str, Field("", min_length=1)))
    assert "Box.item" in refusal(cls.model_construct(item=""))
    for body in (b'{"item":""}', b'{"item"\t :""}'):
        with pytest.raises(DecodeError, match=r"Box\.item"):
            Codec(cls).decode(body)


def test_a_refusal_names_the_faulty_field_and_not_a_default():
    cls = create_model("Box", email=(Lowered, None), item=(Any, ...))
    assert "Box.item holds tuple" in refusal(cls(item=(1,)))


@pytest.mark.parametrize(
    ("annotation", "item"),
    [
        (str, Step.NEW),
        (int | None, Size.LARGE),
        (Step, "new"),
        (dict[str, list[str]], {Step.NEW: [Step.NEW]}),
        (dict[str, int], defaultdict(int, a=1)),
        (dict[str, int], OrderedDict(a=1)),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_equal_value_in_a_dataclass_arrives_as_the_declared_type(annotation, item):
    arrived = carried(dataclass_of(annotation)(item)).item
    assert arrived == item
    assert repr(arrived) == repr(model_of(annotation)(item=item).item)


def test_a_member_is_refused_where_its_own_class_is_declared_and_would_be_lost():
    assert "Box.item holds Step" in refusal(dataclass_of(str | Step)(Step.NEW))


class Rate(Enum):
    LOW = Decimal("0.07")
    PAIR = (1, 2)
    DAY = date(2030, 1, 1)


class Rank(IntEnum):
    FIRST = 1


class Red(BaseModel):
    colour: Literal[Colour.RED] = Colour.RED


class Low(BaseModel):
    colour: Literal[Rate.LOW] = Rate.LOW


@pytest.mark.parametrize("box", [model_of, dataclass_of])
@pytest.mark.parametrize(
    ("annotation", "item"),
    [
        (Literal[Colour.RED], Colour.RED),
        (Literal[Rank.FIRST, Step.NEW], Rank.FIRST),
        (Literal[Rank.FIRST, Step.NEW], Step.NEW),
        (Literal[b"x"], b"x"),
        (Literal[Colour.RED] | str, "red"),
        (list[Rate], list(Rate)),
        (dict[Literal[1, 2], int], {2: 1}),
        (dict[Literal[Colour.RED], int], {Colour.RED: 1}),
        (Red | Low, Low()),
        (list[Annotated[Red | Low, Field(discriminator="colour")]], [Low(), Red()]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_any_member_of_a_literal_or_an_enum_is_carried(box, annotation, item):
    assert repr(carried(box(annotation)(item=item)).item) == repr(item)


def test_a_literal_member_is_read_from_a_foreign_body_and_nothing_else_is():
    assert Codec(Red).decode(b'{"colour": "red"}').colour is Colour.RED
    with pytest.raises(DecodeError, match=r"Red\.colour"):
        Codec(Red).decode(b'{"colour": "blue"}')


@pytest.mark.parametrize("options", [{}, {"frozen": True, "slots": True}])
def test_a_field_outside_init_is_carried(options):
    @dataclasses.dataclass(**options)
    class Job:
        size: int
        id: UUID = dataclasses.field(init=False, default_factory=uuid4)
        label: str = dataclasses.field(init=False)
        double: int = dataclasses.field(init=False, default=0)
        steps: list[str] = dataclasses.field(init=False, default_factory=list)
        notes: list[str] = dataclasses.field(init=False, default_factory=list)

        def __post_init__(self):
            object.__setattr__(self, "label", f"job-{self.id}")
            object.__setattr__(self, "double", self.size * 2)
            self.steps.append("made")

    job = Job(1)
    job.notes.append("urgent")
    assert carried(job) == job
    assert carried(model_of(list[Job])(item=[job])).item == [job]
    assert lifted(Codec(Job).encode(job), Job, lambda data: data | {"size": 0}).id == job.id
    assert Codec(Job).decode(b'{"size": 0, "double": 9}').double == 0


@pytest.mark.parametrize("declared", [{}, {"token": UUID}])
def test_an_attribute_that_post_init_would_make_anew_is_refused(declared):
    def make(self):
        self.token = uuid4()

    fields = [(name, kind, dataclasses.field(init=False)) for name, kind in declared.items()]
    job = dataclasses.make_dataclass("Job", fields, namespace={"__post_init__": make})
    assert "Job.token" in refusal(job())
    assert "Box.item[0].token" in refusal(model_of(list[job])(item=[job()]))


def test_an_attribute_that_is_no_field_is_refused_on_a_model_and_when_added_later():
    class Job(BaseModel):
        def model_post_init(self, context):
            object.__setattr__(self, "token", uuid4())

    box = dataclass_of(int)(1)
    box.note = "lost"
    assert "Job.token is not a field" in refusal(Job())
    assert "Box.note is not a field" in refusal(box)


def test_derived_cached_and_private_attributes_do_not_stop_a_dataclass():
    @dataclasses.dataclass
    class Line:
        price: int

    @dataclasses.dataclass
    class Order:
        lines: list[Line]

        def __post_init__(self):
            self.total, self._lock = sum(line.price for line in self.lines), threading.Lock()
            for line in self.lines:
                line.order = self

        @cached_property
        def token(self):
            return uuid4()

    order = Order([Line(2)])
    assert order.token
    assert carried(order).total == 2


def test_a_factory_that_gives_a_tuple_for_a_sequence_is_carried():
    for factory in (tuple, lambda: ("a",)):
        cls = create_model("Box", item=(Sequence[str], Field(default_factory=factory)))
        assert carried(cls()).item == factory()


def test_a_factory_that_works_only_at_the_send_is_not_needed_elsewhere():
    tags = [["a"]]
    cls = create_model("Box", item=(list[str], Field(default_factory=tags.pop)))
    assert carried(cls()).item == ["a"]


def test_a_default_is_written_truly_for_readers_that_know_no_marks():
    cls = create_model("Box", password=(SecretStr, SecretStr("hunter2")))
    assert as_plain_json(Codec(cls).encode(cls())) == {"password": "hunter2"}
