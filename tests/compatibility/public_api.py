"""The public API as data. `python -m tests.compatibility.public_api` adds what is new to the snapshot.

That command never drops anything. To break the API on purpose, delete the line from public_api.json.
"""

import dataclasses
import enum
import inspect
import json
import re
import sys
from importlib import import_module
from inspect import Parameter
from pathlib import Path

import click

import relayer_sagas
from relayer_sagas.cli.root import main

SNAPSHOT = Path(__file__).with_suffix(".json")
REFERENCE = Path(__file__).parents[2] / "docs/api.md"  # what it lists is public
SUBMODULES = re.findall(r"automodule:: relayer_sagas\.(\S+)", REFERENCE.read_text())
# How a parameter is written in the snapshot; "=" follows one that may be left out.
MARKS = {
    Parameter.POSITIONAL_ONLY: "/",
    Parameter.POSITIONAL_OR_KEYWORD: "",
    Parameter.VAR_POSITIONAL: "*",
    Parameter.KEYWORD_ONLY: ":",
    Parameter.VAR_KEYWORD: "**",
}
PROTOCOLS = {"__aenter__", "__call__", "__enter__", "__iter__"}


def current():
    """Each public name with its kind, followed by its parameters if it can be called."""
    roots = {name: getattr(relayer_sagas, name) for name in (*relayer_sagas.__all__, *relayer_sagas._ASYNC_MODULES)}
    for path in SUBMODULES:
        module = import_module(f"relayer_sagas.{path}")
        roots |= {f"{path}.{name}": getattr(module, name) for name in module.__all__}
    for kind in (relayer_sagas.Relayer, relayer_sagas.AsyncRelayer):
        attributes = vars(kind("sqlite://")).items()
        roots |= {f"{kind.__name__}.{name}": type(value) for name, value in attributes if not name.startswith("_")}
    api = {}
    for name, value in roots.items():
        api |= describe(name, value)
    return api | _commands("relayer-sagas", main)


def describe(name, value):
    if not inspect.isclass(value):
        return {name: _entry(value)}
    api = {name: ["class"]}
    for base in reversed(value.__mro__):
        if base.__module__.partition(".")[0] == value.__module__.partition(".")[0]:
            for member in vars(base):
                is_own = not member.startswith(("_", "model_"))
                if is_own or member in PROTOCOLS or (member == "__init__" and not issubclass(value, enum.Enum)):
                    api[f"{name}.{member}"] = _entry(getattr(value, member, None))
    if dataclasses.is_dataclass(value):
        api |= {f"{name}.{each.name}": ["attribute"] for each in dataclasses.fields(value) if each.name[0] != "_"}
    return api


def losses(promised, api):
    """What code that was written against `promised` could no longer do."""
    found = []
    for name, (kind, *before) in promised.items():
        if name not in api:
            found.append(f"{name} is gone")
        elif api[name][0] != kind:
            found.append(f"{name} was {kind}, and is {api[name][0]}")
        else:
            found += [f"{name} {loss}" for loss in _lost_parameters(before, api[name][1:])]
    return found


def _lost_parameters(before, after):
    for index, parameter in enumerate(before):
        if parameter.startswith(":"):
            candidates = [f":{each.lstrip(':')}" for each in after]
        elif parameter.startswith("*"):
            candidates = after
        else:
            candidates = after[index : index + 1]
        if parameter not in candidates and f"{parameter}=" not in candidates:
            yield f"lost or changed {parameter}"
    known = {each.strip(":=") for each in before}
    for parameter in after:
        if parameter.strip(":") not in known and not parameter.endswith("=") and not parameter.startswith("*"):
            yield f"now requires {parameter}"


def _entry(value):
    if isinstance(value, enum.Enum):
        return [f"the value {value.value!r}"]
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return ["attribute"]
    return [
        "async def" if inspect.iscoroutinefunction(value) else "def",
        *(
            MARKS[each.kind] + each.name + ("" if each.default is each.empty else "=")
            for each in inspect.signature(value).parameters.values()
            if each.name != "self" and not each.name.startswith("_")
        ),
    ]


def _commands(name, command):
    options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    api = {name: ["command", *(f":{flag}{'' if each.required else '='}" for each in options for flag in each.opts)]}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            api |= _commands(f"{name} {word}", command.get_command(context, word))
    return api


if __name__ == "__main__":
    api = current()
    if lost := losses(json.loads(SNAPSHOT.read_text()), api):
        sys.exit("\n".join(["The snapshot is unchanged, because:", *lost]))
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(api.items())]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
