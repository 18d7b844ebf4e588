"""Reading what a bundle's runner measured. This needs no TVM."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..core.errors import TunerError, one_line, warn
from ..core.files import MALFORMED, check_format, corrupt, json_lines, read_typed, warn_of_skipped
from ..core.hardware import Machine, cpu_name
from ..kernels.transforms.trials import ScheduledTransform
from .samples import EMULATOR, Repeats, Samples, Setup

MANIFEST = "manifest.json"
RESULTS = "results.jsonl"
FORMAT_VERSION = 1


class Manifest(msgspec.Struct):
    id: str
    setup: Setup  # less the device and the threads, which the runner finds
    kernels: list[list[Any]]


class _Header(msgspec.Struct):
    format: str
    version: int
    bundle: str
    arch: str
    cores: int
    caches: tuple[int, ...]
    threads: int
    name: str = ""  # of a GPU
    cpuinfo: str = ""


class _Result(msgspec.Struct):
    kernel: int
    seconds: Repeats | None = None
    failure: str | None = None


def read_results(bundle: Path) -> Samples:
    """`bundle` is the folder, or the results.jsonl in it."""
    folder, path = (bundle.parent, bundle) if bundle.is_file() else (bundle, bundle / RESULTS)
    manifest = read_typed(folder / MANIFEST, "bundle", FORMAT_VERSION, Manifest)
    try:
        kernels = list(map(ScheduledTransform.from_json, manifest.kernels))
    except MALFORMED as error:
        raise corrupt(folder / MANIFEST, "bundle", error) from error
    try:
        lines = json_lines(path)
    except OSError as error:
        raise TunerError(
            f"cannot read {path} ({error.strerror}); start ./run in the bundle on the device, "
            f"and copy its {RESULTS} back"
        ) from error
    if len(lines) < 2:
        raise TunerError(f"{path} holds no timings; start ./run in the bundle on the device")
    try:
        header = msgspec.json.decode(lines[0][1], type=_Header)
        if header.bundle != manifest.id:
            raise ValueError("they are of different exports")
        samples = Samples(_setup(manifest.setup, header))
    except MALFORMED as error:
        raise TunerError(
            f"{path} is corrupt, or does not go with {MANIFEST} ({one_line(error)}); "
            "run the bundle again"
        ) from error
    check_format(path, "results", FORMAT_VERSION, header.format, header.version)
    faults: list[tuple[int, BaseException]] = []
    for number, line in lines[1:]:
        try:
            result = msgspec.json.decode(line, type=_Result)
            if not 0 <= result.kernel < len(kernels):
                raise ValueError(f"the bundle has no kernel {result.kernel}")
            if result.failure is None:
                samples.add(kernels[result.kernel], result.seconds or [])
            else:
                samples.failures[kernels[result.kernel]] = result.failure
        except MALFORMED as error:
            faults.append((number, error))
    warn_of_skipped(path, faults)
    # A later run retries a kernel that failed.
    samples.failures = {k: why for k, why in samples.failures.items() if k not in samples.repeats}
    tried = len(samples.repeats) + len(samples.failures) + len(faults)
    if tried < len(kernels):
        warn(f"only {tried} of {len(kernels)} kernels were measured; ./run resumes")
    return samples


def _setup(exported: Setup, header: _Header) -> Setup:
    name = header.name or cpu_name(header.cpuinfo)
    device = Machine(name, header.arch, header.cores, header.caches)
    setup = replace(exported, device=device, threads=header.threads)
    # An emulator shows its host's /proc/cpuinfo, or one with no maker.
    no_maker = "implementer" not in name or "implementer 0x00" in name
    if name == EMULATOR or (device.arch.startswith(("aarch64", "arm")) and no_maker):
        warn("the bundle ran under an emulator: its checks hold, but its timings mean nothing")
        return replace(setup, device=replace(setup.device, name=EMULATOR))
    return setup
