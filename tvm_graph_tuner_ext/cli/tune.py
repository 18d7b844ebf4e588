"""tvm-graph-tuner tune."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import TunerError
from .options import JsonOption, KeyOption, QuietOption, TrackerOption, device_name
from .progress import progress_display
from .result import print_result


def tune(
    model: Annotated[str, typer.Argument(help="An ONNX file, or resnet-18 or mobilenet-v2.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the results.")
    ],
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time for measuring; 0 measures nothing.")
    ] = 60,
    records: Annotated[
        list[Path] | None, typer.Option(metavar="LOG", help="An autotvm log; may be repeated.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="A TVM target. Default: the device's CPU.")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(help="Default: TVM_NUM_THREADS, else the big cores.")
    ] = None,
    input_shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=1,3,224,224",
            help="Fix an input's shape, where ? leaves a size open; may be repeated.",
        ),
    ] = None,
    usual: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE=N[,N...]", help="Values to tune an open size for; may be repeated."
        ),
    ] = None,
    cost_model: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder that `profile` wrote.")
    ] = None,
    winograd: Annotated[bool, typer.Option(help="Allow Winograd convolutions.")] = True,
    tracker: TrackerOption = None,
    key: KeyOption = None,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Real inputs to check on; they fix open sizes."),
    ] = None,
    baseline: Annotated[
        str, typer.Option(help="What to time it beside: untuned, or onnxruntime, which is quicker.")
    ] = "untuned",
    precision: Annotated[
        str,
        typer.Option(
            help="float32; bfloat16 wherever that is faster and within tolerance; or float16 for a "
            "GPU's tensor cores."
        ),
    ] = "float32",
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="The largest error allowed, as a share of an output's scale. Default: by number "
            "type, 0.001 for float32 and 0.05 for bfloat16.",
        ),
    ] = None,
    as_json: JsonOption = False,
    quiet: QuietOption = False,
) -> None:
    """Tune a model, and write model.so, plan.json and report.html."""
    from ..cost.model import CostModel
    from ..pipeline import tuning

    device = device_name(tracker, key)
    shapes = dict(map(_parse_shape, input_shape or ()))
    usual_values = dict(map(_parse_usual, usual or ()))
    transform_cost = CostModel.load(cost_model) if cost_model else None
    try:
        with progress_display(quiet) as progress:
            extras: dict[str, Any] = dict(
                threads=threads, winograd=winograd, output=output, progress=progress, device=device
            )
            extras |= dict(input_shapes=shapes, inputs=inputs, baseline=baseline)
            extras |= dict(precision=precision, tolerance=tolerance, usual=usual_values)
            plan = tuning.tune(
                model, None, target, records or None, budget, transform_cost, **extras
            )
    except KeyboardInterrupt:
        print("interrupted; measurements are kept, and the same command resumes", file=sys.stderr)
        raise typer.Exit(130) from None
    print_result(plan, output, as_json)


def _parse_shape(text: str) -> tuple[str, tuple[int | None, ...]]:
    name, _, sizes = text.rpartition("=")
    words = [word.strip() for word in re.split("[,x]", sizes)]
    if not name or not all(re.fullmatch(r"[1-9][0-9]*|\?", word) for word in words):
        raise TunerError(f"cannot read --input-shape {text!r}; write it as NAME=1,3,224,224")
    return name, tuple(None if word == "?" else int(word) for word in words)


def _parse_usual(text: str) -> tuple[str, list[int]]:
    name, _, values = text.rpartition("=")
    if not name or not re.fullmatch(r" *[1-9][0-9]* *(, *[1-9][0-9]* *)*", values):
        raise TunerError(f"cannot read --usual {text!r}; write it as sequence_length=16,128")
    return name, list(map(int, values.split(",")))
