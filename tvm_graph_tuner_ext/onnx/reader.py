"""From an ONNX model to a Graph, node by node."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper
from onnx.reference import ReferenceEvaluator

from ..core.errors import TunerError, one_line
from ..graph.builder import Tensor
from ..graph.graph import Graph, TooManyOperators, check_size
from ..graph.layouts import Shape
from ..graph.sizes import Undecided, at, fixed_by, is_open, symbols_in
from ..graph.usual import caller_requirements
from . import functions
from .blocks import Stacked
from .converters import CONVERTERS, MICROSOFT
from .draft import Draft, NotStatic, Unsupported
from .draws import label_of
from .fallback import Fallback
from .number_types import carried_as, cast, constant_of, held_as, sparse_constant_of, type_name
from .unknown_ops import EXPORT_AGAIN, USE_STANDARD_OPS, is_default, refusal_of

_MOST_LISTED = 3  # nodes named for one reason
_TAKE_STACKED = "ConcatFromSequence", "Identity"
# Ops of ONNX Runtime's domain that the standard took over, and the opset that has them so.
_ADOPTED = {
    "GatherND": 11,
    "GridSample": 16,
    "Pad": 11,
    "Range": 11,
    "Trilu": 14,
}


class _Unread(Exception):
    """A node that this one depends on was refused. It also stands for that node's results."""


def read(
    model: Any, shapes: Mapping[str, Shape], folder: str, label: str, fallback: Fallback
) -> Graph:
    """`folder` holds the external data, and `label` names the model in a refusal."""
    functions.check_node_count(model)
    while True:
        reader = _OnnxReader(model, shapes, folder, fallback)
        _read_with(reader, model)
        # What the model leaves one value for, such as a conv's channels, is read again as that.
        if not (fixed := fixed_by(caller_requirements(reader.draft.graph))):
            break
        shapes = at(shapes, fixed)
    if reader.refusals:
        raise TunerError(f"cannot read {label}: {reader.listing(_upgrade_for(model, fallback.ir))}")
    return reader.draft.graph.pruned()


def _read_with(reader: "_OnnxReader", model: Any) -> None:
    shapes = reader.shapes
    draft = reader.draft
    graph = reader.draft.graph
    scope = _Scope(reader, ChainMap(), _opsets(model))
    for value in (value for value in model.graph.input if value.name in shapes):
        try:
            name = type_name(value.type.tensor_type.elem_type)
            given = draft.tensor(
                graph.add_input(value.name, (shapes[value.name], carried_as(name)))
            )
            scope.known[value.name] = given.astype(held_as(name)).declaring(name)
        except Unsupported as reason:
            reader.refuse("the input", value.name, reason)
            scope.known[value.name] = _Unread()
    results: list[tuple[str, Any]] = []
    for output, result in zip(model.graph.output, scope.run(model.graph)):
        try:
            results += _outputs(output, result)
        except Unsupported as reason:
            reader.refuse("the output", output.name, reason)
    if not reader.refusals:
        graph.outputs = [result.value for _, result in results]
    graph.output_names = tuple(name for name, _ in results)


def _upgrade_for(model: Any, ir: str | None) -> str:
    """What to do if the file is newer than the installed onnx package, or else nothing."""
    opset = _opsets(model).get("", 0)
    newest = defs.onnx_opset_version()
    if opset > newest:
        gap = f"the file has opset {opset}, and onnx {onnx.__version__} knows up to {newest}"
    elif model.ir_version > onnx.IR_VERSION:
        gap = f"the file has IR version {model.ir_version}, which onnx {onnx.__version__} predates"
    else:
        return ""
    if ir == "relay":
        return f"upgrade onnx, which takes the relax extra ({gap})"
    return f"upgrade onnx ({gap})"


def items_of(name: str, value: Any) -> list[tuple[str, Any]]:
    """A library gives each tensor of a sequence as an output of its own."""
    if isinstance(value, list):
        return [(f"{name}[{i}]", item) for i, item in enumerate(value)]
    return [(name, value)]


