"""Relay passes that clear the way for layout tuning. See docs/passes.md.

Each is an ordinary module pass. It returns a type-checked module, leaves the one it was given as
it was, and changes nothing when run again.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm.ir.transform import PassContext, module_pass

from ....core import arguments
from ....core.errors import TunerError, warn
from ..inference import infer
from ..shuffle import channel_shuffle
from ..walk import Functions
from .builtin_rules import BATCH_NORM, CHANNEL_SHUFFLE
from .flatten import flatten_tuple_args
from .fuse import fuse_scopes
from .minimize import minimize_layout_transforms, weigher
from .rules import IGNORED, Mismatch, Rule, Scope
from .type_transforms import insert_type_transforms

__all__ = [
    "IGNORED",
    "FlattenTupleArgs",
    "FuseScopes",
    "InsertTypeTransforms",
    "MinimizeLayoutTransforms",
    "Mismatch",
    "Rule",
    "Scope",
    "channel_shuffle",
    "prepare",
    "register_rule",
]

_RULES = {rule.name: rule for rule in (BATCH_NORM, CHANNEL_SHUFFLE)}
_MOST_DIAGNOSTICS = 5  # in a summary


def register_rule(rule: Rule) -> None:
    """Have `FuseScopes` and `tune` apply `rule`, in place of any other of its name."""
    _RULES[arguments.instance("rule", rule, Rule, "a passes.Rule").name] = rule


@module_pass(opt_level=0)
class InsertTypeTransforms:
    """Convert each argument that is of another kind than its parameter."""

    def transform_module(self, mod: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        return insert_type_transforms(mod)[0].mod


@module_pass(opt_level=0)
class FlattenTupleArgs:
    """Make functions take the leaves of their tuple parameters."""

    def transform_module(self, mod: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        return flatten_tuple_args(Functions(infer(mod)))[0].mod


@module_pass(opt_level=0)
class FuseScopes:
    """Fuse the named scopes that the registered rules, and `rules`, describe.

    A scope that fails its check gets a warning, kept in `diagnostics`; if `strict`, an error.
    """

    def __init__(self, rules: Sequence[Rule] = (), strict: bool = False) -> None:
        self.rules = arguments.items("rules", rules, "a list of passes.Rule", Rule)
        self.strict = arguments.flag("strict", strict)
        self.diagnostics: list[str] = []

    def transform_module(self, mod: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        program, outcome = fuse_scopes(Functions(infer(mod)), [*_RULES.values(), *self.rules])
        self.diagnostics = outcome.diagnostics
        for diagnostic in self.diagnostics:
            if self.strict:
                raise TunerError(diagnostic)
            warn(diagnostic)
        return program.mod


@module_pass(opt_level=0)
class MinimizeLayoutTransforms:
    """Replace the layout transforms of each region by the cheapest set.

    `weights` is "bytes", "counts" or a CostModel.
    """

    def __init__(self, weights: Any = "bytes") -> None:
        self.weigh = weigher(weights)

    def transform_module(self, mod: tvm.IRModule, _: PassContext) -> tvm.IRModule:
        return minimize_layout_transforms(Functions(infer(mod)), self.weigh).mod


def may_name_scopes(names: Iterable[str]) -> bool:
    """False if no rule can apply to ops of these names."""
    text = "\n".join(names).lower()
    scopes = (scope for rule in _RULES.values() for scope in (rule.name, *rule.aliases))
    return any(scope.split("/")[0].lower() in text for scope in scopes)


def prepare(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[str]]:
    """The type-checked module that the tuner reads, and a line for each thing done to get it."""
    program, converted = insert_type_transforms(mod)
    program, flattened = flatten_tuple_args(program)
    program, outcome = fuse_scopes(program, list(_RULES.values()))
    lines = []
    if converted:
        lines.append(f"InsertTypeTransforms: converted arguments in {_count(converted, 'call')}")
    if flattened:
        lines.append(f"FlattenTupleArgs: flattened {_count(flattened, 'function')}")
    if outcome.fused:
        fused = ", ".join(_count(number, label) for label, number in outcome.fused.items())
        lines.append(f"FuseScopes: fused {fused}")
    lines += [f"FuseScopes: {line}" for line in outcome.diagnostics[:_MOST_DIAGNOSTICS]]
    if (more := len(outcome.diagnostics) - _MOST_DIAGNOSTICS) > 0:
        lines.append(f"FuseScopes: left {_count(more, 'more scope')} alone; the pass lists them")
    return program.mod, lines


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
