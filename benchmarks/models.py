"""Whole models: this project against untuned TVM, TVM's own tuners, ONNX Runtime and OpenVINO.

python -m benchmarks.models FOLDER --relay .venv-relay/bin/python --relax .venv-relax/bin/python

The Relay environment needs the `benchmarks` extra. FOLDER keeps every library and each model's
own store, so tuning is from cold and the command resumes. Each runtime has a process to itself,
and they take turns, so that a noisy machine slows all alike. A model is a built-in name, one of the
zoo's, or an ONNX file with its NAME.inputs.npz beside it, as benchmarks/export_models.py writes.
One with open sizes has NAME.calls.npz, as benchmarks/published_models.py writes. It is tuned with
no word on its sizes, and its time is that of all its calls.

--against PATH races another checkout of this project, tuned and run by its own code under the same
Pythons. With --from-its-store this tree starts from that one's measurements, so the two choose
among the same kernels, and what differs is the speed of the code and not the luck of the search.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.model_runtimes import calls_of
from tvm_graph_tuner_ext import Plan
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.graph.sizes import at
from tvm_graph_tuner_ext.planning.parts import TOLERANCES
from tvm_graph_tuner_ext.verify.sizes import point_of

MODELS = ["resnet50", "squeezenet", "inception_v1", "shufflenet", "mobilenet-v2"]
OURS = ["relay", "relax"]
PEERS = ["onnxruntime", "openvino"]
BASELINES = ["untuned", "kernel-only", "stock"]
PEAK = "peak"  # no model, but one core's multiply-adds
ROOT = Path(__file__).resolve().parents[1]


class Entrant(NamedTuple):
    """A checkout of this project under one TVM."""

    tvm: str
    tree: Path = ROOT
    store: str = ""  # a folder in the model's
    starts_from: str | None = None  # another entrant's store
    budget: float | None = None  # unless it is the only one


def entrants(options):
    """By name. What each makes is kept under its name, so one FOLDER serves every option."""
    found = {}
    for tvm in (tvm for tvm in OURS if getattr(options, tvm)):
        if options.against:
            other = f"{tvm}@{options.against.name}"
            found[other] = Entrant(tvm, options.against, other)
        if options.from_its_store:
            name = f"{tvm}-from-{options.against.name}"
            found[name] = Entrant(tvm, ROOT, name, starts_from=other)
        elif options.budget[1:]:
            names = [f"{tvm}, {budget:g} s" for budget in options.budget]
            for name, before, budget in zip(names, [None, *names], options.budget):
                found[name] = Entrant(tvm, ROOT, name, before, budget)
        else:
            found[tvm] = Entrant(tvm)
    return found


class Case:
    """One model at one thread count."""

    def __init__(self, options, model, threads):
        self.options = options
        self.model = Path(model).stem
        self.threads = threads
        self.source = os.path.abspath(model) if model.endswith(".onnx") else model
        self.memory = {}  # megabytes by runtime: what the model adds, and the whole process
        self.errors = {}  # the largest by runtime, as a share of the output's range
        self.entrants = entrants(options)
        self.home = options.folder.resolve() / self.model
        self.folder = self.home / str(threads)
        self.onnx = self.home / "model.onnx"
        self.folder.mkdir(parents=True, exist_ok=True)

    def process(self, name, module, *arguments):
        """Popen's arguments, to run a module with the Python, checkout and store of `name`."""
        entrant = self.entrants.get(name, Entrant("relay"))
        settings = {
            "PYTHONPATH": str(entrant.tree),
            "XDG_CACHE_HOME": str(self.home / entrant.store),
            "TVM_NUM_THREADS": str(self.threads),
            "OPENBLAS_NUM_THREADS": "1",
            "TOPHUB_LOCATION": "NONE",
            "BENCHMARK_PRECISION": self.options.precision,
        }
        command = [getattr(self.options, entrant.tvm), "-m", module, *map(str, arguments)]
        return dict(args=command, cwd=entrant.tree, env={**os.environ, **settings})

    def helper(self, name, *arguments):
        return self.process(name, "benchmarks.model_runtimes", *arguments)

    def library(self, name):
        if name in self.entrants:
            return self.folder / name / "model.so"
        return self.home / "untuned.so" if name == "untuned" else self.folder / f"{name}.so"

    def names(self, kind):
        """The entrants under a TVM, the other checkout first; or a baseline."""
        return [name for name, entrant in self.entrants.items() if entrant.tvm == kind] or [kind]

    def make(self, name):
        if not self.onnx.exists():
            subprocess.run(**self.helper("relay", "export", self.source, self.onnx), check=True)
        if self.library(name).exists():
            return
        print(f"{self.model}, {self.threads} threads: {name}", file=sys.stderr, flush=True)
        if name in self.entrants:
            return self.tune(name)
        logs = [self.folder / self.names("relay")[-1] / "kernels.log"]
        logs += ROOT.glob(f"benchmarks/logs/{self.model}.*.log")
        command = self.helper(name, "build", name, self.onnx, self.library(name), *logs)
        subprocess.run(**command, check=name != "stock")  # it fails on some graphs

    def tune(self, name):
        entrant = self.entrants[name]
        (self.home / entrant.store).mkdir(exist_ok=True)
        if entrant.starts_from:
            theirs = self.home / entrant.starts_from
            ours = self.home / entrant.store
            shutil.copytree(theirs, ours, dirs_exist_ok=True)
        cost = self.tuning_cost(name, self.onnx, self.folder / name)
        if self.options.again:
            retrained = self.home / "retrained.onnx"
            subprocess.run(**self.helper("relay", "retrain", self.onnx, retrained), check=True)
            cost["again"] = self.tuning_cost(name, retrained, self.folder / "again")["seconds"]
        (self.folder / f"{name}.json").write_text(json.dumps(cost))

    def tuning_cost(self, name, model, output):
        entrant = self.entrants[name]
        budget = self.options.budget[0] if entrant.budget is None else entrant.budget
        arguments = "tune", model, "-o", output, "--budget", budget
        if entrant.tree == ROOT:
            if (inputs := self.onnx.with_suffix(".inputs.npz")).exists():
                arguments += "--inputs", inputs
            arguments += "--baseline", "onnxruntime"
            arguments += "--precision", self.options.precision
        command = self.process(name, "tvm_graph_tuner_ext", *arguments)
        started = time.monotonic()
        process = subprocess.Popen(**command, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"tuning {self.model} failed")
        return {"seconds": time.monotonic() - started, "gigabytes": usage.ru_maxrss / 1e6}

    def check(self, names):
        """The peers' errors are only recorded."""
        expected = np.load(self.onnx.with_suffix(".expected.npy")).astype("float64")
        scale = max(np.abs(expected).max(), 1e-3)  # a detector may find nothing at all
        for name in names:
            output = np.load(self.folder / f"{name}.npy")
            difference = output - expected if output.shape == expected.shape else math.inf
            self.errors[name] = np.abs(difference).max() / scale
            if name not in PEERS:
                plan = self.folder / name / "plan.json"
                check = Plan.load(plan).check if plan.exists() else None
                bound = check.allowed or TOLERANCES[check.number_type] if check else 1e-3
                error = self.errors[name]
                if check and check.number_type == "quantized":  # a flipped rounding may run away
                    error = np.quantile(np.abs(difference), 0.999) / scale
                assert error <= bound, f"{name} is off by {error}"

    def race(self):
        """Each runtime's median seconds in each round."""
        names = PEERS + [n for n in [*self.entrants, *BASELINES] if self.library(n).exists()]
        with ExitStack() as stack:
            runners = {}
            for name in names + [PEAK]:
                path = self.onnx if name in PEERS else self.library(name)
                command = self.helper(name, "serve", name, path, self.onnx, self.folder / name)
                if self.threads == 1:  # on a shared host each core has its own neighbours
                    command["args"][:0] = "taskset", "-c", str(max(os.sched_getaffinity(0)))
                pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
                runners[name] = stack.enter_context(subprocess.Popen(**command, **pipes))
                greeting = runners[name].stdout.readline()
                if name in PEERS and not greeting:
                    print(f"{name} cannot run {self.model}", file=sys.stderr)
                    del runners[name]
                elif command["cwd"] == ROOT:  # another checkout may only say that it is ready
                    self.memory[name] = json.loads(greeting)
            self.check([name for name in names if name in runners])
            times = {name: [] for name in runners}
            for turn in range(self.options.rounds):
                # Every other round goes backwards, so that none always follows another.
                for name in reversed(runners) if turn % 2 else runners:
                    runners[name].stdin.write("\n")
                    times[name].append(float(runners[name].stdout.readline()))
                    time.sleep(0.05 if self.threads == 1 else 0.25)  # until no thread spins
        (self.folder / "times.json").write_text(json.dumps(times))
        return times


