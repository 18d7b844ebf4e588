"""A Program as C, on top of runtime/program.h."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from ..graph.sizes import Requirement, is_open, symbols_in
from .memory import Placement, arena_of, own_bytes, place_slots
from .program import (
    Append,
    BufferView,
    CheckDivisors,
    CheckIndices,
    Copy,
    Define,
    Draw,
    Else,
    End,
    If,
    Keep,
    KernelCall,
    LoopCall,
    Program,
    ProgramStep,
    Repeat,
    Require,
    Reserve,
    Until,
)
from .size_table import Entry, SizeTable

WEIGHTS_FILE = "weights.bin"
WEIGHTS_SECTION = ".model_weights"

_PLACES = {
    "input": "IN_CALLER",
    "output": "IN_CALLER",
    "weight": "IN_WEIGHTS",
    "temporary": "IN_ARENA",
    "slot": "IN_SLOT",
}
_PLAIN_STATEMENTS = {Else: "} else {", End: "}", Repeat: "do {", Keep: ""}
_KINDS = {"i": "SIGNED", "u": "UNSIGNED", "b": "UNSIGNED", "f": "FLOATING"}

# Each array ends with an entry of zeros, since C has no empty ones.
_TEMPLATE = r"""#include "program.h"

__asm__(".pushsection {section}, \"a\"\n"
        ".balign 64\n"
        "weights:\n"
        ".incbin \"{file}\"\n"
        ".byte 0\n"
        ".popsection\n");
extern const char weights[] __attribute__((visibility("hidden")));

{declarations}

static const int64_t constants[] = {{{constants}}};

static const struct formula formulas[] = {{
{formulas}
  {{0}}
}};

static const struct open_size open_sizes[] = {{
{open_sizes}
  {{0}}
}};

static const struct requirement requirements[] = {{
{requirements}
  {{0}}
}};

static const struct requirement later_requirements[] = {{
{later_requirements}
  {{0}}
}};

static const int caches[] = {{{caches}}};

/* The inputs and the outputs come first. */
static const struct operand operands[] = {{
{operands}
  {{0}}
}};

static int run(const struct run *state) {{
  const int64_t *sizes = state->sizes;
  (void)sizes, (void)later_requirements;
{steps}
  return 0;
}}

static const model_tensor inputs[] = {{
{inputs}
  {{0}}
}};

static const model_tensor outputs[] = {{
{outputs}
  {{0}}
}};

