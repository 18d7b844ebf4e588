"""A model in terms of neither TVM: its ops, and rewrites of them."""
