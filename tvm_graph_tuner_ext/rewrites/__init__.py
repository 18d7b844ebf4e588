"""Rewrites that bring a graph to the few forms that kernels know, the same under both TVMs.

New constants are nodes too, so no weight is touched until a module is written.
"""

from ..graph.graph import Graph
from . import (
    folds,
    idioms,
    integer_layers,
    lines,
    number_types,
    products,
    qnn,
    recurrences,
    requantizing,
    shapes,
    spellings,
)
from .rewriter import rewritten

# Goes up whenever the same model may come to another graph, here or in a reader. A plan of
# another revision is then matched by its workloads, and not by its fingerprint.
REVISION = 8

_TABLES = [
    qnn.TABLE,
    spellings.TABLE,
    recurrences.TABLE,
    idioms.TABLE,
    products.ATTENTIONS,
    integer_layers.MATMULS,
    products.PRODUCTS,
    products.RESULTS,
    idioms.CHOICES,
    folds.EXPANSIONS,
    integer_layers.TABLE,
    number_types.TABLE,
    shapes.TABLE,
    lines.TABLE,
    requantizing.TABLE,
    folds.TABLE,
]
# These change a model's convs and dense layers, so a plan from before that revision goes without.
_SINCE = {
    4: [qnn.TABLE, integer_layers.MATMULS, integer_layers.TABLE, requantizing.TABLE],
    5: [recurrences.TABLE],
}


def simplify(graph: Graph, revision: int = REVISION) -> Graph:
    """An equivalent graph in canonical form."""
    # Some rewrites go by which operand comes later, and a file and its module differ in that.
    graph = graph.pruned().in_depth_first_order()
    later = [table for first, tables in _SINCE.items() if revision < first for table in tables]
    for table in _TABLES:
        if table not in later:
            graph = rewritten(graph, table)
    return graph.in_depth_first_order()
