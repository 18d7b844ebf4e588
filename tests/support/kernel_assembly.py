"""The innermost multiply-add loops of a kernel, as the installed TVM compiles it for AArch64."""

import re

import numpy as np
import tvm
from scipy.sparse.csgraph import connected_components

from tests.support.kernel_runs import IR, compile_kernel

_BRANCH = re.compile(r"(b\.\w+|b|[ct]bn?z|br|ret)\b")


def arm_target(core):
    return {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": core, "mattr": ["+neon"]}


def assembly(kernel, core):
    module = compile_kernel(kernel, tvm.target.Target(arm_target(core)))
    return module.get_source("asm") if IR == "relay" else module.inspect_source("asm")


def multiply_adds(loop):
    return [line for line in loop if re.match(r"fml[as]|fn?m(add|sub)|smlal|sdot|bfdot", line)]


def stack_accesses(loop):
    """Each is a spill or a reload, since a kernel's scratch arrays are on the heap."""
    return [line for line in loop if re.search(r"\b(sp|fp)\b", line)]


def inner_loops(text):
    """The instructions of each loop that multiplies and adds, and holds no other loop."""
    loops = []
    for function in text.split(".Lfunc_end"):
        if re.search(r"x29, sp\b", function):  # elsewhere x29 is a register like any other
            function = function.replace("[x29", "[fp")
        blocks, edges = _flow(function)
        for ids in _innermost(edges, np.arange(len(blocks))):
            loops.append([line for i in ids for line in blocks[i]])
    return list(filter(multiply_adds, loops))


def _flow(function):
    """The basic blocks, and a matrix of which may follow which."""
    blocks = [[]]
    labels = {}
    for line in (" ".join(line.split("//")[0].split()) for line in function.splitlines()):
        if re.fullmatch(r"\.LBB\w+:", line):
            labels[line[:-1]] = len(blocks)
            blocks.append([])
        elif line and not line.startswith(".") and not line.endswith(":"):
            blocks[-1].append(line)
            blocks += [[]] if _BRANCH.match(line) else []
    edges = np.eye(len(blocks), k=1, dtype=bool)
    for i, block in enumerate(blocks):
        if block and (branch := _BRANCH.match(block[-1])):
            edges[i] &= branch[1] not in ("b", "br", "ret")
            if (label := block[-1].split()[-1]) in labels:
                edges[i, labels[label]] = True
    return blocks, edges


def _innermost(edges, ids):
    """A cycle holds another if one is left once its entries are taken out."""
    count, parts = connected_components(edges[np.ix_(ids, ids)], connection="strong")
    found = []
    for cycle in (ids[parts == part] for part in range(count)):
        if len(cycle) > 1 or edges[cycle[0], cycle[0]]:
            entered = np.delete(edges[:, cycle], cycle, 0).any(0)
            found += _innermost(edges, cycle[~entered]) or [cycle]
    return found
