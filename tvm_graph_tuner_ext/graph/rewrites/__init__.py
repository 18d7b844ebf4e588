"""Rewrites that bring a graph to the few forms that kernels know, the same under both TVMs.

New constants are nodes too, so no weight is touched until a module is written.
"""

from ..graph import Graph
from . import folds, idioms, products, shapes, spellings
from .rewriter import rewritten

# Goes up whenever the same model may come to another graph, here or in a reader. A plan of
# another revision is then matched by its workloads, and not by its fingerprint.
REVISION = 3

_TABLES = [
    spellings.TABLE,
    idioms.TABLE,
    products.ATTENTIONS,
    products.PRODUCTS,
    products.RESULTS,
    folds.EXPANSIONS,
    shapes.TABLE,
    folds.TABLE,
]


def simplify(graph: Graph) -> Graph:
    """An equivalent graph in canonical form."""
    graph = graph.pruned()
    for table in _TABLES:
        graph = rewritten(graph, table)
    return graph.in_depth_first_order()
