"""DPTuner and PBQPTuner, in place of those of tvm.autotvm.graph_tuner."""
