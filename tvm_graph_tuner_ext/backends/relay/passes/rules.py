"""What a scope rule says, and how node names are matched to rules."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import relay

from ....core.errors import TunerError

IGNORED = "ignored"
ROLE_ATTR = "graph_tuner.role"
Ports = Mapping[tuple[str, int], int | str]


class Mismatch(Exception):
    """Raised, with the reason, for a scope that is not what its name says."""


@dataclass(frozen=True)
class Scope:
    """One instance of a rule. All its expressions are type-checked."""

    name: str
    children: Mapping[str, Sequence[relay.Expr]]  # one exported node can be several Relay nodes
    inputs: Sequence[relay.Expr]  # in the order of the fused op's ports
    outputs: Sequence[relay.Expr]


@dataclass(frozen=True)
class Rule:
    """Scopes called `name`, or one of `aliases`, become one call.

    `inputs` and `outputs` map (child, index) to the fused op's index, or to IGNORED. Without
    `inputs` the op takes all that the scope reads, and without `outputs` it gives the last value.
    `op(scope, *inputs)` makes the fused call. It is given stand-ins for the inputs, and must raise
    `Mismatch` unless the scope's structure computes just that. Without it, the scope becomes a
    composite function whose layout `role` is "fixed" or "flexible".
    """

    name: str
    counts: Sequence[int]
    required: Sequence[str] = ()
    inputs: Ports | None = None
    outputs: Ports | None = None
    op: Callable[..., relay.Expr] | None = None
    role: str = "fixed"
    aliases: Sequence[str] = ()
    label: str = ""  # what summaries call one instance

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise TunerError(f"rule {self.name!r}: {problem}")

    def _problem(self) -> str | None:
        lists = self.required, self.aliases
        if not (self.op is None or callable(self.op)):
            return "`op` is a function"
        if not all(isinstance(ports, Mapping | None) for ports in (self.inputs, self.outputs)):
            return "`inputs` and `outputs` are dicts"
        if not all(isinstance(x, Collection) and not isinstance(x, str) for x in lists):
            return "`required` and `aliases` are lists of names"
        if not all(isinstance(name, str) and all(name.split("/")) for name in self.names):
            return "a scope's name is not empty, and has no slash at either end"
        if not isinstance(self.counts, list | tuple | range) or not self.counts:
            return "`counts` lists the allowed numbers of children, as in [3, 4]"
        if self.role not in ("fixed", "flexible"):
            return f"the role is 'fixed' or 'flexible', not {self.role!r}"
        for side, ports in (("inputs", self.inputs), ("outputs", self.outputs)):
            if not all(isinstance(key, tuple) and len(key) == 2 for key in ports or {}):
                return f"the keys of `{side}` are (child, index)"
            used = set((ports or {}).values()) - {IGNORED}
            if used != set(range(len(used))):
                return f"`{side}` must map to 0, 1, 2... with no gap, or to {IGNORED!r}"
        if self.outputs is not None and set(self.outputs.values()) <= {IGNORED}:
            return "`outputs` maps nothing to output 0"
        return None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def known_children(self) -> set[str]:
        ports = [*(self.inputs or {}), *(self.outputs or {})]
        return {*self.required, *(child for child, _ in ports)}


class ScopeChild(NamedTuple):
    rule: Rule
    scope: str
    child: str


class ScopeFinder:
    """Finds the outermost scope in a node's name that some rule is for. Later rules prevail."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        by_name = {name: rule for rule in rules for name in rule.names}
        names = sorted(by_name, key=len, reverse=True)
        self._rules = [(by_name[name], by_name[name].known_children) for name in names]
        numbered = (
            "".join(f"{re.escape(part)}(?:_[1-9][0-9]*)?/" for part in name.split("/"))
            for name in names
        )
        self._scope = re.compile("(?:^|/)(?:" + "|".join(f"({n})" for n in numbered) + ")")

    def place(self, name: str) -> ScopeChild | None:
        name = name.removeprefix("ConstantFolding/")
        match = self._scope.search(name)
        if match is None or match.lastindex is None:
            return None
        rule, known = self._rules[match.lastindex - 1]
        # Converters add ":0" to a value's name, and "__12" or "/Part" to the parts of a split node.
        child = re.sub(r"(:[0-9]+)?(__[0-9]+)?(:[0-9]+)?$", "", name[match.end() :], count=1)
        if child not in known and child.partition("/")[0] in known:
            child = child.partition("/")[0]
        return ScopeChild(rule, name[: match.end() - 1], child)
