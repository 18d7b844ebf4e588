"""The inner loops of the default AArch64 kernels: spills, and share of the multiply-add peak.

    python -m benchmarks.neon_loops resnet-18 mobilenet-v2 model.onnx

The shares are simulated by llvm-mca, with every load in the first cache. Nothing is run.
"""

import argparse
import importlib.util
import re
import subprocess
import warnings
from collections import defaultdict
from functools import cache

import tvm_graph_tuner_ext as gt
from tests.support.kernel_assembly import (
    arm_target,
    assembly,
    inner_loops,
    multiply_adds,
    stack_accesses,
)
from tvm_graph_tuner_ext.backends.reading import read_network

# The core compiled for, and the one simulated. LLVM models the A76 as an A57, with half the real
# one's multiply-adds a cycle, so its code also goes through the model of its relative, the N1.
RUNS = [(core, core) for core in ("cortex-a72", "cortex-a76", "neoverse-n1")]
RUNS += [("cortex-a76", "neoverse-n1")]
TURNS = 100


def rate(mca, loop, core):
    """Multiply-add instructions a cycle."""
    text = "\n".join(["top:", *(re.sub(r"\.L\w+", "top", line) for line in loop), ""])
    command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={TURNS}"]
    report = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    return TURNS * len(multiply_adds(loop)) / int(re.search(r"Total Cycles: +(\d+)", report)[1])


def default_kernels(model, threads):
    mod, params = gt.load_model(model)
    plan = gt.tune(mod, params, arm_target("cortex-a76"), budget=0, threads=threads)
    graph = plan.lower(read_network(mod, params, plan.opt_out_ops)[0])
    kernels = (kernel for node in graph.nodes for kernel in node.attrs.get("kernels", ()))
    return [kernel for kernel in dict.fromkeys(kernels) if kernel.task.workload.has_weight]


def kind(kernel):
    w = kernel.task.workload
    if w.op == "dense":
        return "dense" if w.shape[0] > 1 else "dense, one row"
    return "depthwise" if kernel.config.kernel == "window" else kernel.config.kernel


@cache
def loops_of(kernel, core):
    return inner_loops(assembly(kernel, core))


def main():
    wheel = importlib.util.find_spec("llvm")  # comes with the relay extra
    found = f"{wheel.submodule_search_locations[0]}/bin/llvm-mca" if wheel else "llvm-mca"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--mca", default=found, help="the llvm-mca to use")
    options = parser.parse_args()
    warnings.simplefilter("ignore", gt.TunerWarning)
    version = subprocess.check_output([options.mca, "--version"], text=True)
    print(f"Simulated by llvm-mca {re.search(r'version ([0-9.]+)', version)[1]}.")
    independent = [f"fmla v{i % 24}.4s, v30.4s, v31.s[0]" for i in range(96)]
    peaks = {core: rate(options.mca, independent, core) for _, core in RUNS}
    print("Peak, in vectors a cycle:", ", ".join(f"{c} {n:.2f}" for c, n in peaks.items()))
    for model in options.models:
        groups = defaultdict(list)
        for kernel in default_kernels(model, options.threads):
            groups[kind(kernel)].append(kernel)
        for name, kernels in groups.items():
            print(f"{model}, {name}")
            for target, core in RUNS:
                loops = [loop for kernel in kernels for loop in loops_of(kernel, target)]
                shares = [rate(options.mca, loop, core) / peaks[core] for loop in loops]
                print(
                    f"  {target:11} as {core:11} {len(loops):3} loops, "
                    f"{sum(map(any, map(stack_accesses, loops)))} spill, "
                    f"{min(shares):.1%} to {max(shares):.1%} of peak",
                    flush=True,
                )


if __name__ == "__main__":
    main()
