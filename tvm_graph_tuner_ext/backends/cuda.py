"""What both TVMs know of the GPU in this machine."""

import tvm


def gpu_arch() -> str | None:
    """The architecture of the first GPU, such as "sm_90". None if TVM sees none."""
    gpu = tvm.cuda(0)
    return "sm_" + gpu.compute_version.replace(".", "") if gpu.exist else None
