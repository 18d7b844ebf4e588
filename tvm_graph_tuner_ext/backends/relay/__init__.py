"""The Relay backend (TVM 0.19)."""
