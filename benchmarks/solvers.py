"""Time and memory to prove the optimum, on real networks with SYNTHETIC kernel and transform costs.

    python -m benchmarks.solvers [--stock] [--problems DIR] [NETWORK ...]

Every solver gets a process of its own, with limits on time and memory. Building the problems needs
Relay; the toulbar2 column needs pytoulbar2. The exit status is 1 if "auto" misses a target.
"""

import argparse
import json
import math
import resource
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from tvm_graph_tuner_ext.solvers import Problem, solve

OURS = ("auto", "pbqp", "milp")
STOCK = ("DPTuner", "PBQPTuner")
TARGET_SECONDS = 1
DENSE_BLOCK_SECONDS = 10
TARGET_MB = 500
MEMORY_LIMIT = 4 << 30
SETUP_LIMIT = 120
PICOSECONDS = 1e12  # toulbar2 counts in integers


def save(problem, path):
    costs = {str(v): vector for v, vector in enumerate(problem.costs)}
    np.savez(path, **costs, **{f"{a} {b}": matrix for (a, b), matrix in problem.edges.items()})


def load(path):
    problem = Problem()
    for key, array in np.load(path).items():
        if array.ndim == 1:
            problem.add_variable(array)
        else:
            problem.add_edge(*map(int, key.split()), array)
    return problem


def prepare_toulbar2(problem, limit):
    import pytoulbar2

    def integers(array):
        return np.round(array * PICOSECONDS).ravel().tolist()

    network = pytoulbar2.CFN()
    for v, costs in enumerate(problem.costs):
        network.AddVariable(f"v{v}", range(len(costs)))
        network.AddFunction([v], integers(costs))
    for pair, matrix in problem.edges.items():
        network.AddFunction(list(pair), integers(matrix))

    def run():
        choice, cost, _ = network.Solve(timeLimit=limit)
        return dict(cost=problem.evaluate(choice), optimal=network.GetDDualBound() >= cost)

    return run


def prepare(solver, path, limit):
    """A function that does only the solving."""
    if solver in STOCK:
        from benchmarks.solver_networks import stock_tuner

        return stock_tuner(path.stem, solver).run
    problem = load(path)
    if solver == "toulbar2":
        return prepare_toulbar2(problem, limit)
    return lambda: vars(solve(problem, solver, time_limit=limit))


def child(solver, path, limit):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    try:
        launched = time.perf_counter()
        run = prepare(solver, path, limit)
        signal.alarm(limit + 2)  # for a solver with no time limit of its own
        started = time.perf_counter()
        result = run() or {}
        result.update(seconds=time.perf_counter() - started, setup=started - launched)
    except Exception as error:
        result = dict(failure=type(error).__name__.lstrip("_"))
    # Unlike ru_maxrss, this does not count the parent's memory.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print("\n" + json.dumps({**result, "mb": int(peak) / 1024}))


def measure(solver, path, limit):
    command = [sys.executable, "-m", "benchmarks.solvers", "--child", solver, "--limit", str(limit)]
    try:
        done = subprocess.run(
            [*command, path], capture_output=True, text=True, timeout=SETUP_LIMIT + limit
        )
    except subprocess.TimeoutExpired:
        return dict(failure=f"set-up over {SETUP_LIMIT} s")
    if done.returncode == -signal.SIGALRM:
        return dict(failure=f"over {limit} s")
    if done.returncode:
        return dict(failure=f"exit {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def cell(result, best):
    if "failure" in result:
        return result["failure"]
    text = f"{result['seconds']:.2f} s, {result['mb']:.0f} MB"
    if "cost" not in result:  # a stock tuner, which builds a problem of its own
        return f"{text}, after {result['setup']:.0f} s of set-up"
    text += "" if result["optimal"] else ", unproved"
    if not math.isclose(result["cost"], best, rel_tol=1e-7):
        text += f", {result['cost'] / best - 1:+.2%}"
    return text


def meets_target(name, result):
    seconds = DENSE_BLOCK_SECONDS if name == "dense_block" else TARGET_SECONDS
    return result.get("optimal") and result["seconds"] <= seconds and result["mb"] <= TARGET_MB


def report(names, solvers, folder, limit):
    """Print a Markdown table, and return the networks that miss their target."""
    from benchmarks.solver_networks import NETWORKS, build_problem

    if unknown := set(names) - set(NETWORKS):
        sys.exit(f"unknown network {min(unknown)!r}; use any of {', '.join(NETWORKS)}")
    print("| network | variables | edges |", " | ".join(solvers), "|")
    print("|---" * (3 + len(solvers)) + "|")
    missed = []
    for name in names or NETWORKS:
        if not (path := folder / f"{name}.npz").exists():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "no record for")  # the records cover convs only
                save(build_problem(name), path)
        problem = load(path)
        results = {solver: measure(solver, path, limit) for solver in solvers}
        best = min(result.get("cost", math.inf) for result in results.values())
        cells = [cell(result, best) for result in results.values()]
        print("|", " | ".join(map(str, [name, len(problem), len(problem.edges), *cells])), "|")
        missed += [] if meets_target(name, results["auto"]) else [name]
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", help="all of them by default")
    parser.add_argument("--stock", action="store_true", help="run TVM's own tuners too (slow)")
    parser.add_argument("--problems", type=Path, help="keep the problems here, and reuse them")
    parser.add_argument("--limit", type=int, default=10, help="seconds of search per solver")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(args.child, Path(args.networks[0]), args.limit)
    solvers = [*OURS, "toulbar2", *(STOCK if args.stock else ())]
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.problems or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if missed := report(args.networks, solvers, folder, args.limit):
            sys.exit(f"missed the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
