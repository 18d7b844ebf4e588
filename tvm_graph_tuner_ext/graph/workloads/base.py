"""What every kind of workload has."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from ..layouts import Shape
from ..sizes import Symbol, at, is_open, symbols_in, usual_point, usual_points

# The layout of matrices and of batches of them, which never changes.
MATRIX = "NC"
BYTES = ("uint8", "int8")
NUMBERS = ("float32", "float64", "int32", "int64")  # the types of reductions, scans and sorts

_INDEX_LIMIT = 1 << 31

# A field's annotation states its range, and `Workload.fault` holds it to that.
Count = Annotated[int, msgspec.Meta(ge=1, lt=_INDEX_LIMIT)]
Offset = Annotated[int, msgspec.Meta(ge=0, lt=_INDEX_LIMIT)]
Finite = Annotated[float, msgspec.Meta(gt=-3e38, lt=3e38)]
Counts = Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
Pair = Annotated[tuple[Count, ...], msgspec.Meta(min_length=2, max_length=2)]
Sides = Annotated[tuple[Offset, ...], msgspec.Meta(min_length=4, max_length=4)]
_TypeName = Annotated[str, msgspec.Meta(max_length=64)]
_NumberTypes = Annotated[tuple[_TypeName, ...], msgspec.Meta(min_length=3, max_length=3)]

_KINDS: dict[str, type["Workload"]] = {}


def kind_of(op: str) -> type["Workload"]:
    if op not in _KINDS:
        raise ValueError(f"no kernel runs {op}")
    return _KINDS[op]


@dataclass(frozen=True)
class Workload:
    """One operator at one size. Each kind is a subclass, which adds its own parameters.

    `Workload(op, ...)` gives an instance of the op's kind, as `pathlib.Path` gives the system's.
    """

    op: str
    shape: Counts  # of the data: an NCHW image, a matrix or a batch of matrices
    channels: Count  # of the output; for matrices, its columns
    # The types of the data, the weight and the output.
    dtypes: _NumberTypes = field(default=("float32", "float32", "float32"), kw_only=True)

    ops: ClassVar[tuple[str, ...]] = ()
    ranks: ClassVar[tuple[int, ...]] = (4,)  # that `shape` may have

    def __init_subclass__(cls) -> None:
        _KINDS.update(dict.fromkeys(vars(cls).get("ops", ()), cls))

    def __new__(cls, op: str = "", *args: Any, **parameters: Any) -> Any:
        return object.__new__(kind_of(op) if cls is Workload else cls)

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The open sizes that it depends on. Its kernel takes their values as its last argument."""
        return symbols_in(self)

    @cached_property
    def usual_points(self) -> list[dict[str, int]]:
        """The values of those that it is priced at. With none, that is one point."""
        if not self.symbols:
            return [{}]
        points = [point for point in usual_points(self) if not at(self, point).fault()]
        return points or [usual_point(self)]

    @property
    def at_usual_points(self) -> list["Workload"]:
        if not self.symbols:
            return [self]
        return [_at_point(self, tuple(point.items())) for point in self.usual_points]

    @property
    def is_image(self) -> bool:
        """Whether its data and its result have layouts."""
        return len(self.shape) == 4

    @property
    def has_weight(self) -> bool:
        return isinstance(self, Weighted)

    @property
    def has_epilogue(self) -> bool:
        """Whether the element-wise ops after it run in its kernel."""
        return False

    @property
    def out_shape(self) -> Shape:
        return self.shape

    @property
    def flops(self) -> int:
        return math.prod(self.out_shape)

    @property
    def largest_tensor(self) -> int:
        """The most elements that one of its operands, or its result, has. No size may be open."""
        return max(math.prod(self.shape), math.prod(self.out_shape))

    @property
    def number_types(self) -> str:
        return number_types(self.dtypes)

    def fault(self) -> str | None:
        """Why it describes no operator, if it does not. It may come from an edited file."""
        if self.symbols:
            return _at_point(self, tuple(usual_point(self).items())).fault()
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        try:
            typed = msgspec.convert(given, type(self))
        except msgspec.ValidationError as error:
            return f"a field of the workload is wrong ({error})"
        if typed != self:
            return "a workload holds tuples, not lists"
        if self.op not in self.ops:
            return f"a {type(self).__name__} runs {' or '.join(self.ops)}"
        if len(self.shape) not in self.ranks:
            return f"the shape of {self.op} has {' or '.join(map(str, self.ranks))} sizes"
        if reason := next(iter(self._contradictions()), None):
            return reason
        return "a tensor is too large" if self._reach >= _INDEX_LIMIT else None

    def _contradictions(self) -> Iterable[str]:
        """How its fields, each in its range, disagree. Only the first is asked for."""
        if self.channels != self.shape[2 if len(self.shape) == 3 else 1]:
            yield f"{self.op} cannot change the number of channels"

    @property
    def _reach(self) -> int:
        """A bound on the indices that a kernel computes."""
        return self.largest_tensor

    @property
    def _details(self) -> str:
        """The parameters that its description shows."""
        return ""

    def __str__(self) -> str:
        text = f"{self.op} {dimensions(self.shape)} -> {self.channels}{self._details}"
        return f"{text} {self.dtypes[0]}" if self.dtypes[0] in BYTES else text


@dataclass(frozen=True)
class Storage:
    """As float16, or as codes with a scale for each `block` of a row."""

    bits: Literal[4, 8, 16]
    block: Offset = 0
    has_zeros: bool = False  # whether its zero points are other than the middle of the codes
    rounds: bool = False  # whether the same blocks of the data may be rounded to bytes

    def __str__(self) -> str:
        return f"{self.bits}-bit blocks of {self.block}" if self.block else "float16"


@dataclass(frozen=True)
class Weighted(Workload):
    """A layer with a constant weight, which its kernel takes packed."""

    # Whether a third operand, one integer, stands for zero in the data and its padding.
    has_zero_point: bool = field(default=False, kw_only=True)
    # How the file holds a float32 weight that needs fewer bits. Any kernel may widen it beforehand.
    storage: Storage | None = field(default=None, kw_only=True)

    @property
    def is_narrow(self) -> bool:
        return self.storage is not None

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def weight_shape(self) -> Shape:
        raise NotImplementedError

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.out_shape) * math.prod(self.weight_shape[1:])

    @property
    def largest_tensor(self) -> int:
        return max(super().largest_tensor, math.prod(self.weight_shape))

    def _contradictions(self) -> Iterable[str]:
        if self.has_zero_point and self.dtypes[0] not in BYTES:
            yield "only bytes have a zero point"
        if self.storage and (
            self.dtypes[1] != "float32" or (self.storage.bits == 16) == bool(self.storage.block)
        ):
            yield "a narrow weight stands for float32, and is of float16 or else in blocks"

    def __str__(self) -> str:
        return f"{super().__str__()} from {self.storage}" if self.storage else super().__str__()


@lru_cache(maxsize=1 << 12)  # each config of a workload asks
def _at_point(workload: Workload, point: tuple[tuple[str, int], ...]) -> Workload:
    return at(workload, dict(point))


def dimensions(shape: Shape) -> str:
    return "x".join(f"[{size}]" if is_open(size) else str(size) for size in shape)


def number_types(dtypes: tuple[str, ...]) -> str:
    """The types as users say them: "float32", "uint8 x int8" or "float16 into float32"."""
    data, weight, output = dtypes
    operands = data if data == weight else f"{data} x {weight}"
    usual = output == data or (output == "int32" and "int" in data)
    return operands if usual else f"{operands} into {output}"
