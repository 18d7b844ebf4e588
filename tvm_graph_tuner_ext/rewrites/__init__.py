"""Rewrites that bring a graph to the few forms that kernels know, the same under both TVMs.

New constants are nodes too, so no weight is touched until a module is written.
"""

from collections.abc import Sequence

from ..graph.graph import Graph
from . import (
    folds,
    gpu,
    idioms,
    integer_layers,
    lines,
    narrow_weights,
    number_types,
    products,
    qnn,
    recurrences,
    requantizing,
    shapes,
    slices,
    spellings,
    strides,
)
from .rewriter import Table, rewritten

# Goes up whenever the same model may come to another graph, here or in a reader. A plan of
# another revision is then matched by its workloads, and not by its fingerprint.
REVISION = 9

_TABLES = [
    qnn.TABLE,
    spellings.TABLE,
    recurrences.TABLE,
    idioms.TABLE,
    slices.TABLE,
    products.ATTENTIONS,
    integer_layers.MATMULS,
    products.PRODUCTS,
    products.RESULTS,
    idioms.CHOICES,
    folds.EXPANSIONS,
    integer_layers.TABLE,
    number_types.TABLE,
    narrow_weights.TABLE,
    shapes.TABLE,
    lines.TABLE,
    requantizing.TABLE,
    folds.TABLE,
    strides.TABLE,
]
# On a GPU, TVM schedules every op, so only the convs and dense layers are brought to one form.
_GPU_TABLES = [
    qnn.TABLE,
    spellings.TABLE,
    folds.EXPANSIONS,
    integer_layers.TABLE,
    requantizing.TABLE,
    folds.TABLE,
    gpu.TABLE,
]
# These change a model's convs and dense layers, so a plan from before that revision goes without.
_SINCE = {
    4: [qnn.TABLE, integer_layers.MATMULS, integer_layers.TABLE, requantizing.TABLE],
    5: [recurrences.TABLE],
    9: [slices.TABLE, strides.TABLE],
}


def simplify(graph: Graph, revision: int = REVISION, keeps_narrow: bool = True) -> Graph:
    """An equivalent graph in canonical form."""
    later = [table for first, tables in _SINCE.items() if revision < first for table in tables]
    if not keeps_narrow:
        graph = narrow_weights.widened(graph)
        later.append(narrow_weights.TABLE)
    return _through(graph, [table for table in _TABLES if table not in later])


def simplify_for_gpu(graph: Graph) -> Graph:
    return _through(narrow_weights.widened(graph), _GPU_TABLES)


def _through(graph: Graph, tables: Sequence[Table]) -> Graph:
    # Some rewrites go by which operand comes later, and a file and its module differ in that.
    graph = graph.pruned().in_depth_first_order()
    for table in tables:
        graph = rewritten(graph, table)
    return graph.in_depth_first_order()
