"""How long the drop-in tuner takes on ResNet-50, measuring its transforms from a cold store.

    python -m benchmarks.drop_in

It needs Relay and a CPU that runs Zen 3 code. The exit status is 1 if it takes over 40 s.
"""

import collections
import os
import sys
import tempfile
import time
from pathlib import Path

from tvm import relay

from tests.support import zoo
from tvm_graph_tuner_ext import DPTuner
from tvm_graph_tuner_ext.core.hardware import this_machine

LOG = Path(__file__).parent / "logs" / "resnet50.znver3.log"
TARGET = "llvm -mcpu=znver3"
TARGET_SECONDS = 40


def main():
    model = zoo.load("resnet50")
    shapes = {model.graph.input[0].name: (1, 3, 224, 224)}
    mod, _ = relay.frontend.from_onnx(model, shapes)
    with tempfile.TemporaryDirectory() as store:
        os.environ.update(XDG_CACHE_HOME=store, TVM_NUM_THREADS="1")  # as the log was measured
        marks = [time.monotonic()]
        tuner = DPTuner(mod, shapes, LOG, ["nn.conv2d"], TARGET, log_file=None)
        marks.append(time.monotonic())
        tuner.benchmark_layout_transform()
        marks.append(time.monotonic())
        tuner.run()
        marks.append(time.monotonic())
    print(this_machine())
    for step, start, end in zip(("constructor", "benchmark", "run"), marks, marks[1:]):
        print(f"{step:12}{end - start:6.1f} s")
    print(f"{'total':12}{marks[-1] - marks[0]:6.1f} s")
    sources = collections.Counter(conversion.source for conversion in tuner.plan.conversions)
    print(f"optimal: {tuner.plan.optimal}; the plan's transforms: {dict(sources)}")
    return marks[-1] - marks[0] > TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
