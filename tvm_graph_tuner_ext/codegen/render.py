"""A Program as C, on top of runtime/program.h."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from ..graph.layouts import Shape
from .memory import Placement
from .program import (
    BufferView,
    CheckDivisors,
    CheckIndices,
    Copy,
    Else,
    If,
    KernelCall,
    Program,
    ProgramStep,
)

WEIGHTS_FILE = "weights.bin"
WEIGHTS_SECTION = ".model_weights"

_PLACES = dict(input="IN_CALLER", output="IN_CALLER", weight="IN_WEIGHTS", temporary="IN_ARENA")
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

static const int64_t sizes[] = {{{sizes}}};

static const struct operand operands[] = {{
{operands}
  {{0}}
}};

static int run(const struct run *state) {{
  (void)state, (void)operands;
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
  .description = {{{input_count}, inputs, {output_count}, outputs, {threads}, {instructions}}},
  .sizes = sizes,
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


def render(
    program: Program, arena: Placement, weights: Placement, threads: int, instructions: str
) -> str:
    writer = _StepWriter(program, arena, weights)
    steps = [writer.statement(step) for step in program.steps]
    return _TEMPLATE.format(
        section=WEIGHTS_SECTION,
        file=WEIGHTS_FILE,
        declarations="\n".join(
            f"compiled function{number} __asm__({c_string(symbol)});"
            for symbol, number in writer.functions.items()
        ),
        sizes=_listed([*writer.sizes, 0]),
        operands="\n".join(writer.operands),
        steps="\n".join(f"  {step}" for step in steps),
        inputs=_described(program.inputs),
        outputs=_described(program.outputs),
        input_count=len(program.inputs),
        output_count=len(program.outputs),
        threads=threads,
        instructions=c_string(instructions),
        arena_bytes=arena.bytes,
    )


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _described(tensors: Sequence[tuple[str, BufferView]]) -> str:
    rows = []
    for name, tensor in tensors:
        shape = f"{{{_listed(tensor.shape or [0])}}}"
        fields = c_string(name), c_string(tensor.dtype), len(tensor.shape), shape, 0, tensor.bytes
        rows.append(f"  {{{_listed(fields)}}},")
    return "\n".join(rows)


class _StepWriter:
    """Gives each step's statement, and gathers the tables that those refer to."""

    def __init__(self, program: Program, arena: Placement, weights: Placement) -> None:
        self.offsets = arena.offsets | weights.offsets
        self.input_count = len(program.inputs)
        self.functions: dict[str, int] = {}
        self.operands: list[str] = []
        self.sizes: list[int] = []
        self.shapes: dict[Shape, int] = {}  # where each starts in `sizes`
        self.calls = 0

    def statement(self, step: ProgramStep) -> str:
        operands = f"&operands[{len(self.operands)}]"
        self.operands += map(self._operand, step.tensors)
        if isinstance(step, KernelCall):
            function = self.functions.setdefault(step.symbol, len(self.functions))
            arguments = self.calls, f"function{function}", operands, len(step.tensors)
            self.calls += 1
            return _or_fail("step_call", *arguments)
        if isinstance(step, CheckDivisors):
            return _or_fail("step_check_divisors", operands, c_string(step.subject))
        if isinstance(step, CheckIndices):
            axes = f"&sizes[{self._start_of(step.axes)}]", len(step.axes), step.period
            return _or_fail("step_check_indices", operands, *axes, c_string(step.subject))
        if isinstance(step, Copy):
            return f"step_copy(state, {operands});"
        if isinstance(step, If):
            return f"if (step_is_true(state, {operands})) {{"
        return "} else {" if isinstance(step, Else) else "}"

    def _start_of(self, shape: Shape) -> int:
        if shape not in self.shapes:
            self.shapes[shape] = len(self.sizes)
            self.sizes += shape
        return self.shapes[shape]

    def _operand(self, tensor: BufferView) -> str:
        buffer = tensor.buffer
        dtype = np.dtype(tensor.dtype)
        numbers = {"input": buffer.number, "output": self.input_count + buffer.number}
        fields = (
            _PLACES[buffer.kind],
            _KINDS[dtype.kind],
            8 * dtype.itemsize,
            len(tensor.shape),
            self._start_of(tensor.shape),
            numbers.get(buffer.kind, 0),
            self.offsets.get(buffer, 0) + tensor.offset,
        )
        return f"  {{{_listed(fields)}}},"


def _or_fail(function: str, *arguments: object) -> str:
    return f"if ({function}(state, {_listed(arguments)})) return -1;"
