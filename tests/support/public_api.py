"""Descriptions of public names and commands, to hold against those that a release recorded."""

import dataclasses
import inspect
from importlib import import_module

import typer

PACKAGE = "tvm_graph_tuner_ext"


def resolve(path):
    module, _, name = path.partition(":")
    return getattr(import_module(f"{PACKAGE}.{module}".rstrip(".")), name)


def parameters(function):
    """Each one's name, kind and default. Only a default that is plain data is spelled out."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, str | int | float | list | tuple | None) else "some"

    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in found]


def describe(thing):
    """A dict from "()" and each public member's name to its parameters, if it has any."""
    if inspect.isfunction(inspect.unwrap(thing) if callable(thing) else thing):
        return {"()": parameters(thing)}
    if not inspect.isclass(thing):
        return {}
    found = dict.fromkeys(base.__name__ for base in thing.__mro__[1:-1] if _is_error(base))
    if not _is_error(thing) and not getattr(thing, "_is_protocol", False):
        found["()"] = parameters(thing)
    if dataclasses.is_dataclass(thing):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(thing))
    for base in reversed(thing.__mro__):
        for name in vars(base) if base.__module__.startswith(PACKAGE) else ():
            if not name.startswith("_"):
                member = getattr(thing, name)
                is_method = inspect.isfunction(member) or inspect.ismethod(member)
                found[name] = parameters(member) if is_method else None
    return found


def _is_error(kind):
    return issubclass(kind, BaseException)


def commands():
    """For each command, its arguments and flags with their defaults."""
    group = typer.main.get_command(resolve("cli:app"))
    return {
        name: {
            flag: "required" if p.required else repr(p.default)
            for p in command.params
            for flag in [*p.opts, *p.secondary_opts]
        }
        for name, command in {"": group, **group.commands}.items()
    }
