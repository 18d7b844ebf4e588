"""Time and memory to read a long autotvm log: ResNet-50's records, repeated with SYNTHETIC times.

    python -m benchmarks.long_log [LINES]

It needs Relay, and about 470 bytes of temporary disk per line.
"""

import itertools
import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import tvm

from tvm_graph_tuner_ext.backends.relay import logs, tasks
from tvm_graph_tuner_ext.backends.relay.records import read_candidates
from tvm_graph_tuner_ext.core.hardware import this_machine

LOG = Path(__file__).parent / "logs" / "resnet50.znver3.log"


def write(path, lines):
    rng = random.Random(0)
    forms = []
    for row in map(json.loads, LOG.read_text().splitlines()):
        row["result"][0] = ["SECONDS"]
        forms.append(json.dumps(row).split('"SECONDS"'))
    with open(path, "w") as file:
        for head, tail in itertools.islice(itertools.cycle(forms), lines):
            file.write(f"{head}{rng.uniform(1e-3, 1e-2)}{tail}\n")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(lines=1_000_000):
    target = tvm.target.Target("llvm -mcpu=znver3")
    workloads = {tasks.workload_of(record.task) for record in logs.stream(LOG)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "long.log"
        write(path, lines)
        before = peak_megabytes()
        start = time.monotonic()
        found = read_candidates(path, target, workloads)
        seconds = time.monotonic() - start
        size = path.stat().st_size / 2**20
    print(this_machine())
    print(f"{lines:,} lines ({size:.0f} MB) for {len(found)} workloads in {seconds:.1f} s")
    print(f"peak memory grew by {peak_megabytes() - before:.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
