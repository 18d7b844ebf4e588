"""The Relay passes on large graphs, and tuned NHWC networks against their NCHW twin.

    python -m benchmarks.passes size [--nodes 10000]
    python -m benchmarks.passes twin [--budget 10]

The exit status of `twin` is 1 if an NHWC network is over 3% slower.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tvm import relay

import tvm_graph_tuner_ext as gt
from tests.support.exported_nets import STYLES, written_as
from tests.support.pass_checks import at, batch_norm, module, tensor, tuple_of
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.relay import passes
from tvm_graph_tuner_ext.core.hardware import this_machine

IMAGE = tensor(1, 4, 4, 4)
TARGET = 1.03


def chain(step, nodes_per_step, nodes):
    x = relay.var("x", IMAGE)
    for i in range(1, nodes // nodes_per_step + 1):
        x = step(x, i)
    return x


def large_cases(nodes):
    """For each pass, a graph in which it has work at every step."""
    f = relay.GlobalVar("f")
    pair = relay.var("pair", tuple_of(IMAGE, IMAGE))
    functions = {f: relay.Function([pair], at(pair, 0) + at(pair, 1), IMAGE)}

    def detour(x, _):
        x = relay.nn.relu(relay.transpose(x, (0, 2, 3, 1)))
        return relay.nn.lrn(relay.transpose(relay.tanh(x), (0, 3, 1, 2)))

    unpacked = chain(lambda x, _: f(x, relay.exp(x)), 2, nodes)
    yield "InsertTypeTransforms", passes.InsertTypeTransforms(), module(unpacked, functions)
    packed = chain(lambda x, _: f(relay.Tuple([x, relay.exp(x)])), 3, nodes)
    yield "FlattenTupleArgs", passes.FlattenTupleArgs(), module(packed, functions)
    scopes = chain(lambda x, i: batch_norm(x, f"bn_{i}/")["add_1"], 8, nodes)
    yield "FuseScopes", passes.FuseScopes(), module(scopes)
    detours = module(chain(detour, 5, nodes))
    yield "MinimizeLayoutTransforms", passes.MinimizeLayoutTransforms(), detours
    yield "prepare, with nothing to do", passes.prepare, detours


def size(nodes):
    for name, run, mod in large_cases(nodes):
        started = time.perf_counter()
        run(mod)
        print(f"{name:30}{time.perf_counter() - started:6.1f} s for {nodes:,} nodes", flush=True)
    return 0


def twin(budget):
    runs = []
    transforms = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        nets = {style: written_as(style, channels=64, size=56) for style in STYLES}
        # One search fills a fresh store, so that its luck is the same for all three.
        gt.tune(*nets["nchw"], budget=budget)
        for style, (mod, params) in nets.items():
            plan = gt.tune(mod, params, budget=0, output=Path(scratch, style))
            shape = mod["main"].params[0].checked_type.concrete_shape
            data = np.random.default_rng(0).random(shape, "float32")
            library = Path(scratch, style, "model.so")
            runs.append(load_backend().start_library(library, {"data": data})[0])
            transforms.append([f"{t.src} -> {t.dst}" for t in plan.transforms])
    times = [[] for _ in runs]
    for _ in range(200):
        for run, row in zip(runs, times):
            run()  # the other models have had the caches
            started = time.perf_counter()
            run()
            row.append(time.perf_counter() - started)
    medians = [statistics.median(row) for row in times]
    for style, median, placed in zip(STYLES, medians, transforms):
        print(f"{style:12}{median * 1e3:7.3f} ms {median / medians[0]:6.3f}x  {', '.join(placed)}")
    return int(max(medians) > TARGET * medians[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["size", "twin"])
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--budget", type=float, default=10)
    args = parser.parse_args()
    print(this_machine())
    sys.exit(size(args.nodes) if args.what == "size" else twin(args.budget))
