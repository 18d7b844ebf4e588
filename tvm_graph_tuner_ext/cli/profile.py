"""`tvm-graph-tuner profile`: measure layout transforms, and fit their cost model."""

import json
import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from .options import JsonOption, KeyOption, QuietOption, TrackerOption, device_name
from .progress import Report, progress_display

SOME_KERNELS_FAILED = 3


def profile(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The profile's folder.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="T", help="A TVM target. By default, the device's CPU.")
    ] = None,
    budget: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="Time for measuring, or for --export to compile."),
    ] = 120,
    samples: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop early, at this many kernels.")
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="By default TVM_NUM_THREADS, else the big cores."),
    ] = None,
    tracker: TrackerOption = None,
    key: KeyOption = None,
    export: Annotated[
        Path | None,
        typer.Option(metavar="BUNDLE", help="Compile a folder that measures on another machine."),
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option("--import", metavar="BUNDLE", help="Fit what a bundle measured.")
    ] = None,
    as_json: JsonOption = False,
    quiet: QuietOption = False,
) -> None:
    """Measure layout transforms and fit their cost model. The same command resumes.

    Exit status: 0 done, 1 error, 2 bad usage, 3 fitted but some kernels failed.
    """
    if sum(way is not None for way in (tracker, export, bundle)) > 1:
        raise typer.BadParameter("give only one of --tracker, --export and --import")
    device = device_name(tracker, key)
    if (output is None) == (export is None):
        raise typer.BadParameter("give either -o DIR or --export BUNDLE")
    if bundle and (target or threads or samples):
        raise typer.BadParameter("--target, --threads and --samples belong with --export")
    if not 0 < budget < math.inf:
        raise typer.BadParameter("--budget is a positive number of seconds")

    with progress_display(quiet) as report:
        if export:
            result, lines = _export(export, target, threads, budget, samples, report)
        else:
            from ..search.draft import ProfileDraft

            assert output is not None
            report("Starting", None)
            with (
                _way_to_measure(target, threads, device, bundle) as measure,
                ProfileDraft(output, budget, samples, report) as draft,
            ):
                measure(draft)
                report("Fitting the model", None)
                result, lines = _fit(draft.samples, output)
    print(json.dumps(result) if as_json else "\n".join(lines))
    if result.get("failures"):
        raise typer.Exit(SOME_KERNELS_FAILED)


@contextmanager
def _way_to_measure(
    target: str | None, threads: int | None, name: str | None, bundle: Path | None
) -> Iterator[Callable[[Any], None]]:
    """A function that fills a draft. What can be refused at once is refused here."""
    from ..measure.choice import open_device
    from ..measure.results import read_results
    from ..search.profile import fill_profile

    if bundle:
        samples = read_results(bundle)
        yield lambda draft: draft.adopt(samples)
        return
    with open_device(name, target, threads) as device:
        device.start()
        yield lambda draft: fill_profile(draft, device)


def _export(
    folder: Path,
    target: str | None,
    threads: int | None,
    budget: float,
    limit: int | None,
    report: Report,
) -> tuple[dict[str, Any], list[str]]:
    from ..backends.toolchain import load_toolchain
    from ..measure.bundle import export_bundle

    info = load_toolchain().target(target)
    count, size = export_bundle(folder, info, threads, budget, limit, report)
    result = {"bundle": str(folder), "target": str(info), "kernels": count, "bytes": size}
    return result, [
        f"{folder} holds {count} kernels for {info} ({size / 1e6:.1f} MB).",
        "Copy it to the device, start ./run in it, copy results.jsonl back into it, and then:",
        f"  tvm-graph-tuner profile --import {shlex.quote(str(folder))} -o DIR",
    ]


def _fit(samples: Any, folder: Path) -> tuple[dict[str, Any], list[str]]:
    from ..cost.model import CostModel
    from ..cost.summary import summarise
    from ..report import leave_page

    model = CostModel(samples)
    model.save(folder)
    leave_page(model, folder)
    result, lines = summarise(model)
    return {"profile": str(folder), **result}, [*lines, f"Saved in    {folder}"]
