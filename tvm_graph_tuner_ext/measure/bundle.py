"""The benchmarking job as a folder for a machine with no compiler, Python or network.

`run` is one static program: the kernels, numpy's checksum of each result, and the sources in
runner/. It writes results.jsonl, which manifest.json explains.
"""

import itertools
import subprocess
import tempfile
import time
import uuid
import zlib
from pathlib import Path

import numpy as np

from ..backends.toolchain import TargetInfo, load_toolchain
from ..core.compilers import find_compiler, find_nvcc
from ..core.errors import TunerError
from ..core.files import replacing, write_document
from ..core.hardware import Machine
from ..graph.layouts import Transform, from_layout, to_layout
from ..kernels.transforms.trials import COLD, LAUNCHED, MEMCPY, ScheduledTransform
from .jobs import Progress
from .results import FORMAT_VERSION, MANIFEST, RESULTS, Manifest
from .samples import setup_of
from .sampling import profile_kernels
from .timing import PERIOD, REPEAT_MS, REPEATS

RUNNER = Path(__file__).parent / "runner"
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2}
_WAYS = {COLD: "kCold", MEMCPY: "kMemcpy", LAUNCHED: "kLaunched"}
_METHOD = f"best of {REPEATS} means over {REPEAT_MS} ms or more of back-to-back runs, caches warm"
_GPU_CLOCK = "CUDA events around a replayed graph; the cold and memcpy rows have L2 cold"
_MOST_KERNELS = 3000  # keeps a bundle small enough to carry


def export_bundle(
    folder: Path,
    info: TargetInfo,
    threads: int | None,
    budget: float,
    limit: int | None,
    report: Progress,
) -> tuple[int, int]:
    """Compile kernels for `budget` seconds, then link them. Returns their count, and the bytes."""
    toolchain = load_toolchain()
    toolchain.tvm_target(info)  # refuses what this TVM cannot compile
    compiler = find_nvcc() if info.kind == "cuda" else find_compiler(info)
    _prepare(folder)
    deadline = time.monotonic() + budget
    bundle_id = uuid.uuid4().hex
    chosen: list[ScheduledTransform] = []
    with tempfile.TemporaryDirectory() as scratch:
        kernels = []
        rows = []
        for trial in itertools.islice(profile_kernels(info, bundled=True), limit or _MOST_KERNELS):
            stem = Path(scratch) / f"k{len(chosen)}"
            path, symbol = toolchain.write_kernel(trial, info, stem)
            kernels.append((path.name, symbol))
            rows.append(_table_row(symbol, trial))
            chosen.append(trial)
            report(f"Compiled {len(chosen)} kernels", deadline - time.monotonic())
            if time.monotonic() >= deadline:
                break
        report("Linking the runner", None)
        table = _table(rows, bundle_id, threads)
        with replacing(folder / "run") as program:
            _link(compiler, info, kernels, table, Path(scratch), program.absolute())
    clock = _GPU_CLOCK if info.kind == "cuda" else "its own thread pool"
    setup = setup_of(Machine("", "", 0), info, 0, f"{_METHOD}, by a bundle's runner with {clock}")
    manifest = Manifest(bundle_id, setup, [kernel.to_json() for kernel in chosen])
    write_document(folder / MANIFEST, "bundle", FORMAT_VERSION, manifest)
    return len(chosen), sum((folder / name).stat().st_size for name in ("run", MANIFEST))


def numbered(transform: Transform) -> tuple[np.ndarray, np.ndarray]:
    """The input that the runner makes, as unsigned integers, and what numpy makes of it."""
    pattern = np.arange(1, PERIOD + 1).astype(f"<u{np.dtype(transform.dtype).itemsize}")
    source = np.resize(pattern, transform.src_shape)
    return source, to_layout(from_layout(source, transform.src), transform.dst)


def _prepare(folder: Path) -> None:
    if (folder / RESULTS).exists():
        raise TunerError(f"{folder} holds results; import them and export to another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise TunerError(f"cannot use {folder} as a folder: {error.strerror}") from error


def _table_row(symbol: str, trial: ScheduledTransform) -> str:
    transform = trial.transform
    dtype = np.dtype(transform.dtype)
    shapes = (transform.src_shape, transform.dst_shape)
    fields = [
        f"(void (*)()){symbol}",
        _DLPACK_CODES[dtype.kind],
        dtype.itemsize,
        *map(len, shapes),
        *(f"{{{', '.join(map(str, shape))}}}" for shape in shapes),
        transform.elements,
        f"{zlib.crc32(numbered(transform)[1].data)}u",
        _WAYS.get(trial.schedule, "kWarm"),
    ]
    return f"  {{{', '.join(map(str, fields))}}},\n"


def _table(rows: list[str], bundle_id: str, threads: int | None) -> str:
    settings = f"{threads or 0}, {len(rows)}, kernels, {PERIOD}, {REPEATS}, {REPEAT_MS / 1000}"
    return (
        f'#include "bundle.h"\nstatic const Kernel kernels[] = {{\n{"".join(rows)}}};\n'
        f'const Bundle bundle = {{"{bundle_id}", {settings}}};\n'
    )


def _link(
    compiler: str,
    info: TargetInfo,
    kernels: list[tuple[str, str]],
    table: str,
    scratch: Path,
    program: Path,
) -> None:
    command = [compiler, "-O2", "-std=c++17", f"-I{RUNNER}", "-o", str(program)]
    if info.kind == "cuda":
        lines = [f'#include "{file}"\n' for file, _ in kernels]
        main = scratch / "table.cu"
        command += [f"-arch={info.arch}", "-ccbin", find_compiler(info), "-Xlinker=-s", "-w"]
        command += ["-Xcompiler=-static-libstdc++,-static-libgcc", str(RUNNER / "gpu.cu")]
    else:
        lines = [f'extern "C" void {symbol}();\n' for _, symbol in kernels]
        main = scratch / "table.cc"
        command += [f"-D{load_toolchain().name.upper()}", "-static", "-s", "-pthread"]
        command += [str(RUNNER / "cpu.cc"), *(file for file, _ in kernels)]
    main.write_text("".join(lines) + table)
    command += [str(RUNNER / "main.cc"), main.name]
    done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in said if "error" in line or "cannot" in line), said[-1])
        raise TunerError(f"{compiler} cannot build the runner: {cause.strip()}")