const struct program the_program = {{
  .description = {{
    {input_count}, inputs, {output_count}, outputs, {threads}, {instructions}, caches
  }},
  .ends = operands,
  .constants = constants,
  .size_count = {size_count},
  .formulas = formulas,
  .open_sizes = open_sizes,
  .open_size_count = {open_size_count},
  .measured_count = {measured_count},
  .requirements = requirements,
  .slot_count = {slot_count},
  .has_late_outputs = {has_late_outputs},
  .is_random = {is_random},
  .arena_bytes = {arena_bytes},
  .weights = weights,
  .run = run,
}};
"""


def c_string(text: str) -> str:
    """A literal in which no text can mean anything else."""
    data = text.encode(errors="backslashreplace")
    escaped = re.sub(rb"[^\w ',.:-]", lambda match: b"\\%03o" % match[0][0], data)
    return f'"{escaped.decode()}"'


def render(program: Program, weights: Placement, threads: int, instructions: str) -> str:
    writer = _StepWriter(program, weights)
    steps = [writer.statement(step) for step in program.steps]
    table = writer.table
    requirements = [_requirement(each, table) for each in program.requirements]
    caches = [program.caches.get(number, -1) for number in range(len(program.outputs))]
    return _TEMPLATE.format(
        section=WEIGHTS_SECTION,
        file=WEIGHTS_FILE,
        declarations="\n".join(writer.declarations.values()),
        constants=_listed([*table.constants, 0]),
        size_count=len(table.constants),
        formulas=_rows(row for stage in table.stages for row in (*stage, [0])),
        open_sizes=_rows(_open_sizes(program, table)),
        open_size_count=len(program.symbols),
        measured_count=len(table.stages) - 1,
        requirements=_rows(requirements),
        later_requirements=_rows(writer.requirements),
        caches=_listed(caches),
        slot_count=len(set(writer.slots.values())),
        has_late_outputs=int(program.has_late_outputs),
        is_random=int(program.is_random),
        operands=_rows(writer.operands),
        steps="\n".join(f"  {step}" for step in steps),
        inputs=_rows(_described(*pair) for pair in program.inputs),
        outputs=_rows(_described(*pair) for pair in program.outputs),
        input_count=len(program.inputs),
        output_count=len(program.outputs),
        threads=threads,
        instructions=c_string(instructions),
        arena_bytes=writer.arena.bytes,
    )


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _rows(rows: Iterable[Iterable[object]]) -> str:
    return "\n".join(f"  {{{_listed(row)}}}," for row in rows)


def _described(name: str, tensor: BufferView) -> Sequence[object]:
    shape = ["MODEL_OPEN" if is_open(size) else size for size in tensor.shape]
    names = [c_string(str(size)) if is_open(size) else 0 for size in tensor.shape]
    return (
        c_string(name),
        c_string(tensor.dtype),
        len(shape),
        f"{{{_listed(shape or [0])}}}",
        0,
        0 if is_open(tensor.bytes) else tensor.bytes,
        f"{{{_listed(names or [0])}}}",
    )


def _open_sizes(program: Program, table: SizeTable) -> Iterator[Sequence[object]]:
    """Each with the first input and the axis that tell it, or else with its first formula."""
    for symbol in program.symbols:
        shapes = (tensor.shape for _, tensor in program.inputs)
        yield next(
            (c_string(symbol.name), number, shape.index(symbol.size), 0)
            for number, shape in enumerate(shapes)
            if symbol.size in shape
        )
    firsts = accumulate(len(stage) + 1 for stage in table.stages)
    for symbol, first in zip(program.measured, firsts):
        yield c_string(symbol.name), -1, 0, first


def _requirement(requirement: Requirement, table: SizeTable) -> Sequence[object]:
    gap, reason = requirement
    numbers = [table.entry(symbol.size).place for symbol in symbols_in(gap)]
    return c_string(reason), table.entry(gap), table.row(numbers), len(numbers)


class _StepWriter:
    """Gives each step's statement, and gathers the tables that those refer to."""

    def __init__(self, program: Program, weights: Placement) -> None:
        self.program = program
        self.table = SizeTable(program.symbols, program.measured)
        self.arena = arena_of(program, self.table)
        self.slots = place_slots(program)
        self.weights = weights
        self.declarations: dict[str, str] = {}  # by symbol
        self.requirements: list[Sequence[object]] = []
        self.operands = [self._operand(x) for _, x in program.inputs + program.outputs]
        self.calls = 0

    def statement(self, step: ProgramStep) -> str:
        if type(step) in _PLAIN_STATEMENTS:
            return _PLAIN_STATEMENTS[type(step)]
        operands = f"&operands[{len(self.operands)}]"
        self.operands += map(self._operand, step.tensors)
        match step:
            case KernelCall():
                return self._call(step, operands)
            case CheckDivisors():
                return _or_fail("step_check_divisors", operands, c_string(step.subject))
            case CheckIndices():
                axes = f"&sizes[{self.table.row(step.axes)}]", len(step.axes)
                details = self._size(step.period), c_string(step.subject)
                return _or_fail("step_check_indices", operands, *axes, *details)
            case If():
                return f"if (step_integer(state, {operands})) {{"
            case Until():
                return f"}} while (step_goes_on(state, {operands}, {self._size(step.trips)}));"
            case Append():
                return _or_fail("step_append", operands, int(step.grows))
            case Define():
                size = self.table.entry(step.size)
                value = (
                    f"step_integer(state, {operands})" if step.tensors else self._size(step.value)
                )
                return _or_fail("step_define", size, value, c_string(step.subject))
            case Require():
                self.requirements.append(_requirement(step.requirement, self.table))
                return _or_fail(
                    "step_require", f"&later_requirements[{len(self.requirements) - 1}]"
                )
            case Reserve():
                return _or_fail("step_reserve", operands)
            case Draw():
                return f"step_draw(state, {operands});"
        assert isinstance(step, Copy)
        return f"step_copy(state, {operands});"

    def _call(self, step: KernelCall, operands: str) -> str:
        """It is left out in a call in which it has nothing to write."""
        name = self._declared(step)
        arguments = [self.calls, name, operands, len(step.tensors)]
        self.calls += 1
        if isinstance(step, LoopCall):
            function = step.function
            arguments += f"&sizes[{self.table.row(function.sizes)}]", self._size(function.work)
        else:
            arguments.append("INT64_MAX" if step.work is None else self._size(step.work))
        statement = _or_fail("step_loop" if isinstance(step, LoopCall) else "step_call", *arguments)
        result = step.tensors[-1]
        is_alias = result.buffer in self.program.aliases
        written = own_bytes(self.program, result.buffer) if is_alias else result.bytes
        return f"if ({self._size(written)}) {statement}" if is_open(written) else statement

    def _declared(self, step: KernelCall) -> str:
        symbol = step.symbol
        name = f"function_{hashlib.sha256(symbol.encode()).hexdigest()[:16]}"
        kind = "loop" if isinstance(step, LoopCall) else "compiled"
        self.declarations[symbol] = f"{kind} {name} __asm__({c_string(symbol)});"
        return name

    def _size(self, size: int) -> str:
        return f"sizes[{self.table.entry(size)}]" if is_open(size) else str(size)

    def _offset(self, tensor: BufferView) -> Entry:
        buffer = tensor.buffer
        if buffer.kind != "temporary":
            return self.table.entry(self.weights.offsets.get(buffer, 0) + tensor.offset)
        start = self.arena.offsets[buffer]
        if not self.program.symbols:
            return self.table.entry(self.table.constants[start.place] + tensor.offset)
        return start + self.table.entry(tensor.offset) if tensor.offset else start

    def _operand(self, tensor: BufferView) -> Sequence[object]:
        buffer = tensor.buffer
        dtype = np.dtype(tensor.dtype)
        numbers = {"input": buffer.number, "output": len(self.program.inputs) + buffer.number}
        return (
            _PLACES[buffer.kind],
            _KINDS[dtype.kind],
            8 * dtype.itemsize,
            len(tensor.shape),
            self.table.row(tensor.shape),
            numbers.get(buffer.kind, self.slots.get(buffer, 0)),
            self._offset(tensor),
        )


def _or_fail(function: str, *arguments: object) -> str:
    return f"if ({function}(state, {_listed(arguments)})) return -1;"
