"""ONNX 1.18's conformance cases for inference ops, each compiled to a library and run.

ONNX_PACKAGE=.venv-relay/lib/python3.X/site-packages/onnx python -m benchmarks.onnx_conformance
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path

from tests.support import onnx_conformance
from tvm_graph_tuner_ext import TunerError
from tvm_graph_tuner_ext.backends.toolchain import load_toolchain
from tvm_graph_tuner_ext.core.isolation import compile_apart


def outcome(path):
    """In a process of its own, so that a crash is counted."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "verdict")
        try:
            compile_apart(lambda: file.write_text("\n".join(onnx_conformance.verdict(path))))
        except TunerError as error:
            return "crash", str(error)
        return file.read_text().split("\n", 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="of the names of the cases to run")
    pattern = parser.parse_args().pattern
    counts = Counter()
    cases = [path for path in onnx_conformance.cases() if re.search(pattern, path.name)]
    onnx_conformance.verdict(onnx_conformance.folder() / "test_relu")  # loads what all of them need
    for path in cases:
        verdict, detail = outcome(path)
        counts[verdict] += 1
        if verdict != "right":
            print(f"{verdict:9}{path.name} {detail}"[:300], flush=True)
    print(f"{load_toolchain().name}: {len(cases)} cases, {dict(counts)}")


if __name__ == "__main__":
    main()
