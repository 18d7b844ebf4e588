"""The arrays that a kernel takes and gives."""

from collections.abc import Sequence

import numpy as np

from ..core.errors import TunerError
from ..graph.layouts import Shape
from ..graph.workloads import TENSORS, Workload
from .emit.tensors import as_image
from .families import family_of, joint_shape
from .family import array_shape
from .spec import Config, Kernel


def pack_weight(workload: Workload, config: Config, weight: np.ndarray) -> np.ndarray:
    family = family_of(workload, config)
    if weight.shape != workload.weight_shape:
        raise TunerError(f"{workload} needs a {workload.weight_shape} weight, not {weight.shape}")
    packed = family.pack(as_image(workload), config, weight)
    return np.ascontiguousarray(packed, family.weight_type(workload))


def pack_channel(workload: Workload, config: Config, vector: np.ndarray) -> np.ndarray:
    """A "channel" argument of the epilogue. No kernel reads past the last channel."""
    if vector.size not in (1, workload.channels):
        raise TunerError(f"{workload} needs one number per output channel, not {vector.size}")
    return np.array(np.broadcast_to(vector.reshape(-1), workload.channels), "float32")


def argument_shapes(kernel: Kernel) -> list[Shape]:
    """Of the operands, a weight packed, and of the epilogue's arguments."""
    return [shape for shape, _ in signature(kernel)[:-1]]


def signature(*kernels: Kernel) -> list[tuple[Shape, str]]:
    """The shape and number type of each of the kernels' arguments, then of their output."""
    found = []
    for kernel in kernels:
        w = kernel.task.workload
        found += family_of(w, kernel.config).operands(w, kernel.config)
        planes = (as_image(w).shape[0] * w.channels,)
        types = {kind: (result_shape(kernel), dtype) for kind, dtype in TENSORS.items()}
        types |= {"channel": ((w.channels,), "float32"), "plane": (planes, "float32")}
        found += [types[kind] for kind in kernel.task.epilogue_arguments]
    return [*found, (result_shape(*kernels), kernels[0].task.result_type)]


def result_shape(*kernels: Kernel) -> Shape:
    """Of one kernel's output, or of the output that several share."""
    return array_shape(joint_shape(kernels), kernels[0].config.out_layout)


def check_arguments(kernels: Sequence[Kernel], shapes: Sequence[Shape]) -> None:
    """Kernels trust their arguments' sizes, so a call must get them right."""
    wanted = [shape for kernel in kernels for shape in argument_shapes(kernel)]
    if list(shapes) != wanted:
        workload = kernels[0].task.workload
        raise TunerError(f"the kernel for {workload} takes shapes {wanted}, not {list(shapes)}")
