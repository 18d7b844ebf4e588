"""Rewrites that bring a graph to the few forms that kernels know, the same under both TVMs.

New constants are nodes too, so no weight is touched until a module is written.
"""

from ..graph import Graph
from . import folds, idioms, integer_layers, products, qnn, requantizing, shapes, spellings
from .rewriter import rewritten

# Goes up whenever the same model may come to another graph, here or in a reader. A plan of
# another revision is then matched by its workloads, and not by its fingerprint.
REVISION = 5
# Plans from before this one have float32 kernels for a quantized model, and keep them.
_FIRST_QUANTIZED = 4

_TABLES = [
    qnn.TABLE,
    spellings.TABLE,
    idioms.TABLE,
    products.ATTENTIONS,
    integer_layers.MATMULS,
    products.PRODUCTS,
    products.RESULTS,
    idioms.CHOICES,
    folds.EXPANSIONS,
    integer_layers.TABLE,
    shapes.TABLE,
    requantizing.TABLE,
    folds.TABLE,
]
_QUANTIZED = [qnn.TABLE, integer_layers.MATMULS, integer_layers.TABLE, requantizing.TABLE]


def simplify(graph: Graph, revision: int = REVISION) -> Graph:
    """An equivalent graph in canonical form."""
    graph = graph.pruned()
    for table in _TABLES:
        if revision >= _FIRST_QUANTIZED or table not in _QUANTIZED:
            graph = rewritten(graph, table)
    return graph.in_depth_first_order()
