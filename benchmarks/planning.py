"""The time to plan with records and costs given, and how it grows with depth.

python -m benchmarks.planning

Needs Relay.
"""

import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import onnx

import tvm_graph_tuner_ext as gt
from tests.support import zoo
from tests.support.records import TARGET, conv_records, conv_tasks
from tests.support.relay_graphs import Net, data
from tvm_graph_tuner_ext.core.hardware import this_machine

plan = partial(gt.tune, budget=0, transform_cost=lambda t: t.nbytes / 1e10)


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def residual_network(blocks):
    net = Net()
    x = data(32)
    for _ in range(blocks):
        x = net.conv(net.block(x, 32, 32), 32, 32) + x
    return net.finish(x)


def main():
    os.environ["TOPHUB_LOCATION"] = "NONE"  # or TVM's task extraction goes to the network
    warnings.simplefilter("ignore", gt.TunerWarning)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(zoo.load("resnet50"), f"{folder}/model.onnx")
        model = gt.load_model(f"{folder}/model.onnx")
    log = Path(__file__).with_name("logs") / "resnet50.znver3.log"
    print(f"ResNet-50 read, priced and solved: {timed(lambda: plan(*model, records=log)):.2f} s")

    records = conv_records(conv_tasks(*residual_network(1)), count=20)  # synthetic
    jobs = {n: partial(plan, *residual_network(n), TARGET, records) for n in (100, 1000)}
    rounds = [[timed(job) for job in jobs.values()] for _ in range(3)]
    short, deep = map(min, zip(*rounds))
    print(f"200 convs: {short:.2f} s; 2,000 convs: {deep:.2f} s, {deep / short:.1f}x")
    print(f"Measured on {this_machine()}.")


if __name__ == "__main__":
    main()
