"""Whole models: this project against untuned TVM, TVM's own tuners, ONNX Runtime and OpenVINO.

python -m benchmarks.models FOLDER --relay .venv-relay/bin/python --relax .venv-relax/bin/python

The Relay environment needs the `benchmarks` extra. FOLDER keeps every library and each model's
own store, so tuning is from cold and the command resumes. Each runtime has a process to itself,
and they take turns, so that a noisy machine slows all alike.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tvm_graph_tuner_ext import Plan
from tvm_graph_tuner_ext.core.hardware import this_machine

MODELS = ["resnet50", "squeezenet", "inception_v1", "shufflenet", "mobilenet-v2"]
OURS, PEERS = ["relay", "relax"], ["onnxruntime", "openvino"]
BASELINES = ["untuned", "kernel-only", "stock"]


class Case:
    """One model at one thread count."""

    def __init__(self, options, model, threads):
        self.options, self.model, self.threads = options, model, threads
        self.home = options.folder.resolve() / model
        self.folder, self.onnx = self.home / str(threads), self.home / "model.onnx"
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = {"XDG_CACHE_HOME": str(self.home), "TVM_NUM_THREADS": str(threads)}
        self.env = {
            **os.environ,
            **settings,
            "OPENBLAS_NUM_THREADS": "1",
            "TOPHUB_LOCATION": "NONE",
        }

    def python(self, name):
        return self.options.relax if name == "relax" else self.options.relay

    def library(self, name):
        if name in OURS:
            return self.folder / name / "model.so"
        return self.home / "untuned.so" if name == "untuned" else self.folder / f"{name}.so"

    def helper(self, name, *arguments):
        return [self.python(name), "-m", "benchmarks.model_runtimes", *map(str, arguments)]

    def make(self, name):
        if not self.onnx.exists():
            subprocess.run(self.helper("relay", "export", self.model, self.onnx), check=True)
        if self.library(name).exists():
            return
        print(f"{self.model}, {self.threads} threads: {name}", file=sys.stderr, flush=True)
        if name in OURS:
            return self.tune(name)
        logs = [self.folder / "relay" / "kernels.log"]
        logs += Path(__file__).with_name("logs").glob(f"{self.model}.*.log")
        command = self.helper(name, "build", name, self.onnx, self.library(name), *logs)
        subprocess.run(command, env=self.env, check=name != "stock")  # it fails on some graphs

    def tune(self, name):
        command = [self.python(name), "-m", "tvm_graph_tuner_ext", "tune", self.onnx]
        command += ["-o", self.folder / name, "--budget", str(self.options.budget)]
        started = time.monotonic()
        process = subprocess.Popen(command, env=self.env, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"tuning {self.model} failed")
        cost = {"seconds": time.monotonic() - started, "gigabytes": usage.ru_maxrss / 1e6}
        (self.folder / f"{name}.json").write_text(json.dumps(cost))

    def race(self):
        """Each runtime's median seconds in each round."""
        names = PEERS + [name for name in OURS + BASELINES if self.library(name).exists()]
        with ExitStack() as stack:
            runners = {}
            for name in names:
                path = self.onnx if name in PEERS else self.library(name)
                command = self.helper(name, "serve", name, path, self.onnx, self.folder / name)
                pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
                runners[name] = stack.enter_context(
                    subprocess.Popen(command, env=self.env, **pipes)
                )
                runners[name].stdout.readline()
                output, expected = (np.load(self.folder / f"{n}.npy") for n in (name, PEERS[0]))
                np.testing.assert_allclose(
                    output, expected, 0, 1e-3 * np.ptp(expected), err_msg=name
                )
            times = {name: [] for name in names}
            for _, (name, runner) in itertools.product(range(self.options.rounds), runners.items()):
                runner.stdin.write("\n")
                times[name].append(float(runner.stdout.readline()))
                time.sleep(0.05 if self.threads == 1 else 0.25)  # until its threads stop spinning
        (self.folder / "times.json").write_text(json.dumps(times))
        return times


def ratios(times):
    """Each runtime's time in each round, over the faster peer's."""
    peer = min(PEERS, key=lambda name: statistics.median(times[name]))
    return {name: np.divide(row, times[peer]) for name, row in times.items()}


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def report(results):
    names = [n for n in OURS + PEERS + BASELINES if any(n in times for times in results.values())]
    for threads in sorted({case.threads for case in results}):
        table = {case: ratios(times) for case, times in results.items() if case.threads == threads}
        rows = []
        for case, row in table.items():
            cells = {
                n: "{1:.2f} ({0:.2f}-{2:.2f})".format(*np.percentile(row[n], [25, 50, 75]))
                for n in row
            }
            peer = min(statistics.median(results[case][name]) for name in PEERS)
            rows.append([case.model, f"{peer * 1e3:.2f}", *(cells.get(n, "-") for n in names)])
        means = [
            f"{statistics.geometric_mean(np.median(row[name]) for row in table.values()):.2f}"
            if all(name in row for row in table.values())
            else "-"
            for name in names
        ]
        print_table(
            [f"threads: {threads}", "peer, ms", *names], [*rows, ["geometric mean", "", *means]]
        )
    rows = []
    for (case, times), name in itertools.product(results.items(), OURS):
        if name in times:
            plan = Plan.load(case.folder / name / "plan.json")
            cost = json.loads((case.folder / f"{name}.json").read_text())
            figures = (
                f"{plan.spent['measuring']:.0f}",
                f"{cost['seconds']:.0f}",
                f"{cost['gigabytes']:.1f}",
            )
            accuracy = f"{plan.cost / statistics.median(times[name]):.2f}"
            rows.append([case.model, case.threads, name, *figures, accuracy])
    header = [
        "model",
        "threads",
        "TVM",
        "measuring, s",
        "in all, s",
        "peak GB",
        "predicted / measured",
    ]
    print_table(header, rows)
    print(f"Measured on {this_machine()}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--relay", default=sys.executable, help="Python of the Relay environment")
    parser.add_argument("--relax", help="Python of the Relax environment")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--budget", type=float, default=300)
    parser.add_argument("--rounds", type=int, default=15, help="0 only tunes and builds")
    parser.add_argument(
        "--make", nargs="*", choices=OURS + BASELINES, help="default: all but stock"
    )
    options = parser.parse_args()
    if options.make is None:
        options.make = ["relay", "untuned", "kernel-only"] + ["relax"] * bool(options.relax)
    cases = [Case(options, *pair) for pair in itertools.product(options.models, options.threads)]
    for case, name in itertools.product(cases, options.make):
        case.make(name)
    if options.rounds:
        report({case: case.race() for case in cases})


if __name__ == "__main__":
    main()
