"""The Relax backend (apache-tvm 0.27)."""
