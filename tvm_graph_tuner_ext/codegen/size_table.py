"""Every size and offset of a Program, in the one table that its steps read.

Constants stand in it from the start. runtime/sizes.c fills in the rest for each call's sizes:
before the run, or else when the last size that an entry depends on is defined.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..graph.sizes import Formula, Symbol, evaluate, is_open

_OPERATIONS = {"//": "QUOTIENT", "min": "MINIMUM", "max": "MAXIMUM", "broadcast": "BROADCAST"}


@dataclass(frozen=True)
class Entry:
    """A place in the table. Arithmetic on it adds the entry of the result."""

    table: "SizeTable"
    place: int

    def __add__(self, other: "Entry") -> "Entry":
        return self.table.computed("SUM", self, other)

    def __mul__(self, other: "Entry") -> "Entry":
        return self.table.computed("PRODUCT", self, other)

    def larger(self, other: "Entry") -> "Entry":
        return self.table.computed("MAXIMUM", self, other)

    def __str__(self) -> str:
        return str(self.place)


class SizeTable:
    """The symbols come first: those that the caller chooses, then those that are `measured`."""

    def __init__(self, chosen: Sequence[Symbol], measured: Sequence[Symbol] = ()) -> None:
        self.symbols = symbols = [*chosen, *measured]
        self.constants = [0] * len(symbols)
        # Those for before the run, then those for each measured size. Each is the operation, its
        # result, and its operands.
        self.stages: list[list[tuple[str, int, int, int]]] = [[] for _ in range(1 + len(measured))]
        self._stage_of = {len(chosen) + i: 1 + i for i in range(len(measured))}
        self._entries = {symbol.size: Entry(self, i) for i, symbol in enumerate(symbols)}
        self._computed: dict[tuple[str, int, int], Entry] = {}
        self._known: dict[Formula, Entry] = {}
        self._rows: dict[tuple[int, ...], Entry] = {}

    def entry(self, size: int) -> Entry:
        if size not in self._entries:
            self._entries[size] = self._evaluated(size) if is_open(size) else self._new(size)
        return self._entries[size]

    def row(self, sizes: Sequence[int]) -> Entry:
        """The first of as many entries, one after another."""
        if (key := tuple(sizes)) not in self._rows:
            sources = [self.entry(size) if is_open(size) else None for size in key]
            self._rows[key] = Entry(self, len(self.constants))
            for size, source in zip(key, sources):
                own = self._new(0 if source else size)
                if source:
                    self._add_formula("COPY", own, source, source)
        return self._rows[key]

    def computed(self, operation: str, left: Entry, right: Entry) -> Entry:
        if (key := (operation, left.place, right.place)) not in self._computed:
            self._computed[key] = self._new(0)
            self._add_formula(operation, self._computed[key], left, right)
        return self._computed[key]

    def _add_formula(self, operation: str, result: Entry, left: Entry, right: Entry) -> None:
        stage = max(self._stage_of.get(each.place, 0) for each in (left, right))
        self._stage_of[result.place] = stage
        self.stages[stage].append((operation, result.place, left.place, right.place))

    def _new(self, constant: int) -> Entry:
        self.constants.append(constant)
        return Entry(self, len(self.constants) - 1)

    def _evaluated(self, size: int) -> Entry:
        def leaf(each: Symbol | int) -> Entry:
            return self.entry(each.size if isinstance(each, Symbol) else each)

        formulas = {op: partial(self.computed, name) for op, name in _OPERATIONS.items()}
        return evaluate(size, leaf, formulas, self._known)
