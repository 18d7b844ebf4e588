"""A model that grows by one random node at a time."""

import math
import random

import numpy as np
import onnx
import onnxruntime
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.support.special_values import with_special_values
from tvm_graph_tuner_ext.verify.mending import mend

MICROSOFT = "com.microsoft"
RECIPES = {}  # by domain and op: a function of a Net that adds that op
_OF_ONNX_RUNTIME = "SimplifiedLayerNormalization"  # though it is in the standard's domain
_DRAWS = 12
# Where ONNX Runtime's answer for NaN or an infinity is an accident, from which output on. It
# clips a NaN in a recurrence to a number, and adds a mask to it. A Fourier transform's and a
# resampling's depend on the order of the sum, and no integer stands for NaN.
_OPEN_ON_SPECIAL_VALUES = {
    **dict.fromkeys(["RNN", "GRU", "LSTM", "Attention", "DFT", "STFT", "Resize", "Upsample"], 0),
    "DynamicQuantizeLinear": 0,
    "MaxPool": 1,
    "RoiAlign": 0,  # a sample outside the picture is its first pixel times zero
}


def recipe(ops, domain=""):
    def add(function):
        RECIPES.update({(domain, op): function for op in ops.split()})
        return function

    return add


def exists(key, opset):
    domain, op = key
    return (
        bool(domain)
        or op == _OF_ONNX_RUNTIME
        or (defs.has(op, opset) and not defs.get_schema(op, opset).deprecated)
    )


def random_model(seed, opset, keys):
    """A model with a node of each op, and two runs of it: inputs, and outputs by name.

    The second has NaN, infinities and zeros. An output that they leave open is None there.
    """
    net = Net(seed, opset)
    for key in keys:
        net.draw(key)
    special = [{name: net.special[name] for name in names} for names in (net.inputs, net.results)]
    return net.model(net.nodes, net.results), (net.inputs, net.expected()), tuple(special)


class Rejected(Exception):
    """ONNX Runtime does not run such a node."""


