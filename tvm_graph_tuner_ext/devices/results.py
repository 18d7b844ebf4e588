"""Reading what a bundle's runner measured. This needs no TVM."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.errors import TunerError, one_line, warn
from ..core.files import read_document
from ..core.hardware import cpu_name
from ..core.samples import Samples, Setup, Trial

MANIFEST, RESULTS = "manifest.json", "results.jsonl"
FORMAT_VERSION = 1


def read_results(bundle: Path) -> Samples:
    """`bundle` is the folder, or the results.jsonl in it."""
    folder, path = (bundle.parent, bundle) if bundle.is_file() else (bundle, bundle / RESULTS)
    manifest = read_document(folder / MANIFEST, "bundle", FORMAT_VERSION)
    try:
        lines = [line for line in path.read_bytes().splitlines() if line.strip()]
    except OSError as error:
        raise TunerError(
            f"cannot read {path} ({error.strerror}); start ./run in the bundle on the device, "
            f"and copy its {RESULTS} back"
        ) from error
    if lines and not lines[-1].rstrip().endswith(b"}"):  # the runner was killed while writing
        lines.pop()
    if len(lines) < 2:
        raise TunerError(f"{path} holds no timings; start ./run in the bundle on the device")
    try:
        header, *rows = map(json.loads, lines)
        if header["bundle"] != manifest["id"]:
            raise ValueError("they are of different exports")
        samples = Samples(_setup(manifest["setup"], header))
        trials = dict(enumerate(map(Trial.from_json, manifest["kernels"])))
        for row in rows:
            if "failure" in row:
                samples.failures[trials[row["kernel"]]] = str(row["failure"])
            else:
                samples.add(trials[row["kernel"]], row["seconds"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else one_line(error)
        raise TunerError(
            f"{path} is corrupt, or does not go with {MANIFEST} ({cause}); run the bundle again"
        ) from error
    if len(rows) < len(trials):
        warn(f"only {len(rows)} of {len(trials)} kernels were measured; ./run resumes")
    return samples


def _setup(exported: dict[str, Any], header: dict[str, Any]) -> Setup:
    device = {name: header[name] for name in ("arch", "cores", "caches")}
    device["name"] = header.get("name") or cpu_name(header["cpuinfo"])
    setup = Setup.from_json({**exported, "device": device, "threads": header["threads"]})
    # An emulator shows its host's /proc/cpuinfo, or one with no maker.
    if device["arch"].startswith(("aarch64", "arm")) and (
        "implementer" not in device["name"] or "implementer 0x00" in device["name"]
    ):
        warn("the bundle ran under an emulator: its checks hold, but its timings mean nothing")
        return replace(setup, device=replace(setup.device, name="Emulator"))
    return setup
