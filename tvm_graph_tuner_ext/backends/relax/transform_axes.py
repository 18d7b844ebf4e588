"""The TIR that the CPU and CUDA schedules of a transform share."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from ...graph.layouts import Transform


class TransformWriter:
    """Makes a function whose body sees both tensors as flat arrays of unsigned integers.

    One of the source's holds `loaded` elements, and one of the result's `stored`.
    """

    def __init__(self, transform: Transform, loaded: int = 1, stored: int = 1) -> None:
        self.item = transform.item_size
        self.dtype = f"uint{8 * self.item}"
        self._index = "int32" if transform.elements < 2**30 else "int64"
        self._params = [
            tirx.decl_buffer([tirx.IntImm("int64", n) for n in shape], transform.dtype, name)
            for name, shape in (("source", transform.src_shape), ("result", transform.dst_shape))
        ]
        self.source, self.result = (
            tirx.decl_buffer(
                [self.index(transform.elements // n)], f"uint{8 * self.item * n}", name
            )
            for name, n in (("src", loaded), ("dst", stored))
        )

    def index(self, value: Any) -> Any:
        return tirx.IntImm(self._index, value) if isinstance(value, int) else value

    def loop(
        self, extent: Any, body: Callable[[Any], Any], kind: Any = None, thread: str = ""
    ) -> Any:
        """A serial loop, one of the `ForKind` given, or one bound to a GPU's `thread` index."""
        variable = tirx.Var("i", self._index)
        binding = tirx.IterVar(None, tirx.Var("t", self._index), 1, thread) if thread else None
        kind = tirx.ForKind.THREAD_BINDING if thread else kind or tirx.ForKind.SERIAL
        return tirx.For(variable, self.index(0), self.index(extent), kind, body(variable), binding)

    def function(self, body: Any) -> tirx.PrimFunc:
        views = [
            tirx.DeclBuffer(view, data=tirx.buffer_data(param))
            for view, param in zip((self.source, self.result), self._params)
        ]
        # Pattern 8 is opaque: Relax does not fuse a scheduled function with its neighbours.
        attributes = {"tirx.is_scheduled": True, "tirx.noalias": True, "op_pattern": 8}
        function = tirx.PrimFunc(self._params, tirx.SeqStmt([*views, body]))
        return function.with_attr({**attributes, "s_tir": True})
