"""The arrays that a kernel takes and gives."""

from collections.abc import Sequence

import numpy as np

from ..core.errors import TunerError
from ..graph.epilogues import TENSORS, Task
from ..graph.layouts import Shape
from ..graph.workloads import Weighted, Workload
from .emit.tensors import as_image
from .families import checked_provider, joint_shape
from .family import array_shape
from .packing import Packing
from .provider import ArrayType
from .spec import Config, Kernel


def packing_of(workload: Weighted, config: Config) -> Packing:
    return checked_provider(workload, config).packing(workload, config)


def pack_weight(workload: Weighted, config: Config, weight: np.ndarray) -> np.ndarray:
    if weight.shape != workload.weight_shape:
        raise TunerError(f"{workload} needs a {workload.weight_shape} weight, not {weight.shape}")
    packing = packing_of(workload, config)
    return np.ascontiguousarray(packing.pack(weight), packing.dtype).reshape(packing.shape)


def pack_channel(workload: Workload, config: Config, vector: np.ndarray) -> np.ndarray:
    """A "channel" argument of the epilogue. No kernel reads past the last channel."""
    if vector.size not in (1, workload.channels):
        raise TunerError(f"{workload} needs one number per output channel, not {vector.size}")
    return np.array(np.broadcast_to(vector.reshape(-1), workload.channels), "float32")


def argument_shapes(kernel: Kernel) -> list[Shape]:
    """The shapes of the operands, with a weight packed, the epilogue's arguments and any sizes."""
    return [shape for shape, _ in signature(kernel)[:-1]]


def signature(*kernels: Kernel) -> list[ArrayType]:
    """The shape and number type of each of the kernels' arguments, then of their output."""
    found = []
    for kernel in kernels:
        w = kernel.task.workload
        found += checked_provider(w, kernel.config).operands(w, kernel.config)
        planes = (as_image(w).shape[0] * w.channels,)
        types = {kind: (result_shape(kernel), dtype) for kind, dtype in TENSORS.items()}
        types |= {"channel": ((w.channels,), "float32"), "plane": (planes, "float32")}
        found += [types[kind] for kind in kernel.task.epilogue_arguments]
        if w.symbols:
            found.append(((len(w.symbols),), "int64"))
    return [*found, (result_shape(*kernels), kernels[0].task.result_type)]


def trial_kernel(kernel: Kernel) -> Kernel:
    """What is compiled to time a kernel. A template is timed without its epilogue."""
    task, config = kernel
    provider = checked_provider(task.workload, config)
    workload, config = provider.as_compiled(task.workload, config)
    return Kernel(Task(workload, () if provider.is_template else task.epilogue), config)


def result_shape(*kernels: Kernel) -> Shape:
    """The shape of one kernel's output, or of the output that several share."""
    return array_shape(joint_shape(kernels), kernels[0].config.out_layout)


def check_arguments(kernels: Sequence[Kernel], shapes: Sequence[Shape]) -> None:
    """Kernels trust their arguments' sizes, so a call must get them right."""
    wanted = [shape for kernel in kernels for shape in argument_shapes(kernel)]
    if list(shapes) != wanted:
        workload = kernels[0].task.workload
        raise TunerError(f"the kernel for {workload} takes shapes {wanted}, not {list(shapes)}")
