"""Templates, and how stored values are written in them."""

import json
import re
from base64 import b64encode
from datetime import datetime
from functools import partial
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from relayer_sagas.base.text import visible
from relayer_sagas.operations.repairs import name_to_fire
from relayer_sagas.operations.values import counted, readable, spell, tallied
from relayer_sagas.sagas.records import repair_of, title_of

_STYLE = (files("relayer_sagas.console") / "templates" / "console.css").read_text("utf-8")
STYLE_HASH = f"sha256-{b64encode(sha256(_STYLE.encode()).digest()).decode()}"

_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}\[\],:]|[^\s"{}\[\],:]+')
_DEEPEST_INDENT = 20


def render(template: str, values: dict[str, object]) -> str:
    return _templates.get_template(f"{template}.html").render(values)


def _visible(value: object) -> object:
    """Every value on a page passes here, so that no character in it can hide or reorder the text around it."""
    return visible(value, keeping="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value


def _clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"


def _body(body: bytes, limit: int) -> str:
    """JSON is indented without being parsed into values, so that each number reads as it was stored."""
    text = body[:limit].decode(errors="backslashreplace")
    if len(body) > limit:
        return f"{text}\n… and {counted(len(body) - limit, 'more byte')}"
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    parts, depth = [], 0
    for token in _JSON_TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        line = "\n" + "  " * min(depth, _DEEPEST_INDENT)
        before, after = line * (token in ("}", "]")), line * (token in ("{", "[", ",")) + " " * (token == ":")
        parts.append(f"{before}{token}{after}")
    return "".join(parts)


def _value(value: object, limit: int, indent: int | None = None) -> str:
    """One of a state's JSON values."""
    return _clipped(value if isinstance(value, str) else json.dumps(value, indent=indent, ensure_ascii=False), limit)


def _moment(moment: datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> Markup:
    return Markup('<time datetime="{0}" title="{0}">{1}</time>').format(moment.isoformat(), moment.strftime(pattern))


_templates = Environment(
    loader=PackageLoader("relayer_sagas.console"),
    autoescape=True,
    finalize=_visible,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["style"] = Markup(_STYLE)
_templates.filters.update(
    body=_body,
    clipped=_clipped,
    counted=counted,
    entry_title=title_of,
    moment=_moment,
    number=partial(str.format, "{:,}"),
    name_to_fire=name_to_fire,
    pair=lambda value: (value, value),
    readable=readable,
    repair=repair_of,
    spell=spell,
    tallied=tallied,
    value=_value,
)