def ratios(times):
    """Each runtime's time over a peer's in the same round, for the peer that gives the worse.

    On a drifting machine, the peer with the lower median time need not be that one.
    """
    peers = [times[name] for name in PEERS if name in times]
    return {
        name: max((np.divide(row, peer) for peer in peers), key=np.median)
        for name, row in times.items()
    }


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def quartiles(values, digits=2):
    low, median, high = (f"{x:.{digits}f}" for x in np.percentile(values, [25, 50, 75]))
    return f"{median} ({low}-{high})"


def report_against(results, other_tree):
    """This tree's time over the other's, round by round."""
    rows = []
    medians = []
    for (case, times), tvm in itertools.product(results.items(), OURS):
        if times.keys() >= set(case.names(tvm)):
            other, this = case.names(tvm)
            ratio = np.divide(times[this], times[other])
            medians.append(np.median(ratio))
            milliseconds = (f"{statistics.median(times[n]) * 1e3:.2f}" for n in (this, other))
            rows.append([case.model, case.threads, tvm, *milliseconds, quartiles(ratio, 3)])
    if medians:
        rows.append(["geometric mean", *[""] * 4, f"{statistics.geometric_mean(medians):.3f}"])
    sides = "this tree, ms", f"{other_tree.name}, ms"
    print_table(["model", "threads", "TVM", *sides, "ratio (quartiles)"], rows)