def _outputs(output: Any, result: Any) -> Iterator[tuple[str, Any]]:
    """The outputs by name, in the type that the file gives them."""
    if result is None or result == []:
        raise Unsupported("it is empty", "leave it out")
    if isinstance(result, Stacked):
        raise Unsupported("the length of its sequence depends on the data", "join its items")
    code = output.type.tensor_type.elem_type
    for name, x in items_of(output.name, result):
        if isinstance(x, Tensor):
            declared = type_name(code) if code else x.declared or x.dtype
            x = (cast(x, declared) if declared == "bfloat16" else x).astype(carried_as(declared))
        yield name, x


def _opsets(holder: Any) -> dict[str, int]:
    return {_domain(entry): entry.version for entry in holder.opset_import}


def _domain(thing: Any) -> str:
    return "" if thing.domain == "ai.onnx" else thing.domain


class _OnnxReader:
    def __init__(
        self, model: Any, shapes: Mapping[str, Shape], folder: str, fallback: Fallback
    ) -> None:
        self.draft = Draft(fallback)
        self.shapes = shapes
        self.folder = folder
        self.nodes_read = 0
        self.functions = functions.local_functions(model)
        self.refusals: dict[tuple[str, str, str], list[str]] = {}

    def refuse(self, what: str, name: str, reason: Unsupported) -> None:
        self.refusals.setdefault((what, str(reason), reason.cure), []).append(name)

    def needing_fixed(self, sizes: Any) -> Unsupported:
        """The refusal of a node that cannot do with those sizes open."""
        symbols = symbols_in(sizes)
        if not self.draft.own_symbols().isdisjoint(symbols):
            return NotStatic("a size that it needs to be fixed depends on the data")
        wanted = {symbol.size for symbol in symbols}
        flags = [
            f"--input-shape {name}="
            + ",".join("N" if n in wanted else "?" if is_open(n) else str(n) for n in shape)
            for name, shape in self.shapes.items()
            if wanted.intersection(shape)
        ]
        names = " and ".join(symbol.name for symbol in symbols)
        return Unsupported(f"it needs {names} to be fixed", f"give {' '.join(flags)}")

    def listing(self, upgrade: str) -> str:
        """An `upgrade` is the cure for whatever the file would otherwise be blamed for."""
        lines = []
        for (what, reason, cure), names in self.refusals.items():
            distinct = list(dict.fromkeys(names))
            more = len(distinct) - _MOST_LISTED
            shown = ", ".join(map(repr, distinct[:_MOST_LISTED]))
            if more > 0:
                shown += f" and {more} more"
            cure = upgrade if upgrade and cure in (EXPORT_AGAIN, USE_STANDARD_OPS) else cure
            lines.append(f"{what} {shown}: {reason}, so {cure}")
        return "; ".join(lines)


@dataclass
class _Scope:
    """One graph, or one call of a function."""

    reader: _OnnxReader
    known: ChainMap[str, Any]  # tensors, lists of them, None for an empty optional
    opsets: Mapping[str, int]
    bound: Mapping[str, Any] = field(default_factory=dict)  # a function's attributes
    prefix: str = ""  # of its nodes' names
    path: Sequence[Tensor | int] = ()  # the label of each node around it, and that node's steps

    def run(self, graph: Any) -> list[Any]:
        draft = self.reader.draft
        folder = self.reader.folder
        weights = [(w.name, w, constant_of) for w in getattr(graph, "initializer", ())]
        sparse = getattr(graph, "sparse_initializer", ())
        for name, proto, load in weights + [(w.values.name, w, sparse_constant_of) for w in sparse]:
            if name in self.known.maps[0]:  # an input, of which this is only the default value
                continue
            try:
                self.known[name] = load(draft, proto, folder)
                self.known[name].label = name
            except Exception as error:  # numpy's, onnx's or the file system's
                self.reader.refuse("the weight", name, _as_refusal(error))
                self.known[name] = _Unread()
        for node in graph.node:
            self.known.update(zip(node.output, self._results(node)))
        names = [getattr(output, "name", output) for output in graph.output]
        if missing := [name for name in names if name not in self.known]:
            self.reader.refuse(
                "the output", missing[0], _as_refusal(ValueError("nothing gives it"))
            )
        return [self.known.get(name, _Unread()) for name in names]

    def _results(self, proto: Any) -> list[Any]:
        node = _Node(self, proto)
        self.reader.nodes_read += 1
        check_size(self.reader.nodes_read)
        try:
            return node.read()
        except _Unread:
            pass
        except TooManyOperators:
            raise
        except Exception as error:  # a node that breaks the spec can fail anywhere
            what = f"{node.domain + '.' if node.domain else ''}{proto.op_type} (opset {node.opset})"
            if isinstance(error, Undecided):
                error = self.reader.needing_fixed(error.size)
            self.reader.refuse(f"{what} at node", node.name, _as_refusal(error))
        return [_Unread()] * len(proto.output)


