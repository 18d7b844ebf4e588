"""Learn the ranking of kernel configs for this CPU's instruction set, and score it.

    python -m benchmarks.ranking STORE --fit MODEL ... --score MODEL ... --seconds 300 --ship

It times configs of those models' convs and products, keeping the timings in the folder STORE, so
that the command adds to them. A model is a built-in name, one of the zoo's, or an ONNX file.
A workload that any model of --fit has is not scored.
"""

import argparse
import math
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

from tests.support import zoo
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.configs import Kernel
from tvm_graph_tuner_ext.cost.ranking import SHIPPED, Ranking
from tvm_graph_tuner_ext.devices.device import ThisMachine
from tvm_graph_tuner_ext.graph.rewrites import simplify
from tvm_graph_tuner_ext.kernels import space
from tvm_graph_tuner_ext.kernels.families import in_float32, instruction_set, rounds_more
from tvm_graph_tuner_ext.onnx import BUILT_IN, read_graph
from tvm_graph_tuner_ext.planning.fusion import fuse
from tvm_graph_tuner_ext.planning.hosts import add_workloads
from tvm_graph_tuner_ext.planning.layout_pairs import layouts_to_time
from tvm_graph_tuner_ext.planning.network import Network

CONFIGS, TIMINGS = 10, 2  # of each workload, and of each config


def tasks_of(models, lanes):
    """A task and its layouts for each workload."""
    found = {}
    for model in models:
        with tempfile.TemporaryDirectory() as scratch:
            if model not in BUILT_IN and not model.endswith(".onnx"):
                onnx.save(zoo.load(model), model := f"{scratch}/model.onnx")
            net = add_workloads(Network(simplify(read_graph(model))))
        pairs = layouts_to_time(net, lanes)
        for i, (task, *_) in fuse(net, list(pairs)).items():
            if task.workload.has_weight or task.workload.views:
                found[task.workload] = task, pairs[i]
    return found


def sample(task, pairs, cpu):
    """The first proposals, and then any of the first twenty, in any layouts."""
    rng = random.Random(str(task))
    rows = [space.proposals(task.workload, *pair, cpu) for pair in pairs]
    others = [config for row in rows for config in row[:20]]
    configs = rows[0][:4] + rng.sample(others, min(len(others), CONFIGS))
    return [Kernel(task, config) for config in list(dict.fromkeys(configs))[:CONFIGS]]


def measure(device, cpu, tasks, seconds):
    """A few workloads at a time and in any order, so that the host's drift favours no config."""
    rng, deadline = random.Random(cpu.threads), time.monotonic() + seconds
    timed = {timing.kernel.task for timing in device.store.kernels}
    due = [row for row in tasks.values() if row[0] not in timed]
    # The larger are likelier to come first.
    due.sort(key=lambda row: rng.expovariate(row[0].workload.flops ** 0.5))
    while due and time.monotonic() < deadline:
        kernels, due = [k for row in due[:3] for k in sample(*row, cpu)], due[3:]
        for _ in range(TIMINGS):
            list(device.time_kernels(rng.sample(kernels, len(kernels)), True, math.inf))


def score(timings, choosers):
    """The time of each way's choice, over that of the best config timed."""
    rows = defaultdict(dict)
    for (workload, config, cpu), seconds in timings.items():
        rows[workload, cpu][config] = seconds
    best = np.array([min(row.values()) for row in rows.values()])
    print(f"{len(rows)} workloads and thread counts, {len(timings)} configs")
    for name, choose in choosers.items():
        chosen = np.array([row[choose(w, list(row), cpu)] for (w, cpu), row in rows.items()])
        mean, total = statistics.geometric_mean(chosen / best), chosen.sum() / best.sum()
        print(f"  {name}: geometric mean {mean:.3f}, of the sum {total:.3f}")


def by(ranking, allowed=lambda config: True):
    def choose(workload, configs, cpu):
        configs = list(filter(allowed, configs))
        return configs[np.argmin(ranking.seconds(workload, configs, cpu))]

    return choose


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", type=Path)
    parser.add_argument("--fit", nargs="+", required=True)
    parser.add_argument("--score", nargs="+", required=True)
    parser.add_argument("--seconds", type=float, default=0, help="of timing, for each thread count")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--ship", action="store_true", help="write it into the package")
    options, info, timings = parser.parse_args(), load_toolchain().target(), {}
    os.environ["XDG_CACHE_HOME"] = str(options.store.resolve())
    fit, scored = (tasks_of(models, info.lanes) for models in (options.fit, options.score))
    for threads in options.threads:
        with ThisMachine(info, threads) as device:
            cpu = in_float32(device.cpu)
            measure(device, cpu, fit, 0.72 * options.seconds)
            measure(
                device, cpu, {w: scored[w] for w in scored if w not in fit}, 0.28 * options.seconds
            )
        for timing in ThisMachine(info, threads).store.kernels:
            key = timing.kernel.task.workload, timing.kernel.config, cpu
            timings[key] = min(timing.seconds, timings.get(key, math.inf))
    timings = {key: seconds for key, seconds in timings.items() if seconds < math.inf}
    known = {key: seconds for key, seconds in timings.items() if key[0] in fit}
    ranking = Ranking().fitted(known, rounds=100)
    print(f"Measured on {device.machine}. Fitted on {len(known)} configs, and scored on")
    choosers = {
        "estimates, without Winograd": by(Ranking(), lambda config: not rounds_more(config)),
        "estimates": by(Ranking()),
        "learned": by(ranking),
    }
    score({key: seconds for key, seconds in timings.items() if key not in known}, choosers)
    if options.ship:
        ranking.save(SHIPPED / f"{instruction_set(info)}.json", str(device.machine))


if __name__ == "__main__":
    main()