def report(results, ours):
    names = [n for n in ours + PEERS + BASELINES if any(n in times for times in results.values())]
    for threads in sorted({case.threads for case in results}):
        table = {case: ratios(times) for case, times in results.items() if case.threads == threads}
        rows = []
        for case, row in table.items():
            cells = {name: quartiles(row[name]) for name in row}
            peer = min(statistics.median(results[case][name]) for name in PEERS if name in row)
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
    errors = [
        [case.model, case.threads, *(f"{case.errors.get(name, math.nan):.2g}" for name in names)]
        for case in results
    ]
    print_table(["largest error", "threads", *names], errors)
    rows = []
    running = []
    for (case, times), name in itertools.product(results.items(), ours):
        if name in times and case.entrants[name].tree == ROOT:
            plan = Plan.load(case.folder / name / "plan.json")
            cost = json.loads((case.folder / f"{name}.json").read_text())
            figures = (
                f"{plan.spent['measuring']:.0f}",
                f"{cost['seconds']:.0f}"
                + (f", then {cost['again']:.0f}" if "again" in cost else ""),
                f"{cost['gigabytes']:.1f}",
            )
            seconds = statistics.median(times[name])
            final = plan.timing.tuned if plan.timing else math.nan
            accuracy = "-" if plan.is_estimate else f"{plan.cost / final:.2f}"
            search = ["-"] * 3
            if found := plan.search:
                search = [found.trials, f"{found.seconds:.0f}", f"{found.gain or 0:.1%}"]
            share = f"{plan.default_seconds / plan.cost:.1%}"
            rows.append([case.model, case.threads, name, *search, *figures, accuracy, share])
            flops = sum(x.workload.flops for x in plan.layers if x.is_product)
            shapes = {name: shape for name, (shape, _) in plan.inputs.items()}
            given = ({n: x.shape for n, x in call.items()} for call in calls_of(case.onnx))
            # A size that depends on the data counts as its usual value.
            usual = {name: values[0] for name, values in plan.usual.items()}
            flops = sum(at(flops, usual | point_of(shapes, call)) for call in given)
            spun = case.threads * np.load(case.folder / f"{PEAK}.npy")
            peak = spun / statistics.median(times[PEAK])
            speed = f"{flops / seconds / 1e9:.0f}", f"{peak / 1e9:.0f}"
            memory = ("{:.0f} ({:.0f})".format(*case.memory[n]) for n in (name, PEERS[0]))
            running.append([case.model, case.threads, name, *speed, *memory])
    case_names = ["model", "threads", "TVM"]
    costs = ["measuring, s", "in all, s", "peak GB", "cost / final timing", "other ops"]
    print_table([*case_names, "trials", "search, s", "gain", *costs], rows)
    memory = [f"{who}, MB (process)" for who in ("ours", "ONNX Runtime")]
    print_table([*case_names, "GFLOP/s", "peak GFLOP/s", *memory], running)
    print(f"Measured on {this_machine()}.")


def program(name):
    """Its full path. Links are not followed, or Python would leave its environment."""
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return os.path.abspath(found)


def checkout(name):
    if not Path(name, "benchmarks/model_runtimes.py").is_file():
        raise argparse.ArgumentTypeError(f"{name} is not a checkout of this project")
    return Path(name).resolve()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--relay", type=program, default=sys.executable, help="Python of the Relay environment"
    )
    parser.add_argument("--relax", type=program, help="Python of the Relax environment")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument(
        "--budget",
        nargs="+",
        type=float,
        default=[60],
        help="each goes on from the store of the last",
    )
    parser.add_argument("--again", action="store_true", help="time a repeat with other weights")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16"],
        default="float32",
        help="with bfloat16, OpenVINO gets its default settings; use another FOLDER",
    )
    parser.add_argument("--rounds", type=int, default=15, help="0 only tunes and builds")
    parser.add_argument(
        "--make",
        nargs="*",
        choices=OURS + BASELINES,
        help="default: all but stock; with --against, no baseline",
    )
    parser.add_argument("--against", type=checkout, metavar="PATH", help="another checkout to race")
    parser.add_argument(
        "--from-its-store", action="store_true", help="start tuning from that checkout's store"
    )
    options = parser.parse_args()
    if options.from_its_store and not options.against:
        parser.error("--from-its-store needs --against")
    if options.against and options.budget[1:]:
        parser.error("--against takes one budget")
    if options.make is None:
        baselines = [] if options.against else ["untuned", "kernel-only"]
        options.make = ["relay", *baselines] + ["relax"] * bool(options.relax)
    if "relax" in options.make and not options.relax:
        parser.error("--make relax needs --relax")
    cases = [Case(options, *pair) for pair in itertools.product(options.models, options.threads)]
    for case, kind in itertools.product(cases, options.make):
        for name in case.names(kind):
            case.make(name)
    if options.rounds:
        results = {case: case.race() for case in cases}
        report(results, list(entrants(options)))
        if options.against:
            report_against(results, options.against)


if __name__ == "__main__":
    main()
