"""From a graph and its costs to a plan. Nothing here imports TVM."""
