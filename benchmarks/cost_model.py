"""A profile's error on unseen shapes, beside the stock formula's, and its speed of prediction.

python -m benchmarks.cost_model [PROFILE...]    (by default, every shipped profile)
"""

import itertools
import sys
import time

from tvm_graph_tuner_ext import CostModel
from tvm_graph_tuner_ext.core.hardware import this_machine
from tvm_graph_tuner_ext.cost.shipped import FOLDER
from tvm_graph_tuner_ext.cost.summary import summarise
from tvm_graph_tuner_ext.measure.sampling import sample_transforms


def main(folders):
    asked = list(itertools.islice(sample_transforms(seed=1), 10_000))
    for folder in folders:
        model = CostModel.load(folder)
        print(*summarise(model)[1], sep="\n")
        started = time.perf_counter()
        model.predict(asked, quiet=True)
        seconds = time.perf_counter() - started
        print(f"Speed       {len(asked):,} predictions in {seconds:.2f} s on {this_machine()}\n")


if __name__ == "__main__":
    main(sys.argv[1:] or sorted(FOLDER.iterdir()))
