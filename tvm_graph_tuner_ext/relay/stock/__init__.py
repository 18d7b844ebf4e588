"""Stand-ins for tvm.autotvm.graph_tuner: its two tuners and its helper functions."""
