"""The networks of the solver benchmark, and their problems under SYNTHETIC costs. Needs Relay."""

import os
import random
from unittest import mock

from tvm import relay
from tvm.autotvm import graph_tuner
from tvm.relay import testing

import tvm_graph_tuner_ext as gt
from tests.support import records, relay_graphs, zoo
from tests.support.stock_tuning import records_for
from tvm_graph_tuner_ext.planning import problem

CANDIDATES = 20

os.environ["TOPHUB_LOCATION"] = "NONE"  # or the stock tuners try to download logs


def dense_block(layers=24, channels=256, growth=32, size=14):
    """DenseNet-121's third block, with every concat listing all the earlier layers."""
    net = relay_graphs.Net()
    features = [net.conv(relay_graphs.data(channels, size), channels, channels, k=1)]
    for layer in range(layers):
        joined = relay.nn.relu(relay.concatenate(features, 1))
        narrow = relay.nn.relu(net.conv(joined, channels + layer * growth, 4 * growth, k=1))
        features.append(net.conv(narrow, 4 * growth, growth))
    return net.finish(relay.concatenate(features, 1))


NETWORKS = {
    "dcgan": lambda: testing.dcgan.get_workload(1),
    "densenet": lambda: testing.densenet.get_workload(batch_size=1),
    "dqn": lambda: testing.dqn.get_workload(1),
    "inception_v3": testing.inception_v3.get_workload,
    "lstm": lambda: testing.lstm.get_workload(10, 128),
    "mlp": lambda: testing.mlp.get_workload(1),
    "mobilenet": testing.mobilenet.get_workload,
    "resnet18": testing.resnet.get_workload,
    "resnet152": lambda: testing.resnet.get_workload(num_layers=152),
    "resnet_3d": testing.resnet_3d.get_workload,
    "squeezenet": testing.squeezenet.get_workload,
    "synthetic": testing.synthetic.get_workload,
    "vgg": lambda: testing.vgg.get_workload(1),
    **{
        f"zoo.{name}": lambda name=name: relay.frontend.from_onnx(zoo.load(name))
        for name in sorted(path.stem.removeprefix("light_") for path in zoo.LIGHT.glob("*.onnx"))
    },
    "dense_block": dense_block,
}


def _load(name):
    mod, params = NETWORKS[name]()
    mod = relay.transform.InferType()(mod)
    return mod, params, records_for(mod, count=CANDIDATES)


def _transform_seconds(transform):
    noise = random.Random(str(transform)).uniform(0.5, 1.5)
    return transform.elements * records.SECONDS_PER_ELEMENT * noise


def build_problem(name):
    """The very problem that `tune` hands to the solver."""
    mod, params, log = _load(name)
    with mock.patch.object(problem, "solve", wraps=problem.solve) as spy:
        gt.tune(mod, params, records.TARGET, log, budget=0, transform_cost=_transform_seconds)
    return spy.call_args.args[0]


def stock_tuner(name, kind):
    """TVM's own tuner on the same network and records, ready to run."""
    mod, params, log = _load(name)
    shapes = relay_graphs.input_shapes(mod, params)
    tuner = getattr(graph_tuner, kind)(
        mod["main"],
        shapes,
        log,
        [records.CONV2D],
        records.TARGET,
        CANDIDATES,
        verbose=False,
        log_file=os.devnull,
    )
    tuner.benchmark_layout_transform(layout_records=records.rate_record(), infer_layout=True)
    return tuner