class Net:
    def __init__(self, seed, opset):
        self.opset = opset
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(self.random.getrandbits(32))
        self.nodes = []
        self.results = []
        self.values = {}
        self.inputs = {}
        self.constants = {}
        self.special = {}  # the values of a second run
        self.domain = self.op = self.evaluator = None

    def draw(self, key):
        """The onnx package's own evaluator serves for an op that ONNX Runtime lacks."""
        for self.evaluator in [_onnx_runtime] * _DRAWS + [_onnx_reference] * _DRAWS:
            self.domain, self.op = key
            counts = (len(self.nodes), len(self.results))
            try:
                return RECIPES[key](self)
            except Rejected as error:
                reason = error
                del self.nodes[counts[0] :], self.results[counts[1] :]
        raise AssertionError(f"nothing runs {key} in opset {self.opset}: {reason}")

    def expected(self):
        return {name: self.values[name] for name in self.results}

    # Random choices.

    def pick(self, *options):
        return self.random.choice(options)

    def number(self, low, high):
        return self.random.randint(low, high)

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def shape(self, fewest=1, most=4):
        return self.numbers(self.number(fewest, most), 1, 5)

    def axis(self, rank):
        return self.number(-rank if self.opset > 10 else 0, rank - 1)

    def axes(self, rank, count=None):
        chosen = self.random.sample(range(rank), count or self.number(1, rank))
        return [axis - rank * (self.opset > 10 and self.pick(0, 1)) for axis in chosen]

    def broadcastable(self, shape):
        return [self.pick(1, size, size) for size in shape[self.number(0, len(shape)) :]]

    # Tensors, by name.

    def _name(self, array, holder):
        name = f"v{len(self.values)}"
        self.values[name] = self.special[name] = holder[name] = array
        return name

    def const(self, value, dtype=None):
        array = np.asarray(value, dtype)
        is_double = array.dtype == "float64" and dtype is None
        return self._name(array.astype("float32") if is_double else array, self.constants)

    def given(self, array):
        return self._name(np.asarray(array), self.inputs)

    def array(self, shape, dtype="float32", low=-2, high=2):
        if "float" in dtype:
            return np.asarray(self.rng.uniform(low, high, shape), dtype)
        low, high = (0, 1) if dtype == "bool" else (max(low, np.iinfo(dtype).min), high)
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def fresh(self, shape, *kind):
        """A new input. An op with steps needs one, or a rounding error could tip it."""
        name = self.given(self.array(shape, *kind))
        self.special[name] = with_special_values(self.values[name], seed=len(self.values))
        return name

    def weight(self, shape, *kind):
        return self.const(self.array(shape, *kind), kind[0] if kind else "float32")

    def either(self, shape, *kind):
        return self.pick(self.fresh, self.weight)(shape, *kind)

    def data(self, shape):
        """Floats, often an earlier result brought to this shape."""
        earlier = [name for name in self.results[-8:] if _is_tame(self.values[name])]
        if not earlier or self.pick(0, 1):
            return self.fresh(shape)
        x = self.add("Reshape", self.pick(*earlier), self.const([-1]), keep=False)
        places = np.arange(math.prod(shape)).reshape(shape) % self.values[x].size
        return self.add("Gather", x, self.const(places), keep=False)

    def shape_of(self, name):
        return list(self.values[name].shape)

    # Nodes.

    def node(self, *inputs, **named):
        """The op that is being drawn."""
        return self.add(self.op, *inputs, domain=self.domain, **named)

    def add(self, op, *inputs, domain="", outputs=1, keep=True, **named):
        """A named value is an attribute or a constant input, as the opset has it, or left out."""
        inputs = list(inputs)
        attrs = {k: v for k, v in named.items() if v is not None}
        if not domain and op != _OF_ONNX_RUNTIME:
            schema = defs.get_schema(op, self.opset)
            for i, port in enumerate(schema.inputs):
                if port.name in attrs:
                    value = attrs[port.name]
                    inputs += [""] * (i - len(inputs))
                    inputs.append(value if isinstance(value, str) else self.const(value))
            attrs = {name: value for name, value in attrs.items() if name in schema.attributes}
            outputs = min(outputs, schema.max_output)
        names = [f"{op}_{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, domain=domain, **attrs))
        read = inputs_within(self.nodes[-1])
        feed = {name: self.values[name] for name in sorted(read) if name in self.values}
        self._evaluate(self.nodes[-1:], feed, names)
        self.results += [
            name for name in names if keep and isinstance(self.values[name], np.ndarray)
        ]
        return names[0] if outputs == 1 else names

    def _evaluate(self, nodes, feed, names):
        constants = {name: x for name, x in feed.items() if name in self.constants}
        feed = {name: x for name, x in feed.items() if name not in constants}
        try:
            results = self.evaluator(self.model(nodes, names, feed, constants), feed)
        except Exception as error:
            raise Rejected(error) from error
        self.values.update(zip(names, results))
        self.special.update(dict.fromkeys(names))
        special = {name: self.special[name] for name in feed}
        settled = names[: _OPEN_ON_SPECIAL_VALUES.get(nodes[-1].op_type)]
        if settled and all(x is not None for x in special.values()):
            mend(model := self.model(nodes, names, special, constants))
            with np.errstate(all="ignore"):
                self.special.update(zip(settled, self.evaluator(model, special)))

    def model(self, nodes, outputs, inputs=None, constants=None):
        inputs, constants = (self.inputs, self.constants) if inputs is None else (inputs, constants)
        graph = helper.make_graph(
            nodes,
            "random",
            [_declared(name, value) for name, value in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in constants.items()],
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _declared(name, value):
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, onnx.TensorProto.FLOAT, None)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


def inputs_within(node):
    graphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    nodes = [node, *(inner for graph in graphs for inner in graph.node)]
    return {name for each in nodes for name in each.input}


def _is_tame(array):
    return array.dtype == "float32" and array.size and 0.1 < np.abs(array).max() < 10


def _onnx_runtime(model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def _onnx_reference(model, feed):
    results = ReferenceEvaluator(model).run(None, feed)
    return [x if isinstance(x, list) else np.asarray(x) for x in results]
