"""A model in terms of neither TVM: layouts, views, the Graph, its ops, and workloads."""
