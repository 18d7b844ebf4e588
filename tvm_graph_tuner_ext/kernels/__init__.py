"""Our own CPU kernels, written once for both TVMs. Nothing here imports TVM."""
