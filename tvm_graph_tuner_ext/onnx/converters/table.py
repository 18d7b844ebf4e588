"""The table of converters.

A converter takes the node's inputs in order, with None for one that is left out, and its
attributes by name, with the defaults of the model's opset filled in. An attribute that it has no
parameter for is refused, unless it has ONNX Runtime's default. So none is ever ignored.
A parameter called `node` gets a `NodeView`.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ...graph.builder import Tensor
from ..draft import Draft, Unsupported

MICROSOFT = "com.microsoft"
F = TypeVar("F", bound=Callable[..., Any])


class NodeView(Protocol):
    draft: Draft
    opset: int
    outputs: Sequence[str]  # empty for one that is not wanted
    path: Sequence[Tensor | int]  # to its graph, as onnx/draws.py has it

    def call(self, graph: Any, arguments: Sequence[Any], *steps: Tensor | int) -> list[Any]:
        """The results of a graph that is an attribute of the node. `steps` tell its runs apart."""

    def call_if_valid(self, graph: Any) -> list[Any]:
        """As `call`, but none if the graph cannot take the shapes that it is given."""

    def steps(self, count: int) -> Iterator[int]:
        """The steps of a loop to unroll. It is refused if `count` like the first are too many."""


class Converter(NamedTuple):
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]

    def trimmed(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Without the last ones that are left out, where it can do without. Some tools list all."""
        places = (x for x in self.parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD)
        needed = sum(x.default is x.empty for x in places)
        while len(inputs) > needed and inputs[-1] is None:
            inputs = inputs[:-1]
        return inputs


CONVERTERS: dict[tuple[str, str], Converter] = {}  # by domain and op


def converts(ops: str, domain: str = "") -> Callable[[F], F]:
    def add(function: F) -> F:
        converter = Converter(function, inspect.signature(function).parameters)
        CONVERTERS.update({(domain, op): converter for op in ops.split()})
        return function

    return add


def add_converters(functions: dict[str, Callable[..., Tensor]], domain: str = "") -> None:
    for ops, function in functions.items():
        converts(ops, domain)(function)


def choose(name: str, value: Any, options: dict[Any, Any]) -> Any:
    """What an attribute's value stands for."""
    if value not in options:
        known = ", ".join(map(str, options))
        raise Unsupported(f"its attribute {name} is {value!r}", f"use one of {known}")
    return options[value]
