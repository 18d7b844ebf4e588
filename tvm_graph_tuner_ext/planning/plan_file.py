"""plan.json."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from ..core.errors import TunerError
from ..core.files import checked_document, corrupt, read_document, write_document
from ..graph.layouts import Shape
from ..graph.sizes import parsed, stored
from ..graph.workloads import from_stored, to_stored
from ..kernels.spec import Config
from .checks import check_alone
from .parts import TOLERANCES
from .plan import AnyPlan, PlanRecord

VERSION = 3
_StoredShape = tuple[int | str, ...] | None  # text stands for an open size


def save(plan: PlanRecord, path: Path) -> None:
    body = asdict(plan)
    for row, layer in zip(body["layers"], plan.layers):
        row["workload"] = layer.workload and to_stored(layer.workload)
        row["shape"] = stored(layer.shape)
    body["inputs"] = {name: (stored(shape), dtype) for name, (shape, dtype) in plan.inputs.items()}
    body["usual"] = plan.usual
    for candidate in _candidates(body):
        candidate["config"]["knobs"] = dict(candidate["config"]["knobs"])
    write_document(path, "plan", VERSION, body)


def load(path: Path, form: type[AnyPlan]) -> AnyPlan:
    return _plan_of(read_document(path, "plan", VERSION), path, form)


def parse(document: Any, path: Path, form: type[AnyPlan]) -> AnyPlan:
    """`document` is the JSON of the file at `path`, and is used up."""
    return _plan_of(checked_document(document, path, "plan", VERSION), path, form)


def _plan_of(body: dict[str, Any], path: Path, form: type[AnyPlan]) -> AnyPlan:
    if body["version"] == 1:
        body["revision"] = 1
    try:
        for candidate in _candidates(body):
            candidate["config"] = asdict(Config.from_json(candidate["config"]))
        workloads = [row.pop("workload", None) for row in body["layers"]]
        shapes = [row["shape"] for row in body["layers"]]
        inputs = msgspec.convert(body["inputs"], dict[str, tuple[_StoredShape, str]])
        usual = msgspec.convert(body.get("usual", {}), dict[str, Shape])
        blanks = [row | {"shape": None} for row in body["layers"]]
        plan = msgspec.convert(body | {"inputs": {}, "layers": blanks}, form)
        layers = (
            replace(
                layer,
                shape=parsed(msgspec.convert(shape, _StoredShape), usual),
                workload=None if workload is None else from_stored(workload),
            )
            for layer, shape, workload in zip(plan.layers, shapes, workloads)
        )
        plan = replace(
            plan,
            inputs={name: (parsed(shape, usual), dtype) for name, (shape, dtype) in inputs.items()},
            layers=tuple(layers),
            tolerances={**TOLERANCES, **plan.tolerances},
        )
        check_alone(plan)
        for name, bound in (*plan.tolerances.items(), ("its outputs", plan.tolerance or 0)):
            if not 0 <= bound < math.inf:
                raise ValueError(f"its tolerance for {name} is {bound}")
    except TunerError as error:
        raise TunerError(f"{path} is corrupt: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = ValueError(f"no field {error}") if isinstance(error, KeyError) else error
        raise corrupt(path, "plan", cause) from error
    return plan


def _candidates(body: dict[str, Any]) -> list[dict[str, Any]]:
    """The file has their knobs as an object, and a Config has them as pairs."""
    return [row[name] for row in body["layers"] for name in ("kernel", "fastest") if row[name]]
