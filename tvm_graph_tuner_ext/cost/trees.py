"""Boosted trees. xgboost grows them; they are kept and walked here, the same under any xgboost."""

import base64
import json
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

_NODE = np.dtype([("column", "<i2"), ("left", "<i2"), ("value", "<f4")])
_LEAF = -1  # as a column
_ROWS = 256  # walked at a time, so that the arrays stay in a cache


@dataclass(frozen=True, eq=False)
class Trees:
    """A row of nodes for each tree, root first.

    A split goes to node `left` if its column is under its value, and else to the next.
    """

    nodes: np.ndarray

    @staticmethod
    def grow(
        columns: np.ndarray, wanted: np.ndarray, rounds: int, parameters: dict[str, Any]
    ) -> "Trees":
        import xgboost

        fixed = {
            "base_score": 0,
            "nthread": 1,  # idle OpenMP threads spin, which would spoil the timings that follow
            "verbosity": 0,
        }
        data = xgboost.DMatrix(columns, wanted, nthread=1)
        return Trees.of_xgboost(xgboost.train(parameters | fixed, data, rounds).save_raw("json"))

    @staticmethod
    def of_xgboost(text: str | bytearray) -> "Trees":
        """Read the JSON of a model whose base score is 0."""
        trees = json.loads(text)["learner"]["gradient_booster"]["model"]["trees"]
        nodes = np.zeros((len(trees), max(len(tree["left_children"]) for tree in trees)), _NODE)
        nodes["column"] = _LEAF
        for row, tree in zip(nodes, trees):
            order = [0]
            for place, node in enumerate(order):  # which grows, so that siblings are neighbours
                left = tree["left_children"][node]
                right = tree["right_children"][node]
                split = (_LEAF, 0) if left < 0 else (tree["split_indices"][node], len(order))
                row[place] = (*split, tree["split_conditions"][node])
                if left >= 0:
                    order += [left, right]
        return Trees(nodes)

    def predict(self, columns: np.ndarray) -> np.ndarray:
        """The sum of the leaves that each row reaches."""
        count, width = self.nodes.shape
        column, left, value = (self.nodes[name].ravel() for name in ("column", "left", "value"))
        leaf = column == _LEAF
        places = np.arange(count * width)
        # A leaf leads to itself.
        step = np.where(leaf, places, places // width * width + left)
        limit = np.where(leaf, np.float32(np.inf), value)
        sums = []
        for start in range(0, len(columns), _ROWS):
            rows = np.ascontiguousarray(columns[start : start + _ROWS], np.float32)
            firsts = np.arange(0, rows.size, rows.shape[1])[:, None]
            at = np.broadcast_to(places[::width], (len(rows), count))
            while not leaf.take(at).all():
                at = step.take(at) + (rows.take(firsts + column.take(at)) >= limit.take(at))
            sums.append(value.take(at).sum(axis=1, dtype=float))
        return np.concatenate(sums)

    def to_text(self) -> str:
        fields = b"".join(self.nodes[name].tobytes() for name in ("column", "left", "value"))
        return f"{len(self.nodes)}:{base64.b64encode(zlib.compress(fields)).decode()}"

    @staticmethod
    def from_text(text: str) -> "Trees":
        """Raises ValueError unless every walk ends at a finite leaf."""
        count, _, packed = text.partition(":")
        try:
            data = zlib.decompress(base64.b64decode(packed))
        except zlib.error as error:
            raise ValueError("its trees do not unpack") from error
        nodes: np.ndarray = np.zeros(len(data) // _NODE.itemsize, _NODE)
        for name in "column", "left", "value":
            assert _NODE.fields is not None
            kind, offset, *_ = _NODE.fields[name]
            nodes[name] = np.frombuffer(data, kind, len(nodes), offset * len(nodes))
        nodes = nodes.reshape(int(count), -1)
        width = nodes.shape[1]
        onward = (nodes["left"] > np.arange(width)) & (nodes["left"] < width - 1)
        sound = (onward | (nodes["column"] == _LEAF)) & np.isfinite(nodes["value"])
        if not (sound.size and sound.all()):
            raise ValueError("its trees are not trees")
        return Trees(nodes)
