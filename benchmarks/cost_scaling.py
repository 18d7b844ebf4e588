"""How well other CPUs' profiles predict a CPU's transforms, after six measurements on it.

python -m benchmarks.cost_scaling

Each shipped profile takes its turn as the unknown CPU, and all of its design are left out. The
others are fitted again without a quarter of the shapes, and only those shapes are scored.
"""

import random
import zlib
from collections import defaultdict

import numpy as np

from tvm_graph_tuner_ext.cost.features import Platform
from tvm_graph_tuner_ext.cost.regression import Regression
from tvm_graph_tuner_ext.cost.scaling import Relatives, ScaledModel
from tvm_graph_tuner_ext.cost.shipped import FOLDER
from tvm_graph_tuner_ext.measure.samples import Samples
from tvm_graph_tuner_ext.search.pricing import PROBES

DRAWS = 40
IN_A_MODEL = 60  # transforms, among which the six are picked as `tune` picks them


def is_scored(transform):
    return zlib.crc32(str(transform.shape).encode()) % 4 == 0


def refit(samples):
    timings = {t: seconds for t, seconds in samples.timings().items() if not is_scored(t)}
    return Regression.fit(timings, Platform.of(samples.setup))


def errors(regressions, samples, probes):
    timings = {t: seconds for t, seconds in samples.timings().items() if is_scored(t)}
    rows = Relatives(regressions, Platform.of(samples.setup)).predict(list(timings))
    known = dict(zip(timings, np.transpose(rows)))
    found = []
    for draw in range(DRAWS):
        asked = sorted(
            random.Random(draw).sample(list(timings), IN_A_MODEL), key=lambda t: t.nbytes
        )
        measured = {t: timings[t] for t in (asked[int(share * len(asked))] for share in probes)}
        rest = [t for t in asked if t not in measured]
        model = ScaledModel(lambda some: np.transpose([known[t] for t in some]), measured)
        found += [abs(seconds / timings[t] - 1) for t, seconds in zip(rest, model.predict(rest))]
    return found


def main():
    profiles = {folder.name: Samples.load(folder) for folder in sorted(FOLDER.iterdir())}
    profiles = {name: x for name, x in profiles.items() if x.setup.target.startswith("llvm")}
    fits = {name: refit(samples) for name, samples in profiles.items()}
    by_cpu = defaultdict(lambda: defaultdict(list))
    for name, samples in profiles.items():
        setup = samples.setup
        others = [
            fits[other]
            for other, x in profiles.items()
            if (x.setup.ir, x.setup.threads) == (setup.ir, setup.threads)
            and not x.setup.device.same_design(setup.device)
        ]
        columns = {
            "no measurement": errors(others, samples, ()),
            "one other, six": [e for fit in others for e in errors([fit], samples, PROBES)],
            "all others, six": errors(others, samples, PROBES),
            "its own profile": errors([fits[name]], samples, ()),
        }
        for label, values in columns.items():
            for row in name.rsplit("-", 2)[0], "~ all":
                by_cpu[row][label] += values
    print("| CPU |", " | ".join(columns), "|")
    for cpu, row in sorted(by_cpu.items()):
        cells = ("{:.1%}, {:.0%}".format(*np.percentile(x, [50, 90])) for x in row.values())
        print(f"| {cpu.lstrip('~ ')} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
