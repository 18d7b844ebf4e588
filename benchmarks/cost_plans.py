"""What a plan loses by trusting the cost model, against one with every transform measured.

python -m benchmarks.cost_plans FOLDER [MODEL...]

Needs Relay. FOLDER keeps the measurements, so that the command resumes.
Both plans are scored by the measured transforms, on one thread. Kernel times come from
benchmarks/logs where there is a log, and are otherwise SYNTHETIC.
"""

import itertools
import math
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx

import tvm_graph_tuner_ext as gt
from tests.support import zoo
from tvm_graph_tuner_ext.backends.backend import load_backend
from tvm_graph_tuner_ext.backends.reading import read_network
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.cli.progress import progress_display
from tvm_graph_tuner_ext.cost.shipped import shipped_model
from tvm_graph_tuner_ext.graph.layouts import blocked
from tvm_graph_tuner_ext.kernels.spec import Cpu
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure.device import ThisMachine
from tvm_graph_tuner_ext.search.draft import ProfileDraft
from tvm_graph_tuner_ext.search.profile import fill_profile

MODELS = "resnet50", "squeezenet", "inception_v1", "shufflenet"
INFO = load_toolchain().target()
BACKEND = load_backend()
FLOPS = 8e10  # of the synthetic kernels at their best, which is about one Zen 3 core's


def synthetic_entries(workloads):
    """For each conv, a kernel between each pair of its two widest blocks up to 16."""
    rng = random.Random(0)
    cpu = Cpu(INFO.lanes, INFO.registers, 1)

    def layouts(channels):
        return [blocked(block) for block in (16, 8, 4, 3, 2, 1) if channels % block == 0][:2]

    for w in sorted((w for w in workloads if w and w.op == "conv2d"), key=repr):
        for pair in itertools.product(layouts(w.shape[1]), layouts(w.channels)):
            for config in BACKEND.template_proposals(w, *pair, cpu)[:1]:
                yield w, config, w.flops / FLOPS * rng.uniform(1, 1.3)


def planner(name, folder):
    """A function from a transform cost to the model's plan, and the origin of its kernel times."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(zoo.load(name), file := folder / f"{name}.onnx")
    mod, params = gt.load_model(file)
    log = Path(__file__).parent / f"logs/{name}.znver3.log"
    origin = "measured"
    if not log.exists():
        log = folder / f"{name}.synthetic.log"
        origin = "synthetic"
        workloads = {op.workload for op in read_network(mod, params, gt.OPT_OUT_OP)[0].ops}
        BACKEND.write_records(log, synthetic_entries(workloads), INFO)
    return lambda cost: gt.tune(mod, params, INFO, log, 0, cost, threads=1), origin


def measure(transforms, folder):
    with progress_display() as report, ProfileDraft(folder, 3600, None, report) as draft:
        if missing := transforms - set(draft.samples.timings()):
            with ThisMachine(INFO, 1) as device:
                fill_profile(draft, device, map(ScheduledTransform, sorted(missing)))
        return draft.samples.timings()


def main(folder, names):
    warnings.simplefilter("ignore", gt.TunerWarning)
    model = shipped_model(INFO, 1, "relay")
    if model is None:
        sys.exit("no shipped profile matches this machine")
    print(f"Measured on {model.setup}")
    print(
        "| Model | Kernel times | Transforms | From measurement | From predictions | Loss | Error |"
    )
    for name in names:
        plan_with, origin = planner(name, folder)
        asked = set()
        plan_with(lambda transform, asked=asked: asked.add(transform) or 0)
        measured = measure(asked, folder)
        errors = [abs(s / measured[t] - 1) for t, s in zip(asked, model.predict(asked))]
        best = plan_with(measured.__getitem__)
        guess = plan_with(model)
        cost = guess.cost - guess.transform_seconds + math.fsum(map(measured.get, guess.transforms))
        cells = name, origin, len(asked), f"{best.cost * 1e3:.3f} ms", f"{cost * 1e3:.3f} ms"
        error = "{:.1%}, {:.1%}".format(*np.percentile(errors, [50, 90]))
        print("|", " | ".join(map(str, cells)), f"| {cost / best.cost - 1:.2%} | {error} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or MODELS)
