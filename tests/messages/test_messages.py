import dataclasses
from typing import Annotated, Any, Union

import pydantic
import pytest
from pydantic import BaseModel
from typing_extensions import TypeAliasType

from relayer_sagas import ConfigurationError, Envelope, MessageError, message
from relayer_sagas.messages.declare import message_type, message_types


@message("orders.placed", key="order_id", version=2)
class OrderPlaced(BaseModel):
    order_id: int | str | None


@message("orders.vip_placed", key="order_id")
class VipOrderPlaced(OrderPlaced):
    pass


class UndeclaredOrderPlaced(OrderPlaced):
    pass


@message("lines.added", key=("order_id", "sku"))
@dataclasses.dataclass
class LineAdded:
    order_id: int
    sku: str | None


DATACLASSES = [
    dataclasses.dataclass,
    dataclasses.dataclass(frozen=True, slots=True, kw_only=True),
    pydantic.dataclasses.dataclass,
    pydantic.dataclasses.dataclass(frozen=True, slots=True),
]


def carried(value):
    return message_type(type(value)).codec.decode(Envelope.of(value).body)


def test_a_declaration_keeps_the_name_version_and_key():
    kind = message_type(OrderPlaced)
    assert (kind.name, kind.version, kind.cls, kind.key_fields) == ("orders.placed", 2, OrderPlaced, ("order_id",))


@pytest.mark.parametrize("dataclass", DATACLASSES)
def test_any_dataclass_can_be_a_message(dataclass):
    @message("pings", key="id")
    @dataclass
    class Ping:
        id: int

    assert carried(Ping(id=7)) == Ping(id=7)
    assert message_type(Ping).key_of(Ping(id=7)) == "7"


@pytest.mark.parametrize("dataclass", DATACLASSES[:3])
def test_a_local_dataclass_may_name_itself_and_classes_defined_later(dataclass):
    def declare():
        @message("orders")
        @dataclass
        class Order:
            line: "Line"
            parent: "Order | None" = None

        @dataclasses.dataclass
        class Line:
            sku: str

        return Order, Line

    order, line = declare()
    decoded = message_type(order).codec.decode(b'{"line": {"sku": "a"}, "parent": {"line": {"sku": "b"}}}')
    assert carried(decoded) == order(line=line("a"), parent=order(line=line("b")))


def test_a_local_model_may_name_a_class_defined_later():
    def declare():
        @message("orders", key="id")
        class Order(BaseModel):
            id: int
            line: "Line"

        class Line(BaseModel):
            sku: str

        return Order

    decoded = message_type(declare()).codec.decode(b'{"id": 1, "line": {"sku": "a"}}')
    assert carried(decoded).line.sku == "a"


def test_an_annotation_that_names_nothing_is_reported_when_the_codec_is_needed():
    kind = message_type(message("broken")(dataclasses.make_dataclass("Broken", [("line", "Nowhere")])))
    with pytest.raises(ConfigurationError, match=r"Broken.*Nowhere"):
        kind.codec.decode(b"{}")


def test_two_classes_may_share_a_name_since_nothing_is_global():
    twin = message("orders.placed")(dataclasses.make_dataclass("Twin", []))
    assert message_type(twin).cls is twin
    assert message_type(OrderPlaced).cls is OrderPlaced


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        *(({"name": name}, "printable characters") for name in ("", "x" * 256, "a\n", "\ud800", None, OrderPlaced)),
        *(({"name": "a", "version": version}, "from 1 to") for version in (0, 2**31, True, "1", 1.0)),
        *(({"name": "a", "key": key}, "a field's name") for key in ((), 7, ("id", "id"), {"id"})),
        ({"name": "a", "key": "idd"}, "no such field. Its fields are: id"),
    ],
)
def test_a_bad_declaration_is_refused(arguments, fix):
    with pytest.raises(ConfigurationError, match=fix):
        message(**arguments)(dataclasses.make_dataclass("Ping", [("id", int)]))


@pytest.mark.parametrize("target", [type("Plain", (), {}), dict, print, LineAdded(1, "a")])
def test_only_models_and_dataclasses_can_be_messages(target):
    with pytest.raises(ConfigurationError, match="pydantic model or a dataclass"):
        message("a")(target)


def test_a_class_has_one_name():
    with pytest.raises(ConfigurationError, match="already the message"):
        message("other")(OrderPlaced)


def test_a_declared_subclass_travels_under_its_own_name():
    envelope = Envelope.of(VipOrderPlaced(order_id=1))
    assert (envelope.type, envelope.version) == ("orders.vip_placed", 1)
    assert message_types(OrderPlaced) == (message_type(OrderPlaced),)


def test_an_undeclared_subclass_is_refused():
    with pytest.raises(MessageError, match=r"UndeclaredOrderPlaced.*derives from OrderPlaced.*@message"):
        Envelope.of(UndeclaredOrderPlaced(order_id=1))


@pytest.mark.parametrize("value", [{"order_id": 1}, None, OrderPlaced])
def test_only_instances_of_messages_can_be_wrapped(value):
    with pytest.raises(MessageError, match="not a message"):
        Envelope.of(value)


@pytest.mark.parametrize(("order_id", "key"), [(0, "0"), ("", ""), (7, "7"), ("7", "7"), ("x" * 255, "x" * 255)])
def test_zero_and_empty_text_are_keys_like_any_other(order_id, key):
    assert message_type(OrderPlaced).key_of(OrderPlaced(order_id=order_id)) == key


@pytest.mark.parametrize("bad", [None, "x" * 256, "a\0", "\ud800"], ids=ascii)
def test_a_key_that_cannot_be_stored_is_refused_by_its_field(bad):
    with pytest.raises(MessageError, match=r"OrderPlaced\.order_id"):
        Envelope.of(OrderPlaced.model_construct(order_id=bad))
    with pytest.raises(MessageError, match=r"^LineAdded\.sku"):
        message_type(LineAdded).key_of(LineAdded(1, bad))


def test_a_composite_key_lists_its_fields_in_the_order_declared():
    assert message_type(LineAdded).key_of(LineAdded(1, "a")) == '["1","a"]'


def test_a_class_without_a_key_gives_none():
    ping = message("pings")(dataclasses.make_dataclass("Ping", []))
    assert message_type(ping).key_of(ping()) is None


@pytest.mark.parametrize(
    "annotation",
    [
        OrderPlaced | LineAdded,
        Union[OrderPlaced, LineAdded],  # noqa: UP007
        Annotated[Annotated[OrderPlaced, 1] | LineAdded | OrderPlaced, "note"],
        TypeAliasType("Outer", TypeAliasType("Inner", OrderPlaced) | LineAdded),
    ],
)
def test_an_annotation_gives_each_of_its_messages_once(annotation):
    assert [kind.cls for kind in message_types(annotation)] == [OrderPlaced, LineAdded]


@pytest.mark.parametrize(
    "annotation", [int, Any, None, "OrderPlaced", OrderPlaced | None, list[OrderPlaced], UndeclaredOrderPlaced]
)
def test_an_annotation_that_is_not_all_messages_is_refused_with_the_fix(annotation):
    with pytest.raises(ConfigurationError, match="@message"):
        message_types(annotation)
