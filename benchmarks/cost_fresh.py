"""The shipped model's error on a fresh profile, of transforms that it has never seen.

python -m benchmarks.cost_fresh FOLDER THREADS

If FOLDER holds no profile, 50 s of measuring put one there.
"""

import sys
from pathlib import Path

import numpy as np

from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.cost.shipped import shipped_model
from tvm_graph_tuner_ext.graph.layouts import block_of
from tvm_graph_tuner_ext.kernels.transforms.trials import ScheduledTransform
from tvm_graph_tuner_ext.measure.device import ThisMachine
from tvm_graph_tuner_ext.measure.samples import FILE_NAME, Samples
from tvm_graph_tuner_ext.measure.sampling import sample_transforms
from tvm_graph_tuner_ext.search.draft import ProfileDraft
from tvm_graph_tuner_ext.search.profile import fill_profile

SEED = 7
BUDGET = 50
TOOLS = load_toolchain()


def is_usual(t):
    return t.dtype == "float32" and {block_of(t.src), block_of(t.dst)} <= {None, 4, 8, 16, 32, 64}


def errors(predicted, asked, measured):
    return np.abs(np.divide(predicted, [measured[t] for t in asked]) - 1)


def show(label, values):
    print(f"{label:<44}" + "{:.1%}, {:.1%}".format(*np.percentile(values, [50, 90])))


def main(folder, threads):
    info = TOOLS.target()
    model = shipped_model(info, threads, TOOLS.name)
    if model is None:
        sys.exit("no shipped profile is of this CPU with that many threads")
    if not (folder / FILE_NAME).exists():
        with (
            ThisMachine(info, threads) as device,
            ProfileDraft(folder, BUDGET, None, lambda *_: None) as draft,
        ):
            fill_profile(draft, device, map(ScheduledTransform, sample_transforms(SEED)))
    fresh = Samples.load(folder)
    measured = fresh.timings()
    seen = model.samples.timings()
    asked = [t for t in measured if t not in seen]
    print(f"Measured on  {fresh.setup}\nModel of     {model.setup}")
    for label, some in ("all", asked), ("usual", list(filter(is_usual, asked))):
        show(
            f"{len(some)} transforms, {label}",
            errors(model.predict(some, quiet=True), some, measured),
        )
    predicted = model.predict(asked, quiet=True)
    drift = np.median([measured[t] / seconds for t, seconds in zip(asked, predicted)])
    show(
        f"all, with predictions times {drift:.2f}",
        errors(np.multiply(predicted, drift), asked, measured),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