def _as_refusal(error: Exception) -> Unsupported:
    if isinstance(error, Unsupported):
        return error
    if isinstance(error, OSError):
        return Unsupported(f"it cannot be read ({one_line(error)})", "copy all the model's files")
    return Unsupported(f"it is not valid ({one_line(error)})", EXPORT_AGAIN)


class _Node:
    """One node. Converters see it as a `NodeView`."""

    def __init__(self, scope: _Scope, proto: Any) -> None:
        self.scope = scope
        self.proto = proto
        self.draft = scope.reader.draft
        self.domain = _domain(proto)
        self.outputs = proto.output
        self.path = scope.path
        self.opset = scope.opsets.get(self.domain, 0)
        op = proto.op_type
        if self.domain == MICROSOFT and op in _ADOPTED:
            self.domain = ""
            self.opset = _ADOPTED[op]
        elif not self.domain and (MICROSOFT, op) in CONVERTERS and not defs.has(op):
            self.domain = MICROSOFT  # some exporters leave it out
        self.name = scope.prefix + (proto.name or next(filter(None, proto.output), ""))
        self.attributes = functions.attributes_of(proto, scope.bound)

    def read(self) -> list[Any]:
        key = self.domain, self.proto.op_type
        if local := self.scope.reader.functions.get(
            (self.proto.domain, key[1], self.proto.overload)
        ):
            return self._expand(local, self._inputs(), {**self.scope.opsets, **_opsets(local)})
        schema = functions.schema_of(*key, self.opset)
        if key not in CONVERTERS and (reason := refusal_of(*key, is_standard=bool(schema))):
            raise reason
        converter = CONVERTERS.get(key)
        for name in self.attributes.keys() - schema.attributes.keys() if schema else ():
            raise Unsupported(f"this opset has no attribute {name}", EXPORT_AGAIN)
        unread = [
            name
            for name, attribute in self.attributes.items()
            if converter
            and name not in converter.parameters
            and not is_default(*key, name, attribute)
        ]
        has_body = schema and (schema.has_function or schema.has_context_dependent_function)
        if unread and not has_body:
            raise Unsupported(f"its attribute {unread[0]} is not supported", "leave that out")

        try:
            inputs = self._inputs()
        except _Unread:
            if converter or has_body:
                raise
            raise Unsupported("it is not supported") from None  # so that one line lists them all
        self.draft.node_name = self.name
        if any(isinstance(x, Stacked) for x in inputs) and key[1] not in _TAKE_STACKED:
            raise NotStatic("the length of its sequence depends on the data")
        if converter and not unread:
            results = self._convert(converter, schema, inputs)
        elif schema and all(map(_is_constant, inputs)):
            results = self._evaluate(inputs)
        elif has_body:
            body, opsets = functions.body_of(schema, self.opset, self._resolved(), inputs)
            results = self._expand(body, inputs, opsets, schema)
        else:
            raise Unsupported("it is not supported")
        if any(self.outputs[len(results) :]):
            raise ValueError(f"it has {len(results)} outputs, not {len(self.outputs)}")
        floats = (x.declared for x in inputs if isinstance(x, Tensor) and "float" in x.declared)
        declared = next(floats, "float32")
        return [_declared(result, declared, self.name) for result in results]

    def _inputs(self) -> list[Any]:
        known = self.scope.known
        for name in (name for name in self.proto.input if name and name not in known):
            raise ValueError(f"nothing before it gives its input {name!r}")
        inputs = [known[name] if name else None for name in self.proto.input]
        if any(isinstance(x, _Unread) for x in inputs):
            raise _Unread
        return inputs

    def _convert(self, converter: Any, schema: Any, inputs: list[Any]) -> list[Any]:
        attributes = functions.defaults_of(schema) | self.attributes
        options = {k: self._plain(v) for k, v in attributes.items() if k in converter.parameters}
        if "node" in converter.parameters:
            options["node"] = self
        results = converter.function(*converter.trimmed(inputs), **options)
        return results if isinstance(results, list) else [results]

    def _plain(self, attribute: Any) -> Any:
        value = helper.get_attribute_value(attribute)
        folder = self.scope.reader.folder
        if attribute.type == AttributeProto.TENSOR:
            return constant_of(self.draft, value, folder)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return sparse_constant_of(self.draft, value, folder)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if isinstance(value, bytes) else value

    def _resolved(self) -> Any:
        """The node, with no reference to a function's attributes."""
        node = helper.make_node(
            self.proto.op_type, self.proto.input, self.outputs, domain=self.domain
        )
        node.attribute.extend(self.attributes.values())
        return node

    def _evaluate(self, inputs: list[Any]) -> list[Any]:
        """Work out an op on constants by the onnx package's own implementation."""
        node = self._resolved()
        node.output[:] = [f"output {i}" for i in range(len(self.outputs))]
        arrays = {name: x.known() for name, x in zip(node.input, inputs) if x is not None}
        names = [
            [onnx.ValueInfoProto(name=name) for name in side] for side in (arrays, node.output)
        ]
        evaluator = ReferenceEvaluator(
            helper.make_graph([node], "", *names), opsets=dict(self.scope.opsets)
        )
        results = map(np.asarray, evaluator.run(None, arrays))
        return [self.draft.constant(array, held_as(str(array.dtype))) for array in results]

    def _expand(
        self, function: Any, inputs: list[Any], opsets: Mapping[str, int], schema: Any = None
    ) -> list[Any]:
        defaults = {a.name: a for a in function.attribute_proto} | functions.defaults_of(schema)
        known = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        bound = defaults | self.attributes
        path = *self.path, label_of(self.outputs)
        scope = _Scope(self.scope.reader, ChainMap(known), opsets, bound, f"{self.name}/", path)
        return scope.run(function)

    def call(self, graph: Any, arguments: Sequence[Any], *steps: Tensor | int) -> list[Any]:
        outer = self.scope
        known = ChainMap(dict(zip((value.name for value in graph.input), arguments)), outer.known)
        path = *self.path, label_of(self.outputs), *steps
        results = replace(outer, known=known, path=path).run(graph)
        self.draft.node_name = self.name
        if any(isinstance(result, _Unread) for result in results):
            raise _Unread
        return results

    def call_if_valid(self, graph: Any) -> list[Any]:
        reader = self.scope.reader
        earlier = reader.refusals
        reader.refusals = {}
        try:
            return self.call(graph, [])
        except _Unread:
            if not reader.refusals or any(cure != EXPORT_AGAIN for *_, cure in reader.refusals):
                raise
            reader.refusals = {}
            return []
        finally:
            for key, names in reader.refusals.items():
                earlier.setdefault(key, []).extend(names)
            reader.refusals = earlier

    def steps(self, count: int) -> Iterator[int]:
        reader = self.scope.reader
        graph = self.draft.graph
        before = reader.nodes_read, len(graph.nodes)
        for step in range(count):
            yield step
            if not step:
                for old, new in zip(before, (reader.nodes_read, len(graph.nodes))):
                    check_size(old + count * max(new - old, 1))


def _is_constant(x: Any) -> bool:
    return x is None or (isinstance(x, Tensor) and x.is_constant)


def _declared(result: Any, name: str, label: str) -> Any:
    """A float result has the type of its node's inputs, unless its converter said otherwise."""
    if not isinstance(result, Tensor):
        return result
    result.label = result.label or label
    return result.declaring(name) if result.dtype == "float32" and not result.declared else result
