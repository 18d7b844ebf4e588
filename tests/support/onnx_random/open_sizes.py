"""Random graphs whose inputs leave open every size that ONNX Runtime lets vary."""

import re
import tempfile
from typing import NamedTuple

import numpy as np
import onnx

from tvm_graph_tuner_ext.backends.reading import read_graph
from tvm_graph_tuner_ext.core.errors import TunerError
from tvm_graph_tuner_ext.graph.sizes import at
from tvm_graph_tuner_ext.graph.usual import caller_requirements

from .net import Net, inputs_within

_TRIES = 6
# ONNX Runtime crashes on these when they are empty, or answers where the spec is silent.
_NEVER_EMPTY = re.compile(
    "RNN|GRU|.*LSTM|STFT|Q.*Pool|(Q|MultiHead|GroupQuery)?Attention|RoiAlign|ReduceMean|MatMulInteger16"
)


class OpenModel(NamedTuple):
    model: onnx.ModelProto
    usual: dict  # the sizes that were drawn, by name
    runs: list  # inputs, and outputs by name
    asked: set  # the ops for which the reader asked to fix a size
    refusals: set  # why it does not take some sizes that ONNX Runtime takes


def open_model(seed, opset, keys, runs=5):
    net = _OpenNet(seed, opset, runs)
    for key in keys:
        net.draw(key)
    model = _opened(net.model(net.nodes, net.results), net.declared)
    runs = [({name: x[name] for name in net.inputs}, outputs) for x, outputs in net.runs]
    return OpenModel(model, net.usual, runs, net.asked, net.refusals)


def _opened(model, axes):
    for declared in model.graph.input:
        for axis, size in zip(declared.type.tensor_type.shape.dim, axes[declared.name]):
            if isinstance(size, str):
                axis.dim_param = size
    return model


class _OpenNet(Net):
    """The ops share no tensor, so that each can take other sizes alone."""

    def __init__(self, seed, opset, runs):
        super().__init__(seed, opset)
        self.declared = {}  # for each input: the name of each axis's size, or the number
        self.usual = {}
        self.runs = [({}, {}) for _ in range(runs)]
        self.asked = set()
        self.refusals = set()

    def data(self, shape):
        return self.fresh(shape)

    def draw(self, key):
        first = len(self.nodes)
        known = set(self.inputs)
        done = len(self.results)
        super().draw(key)
        part = _Part(self, first, self.inputs.keys() - known, self.results[done:])
        self.usual |= part.usual
        self.declared |= part.axes
        for number, (inputs, outputs) in enumerate(self.runs):
            tried = (self._other_sizes(part.names, number) for _ in range(_TRIES if number else 0))
            found = next(filter(None, map(part.run, tried)), None) or part.run({})
            inputs.update(found[0])
            outputs.update(found[1])

    def _other_sizes(self, sizes, run):
        """The second run has ones, the third zeros, and the later ones pass a tile."""
        if run == 1 or (run == 2 and not _NEVER_EMPTY.fullmatch(self.op)):
            return {size: self.pick(2 - run, size, size + 1) for size in sizes}
        return {size: self.pick(size + 1, 2 * size, size + 13, self.number(1, 9)) for size in sizes}


class _Part:
    """The nodes of one recipe. Axes of equal size have one name."""

    def __init__(self, net, first, inputs, results):
        self.net = net
        self.nodes = net.nodes[first:]
        self.inputs = {name: net.inputs[name] for name in sorted(inputs)}
        self.results = results
        drawn = sorted({size for x in self.inputs.values() for size in x.shape if size > 1})
        varying = (n for n in drawn if self._reference({n: n + 1}) or self._reference({n: 2 * n}))
        if net.op == "RotaryEmbedding":  # ONNX Runtime takes odd heads, and drops a feature
            varying = (n for n in drawn if n == 3)
        self.names = {size: f"{net.op}_{first}_{size}" for size in varying}
        self.graph = self._read()

    @property
    def usual(self):
        return {name: size for size, name in self.names.items()}

    @property
    def axes(self):
        return {name: [self.names.get(n, n) for n in x.shape] for name, x in self.inputs.items()}

    def run(self, sizes):
        """The inputs at other sizes and their outputs, or None if the model does not take them."""
        found = self._reference(sizes)
        point = {name: sizes.get(size, size) for size, name in self.names.items()}
        unmet = [each.reason for each in caller_requirements(self.graph) if at(each.gap, point)]
        if found and unmet:
            self.net.refusals.add(unmet[0])
        return None if unmet else found

    def _read(self):
        """A size that the reader asks for, or finds in the graph, is fixed."""
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            onnx.save(_opened(self._model(self.inputs), self.axes), file.name)
            try:
                graph = read_graph(file.name, usual={k: [n] for k, n in self.usual.items()})
            except TunerError as error:
                asked = re.search(r"needs (.+?) to be fixed|has no open size '(\w+)'", str(error))
                if not asked:
                    raise
                self.net.asked.add(self.net.op)
                fixed = asked[asked.lastindex].split(" and ")
                self.names = {size: name for size, name in self.names.items() if name not in fixed}
                return self._read()
        return graph

    def _model(self, inputs):
        read = {name for node in self.nodes for name in inputs_within(node)}
        constants = {name: x for name, x in self.net.constants.items() if name in read}
        return self.net.model(self.nodes, self.results, inputs, constants)

    def _reference(self, sizes):
        inputs = {
            name: np.resize(x, [sizes.get(size, size) for size in x.shape])
            for name, x in self.inputs.items()
        }
        try:
            outputs = self.net.evaluator(self._model(inputs), inputs)
        except Exception:  # each evaluator has its own types
            return None
        # Where all the values are equal, ONNX Runtime's variance may be a little below 0.
        if self.net.op == "MeanVarianceNormalization" and not (np.abs(outputs[0]) < 100).all():
            return None
        if sizes and self._crops_to_the_same_size(inputs, outputs[0]):
            return None
        return inputs, dict(zip(self.results, outputs))

    def _crops_to_the_same_size(self, inputs, output):
        """Along an axis that keeps its size, ONNX Runtime ignores the region to crop."""
        node = self.nodes[-1]
        if not any(each.s == b"tf_crop_and_resize" for each in node.attribute):
            return False
        return any(a == b for a, b in zip(inputs[node.input[0]].shape[2:], output.shape[2:]))
