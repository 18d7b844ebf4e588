"""plan.json."""

from dataclasses import asdict, fields
from typing import Any

from ..core.configs import Candidate, Config, Cpu
from ..core.errors import TunerError
from ..core.files import PathLike, read_document, write_document
from ..core.layouts import Shape, Transform, block_of
from ..core.workloads import MATRIX, Task
from .plan import Conversion, Layer, Plan, Timing

VERSION = 1


def save(plan: Plan, path: PathLike) -> None:
    body = asdict(plan)
    for layer, row in zip(plan.layers, body["layers"]):
        for name in ("kernel", "fastest"):
            if candidate := getattr(layer, name):
                row[name]["config"] = candidate.config.to_json()
    try:
        write_document(path, "plan", VERSION, body)
    except OSError as error:
        raise TunerError(f"cannot write {path}: {error.strerror}; choose another path") from error


def load(path: PathLike) -> Plan:
    body = read_document(path, "plan", VERSION)
    try:
        plan = Plan(**{f.name: _READERS[f.name](body[f.name]) for f in fields(Plan)})
        ends = [i for layer in plan.layers for i in layer.inputs]
        ends += [i for c in plan.conversions for i in (c.producer or 0, *c.readers)]
        if not all(0 <= i <= len(plan.layers) for i in ends):
            raise ValueError("it refers to a layer that it does not have")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"no field {error}" if isinstance(error, KeyError) else error
        raise TunerError(f"{path} is corrupt ({cause}); make the plan again") from error
    return plan


def _shape(sizes: Any) -> Shape | None:
    return None if sizes is None else tuple(map(int, sizes))


def _layout(name: Any) -> Any:
    if name not in (None, MATRIX):
        block_of(name)  # refuses anything else
    return name


def _candidate(row: Any) -> Candidate | None:
    if row is None:
        return None
    config = Config.from_json(row["config"])
    _layout(config.in_layout), _layout(config.out_layout)
    return Candidate(config, float(row["seconds"]), str(row["source"]))


def _layer(row: dict[str, Any]) -> Layer:
    workload = row["workload"] and Task.from_json({**row["workload"], "epilogue": []}).workload
    head = str(row["op"]), str(row["name"]), tuple(map(int, row["inputs"])), _shape(row["shape"])
    kernels = workload, _candidate(row["kernel"]), _candidate(row["fastest"])
    return Layer(*head, _layout(row["layout"]), bool(row["placed"]), *kernels)


def _conversion(row: dict[str, Any]) -> Conversion:
    price = float(row["seconds"]), str(row["source"])
    return Conversion(Transform(**row["transform"]), *price, row["producer"], tuple(row["readers"]))


def _timing(row: Any) -> Timing | None:
    if row is None:
        return None
    return Timing(
        str(row["machine"]), row["untuned"] and float(row["untuned"]), float(row["tuned"])
    )


_READERS: dict[str, Any] = {
    **dict.fromkeys(["fingerprint", "ir", "target", "method"], str),
    **dict.fromkeys(["cost", "lower_bound"], float),
    **dict.fromkeys(["optimal", "untuned", "drop_in"], bool),
    "cpu": lambda row: Cpu(**{name: int(number) for name, number in row.items()}),
    "opt_out_ops": lambda names: tuple(map(str, names)),
    "inputs": lambda row: {
        name: (_shape(shape), str(dtype)) for name, (shape, dtype) in row.items()
    },
    "layers": lambda rows: list(map(_layer, rows)),
    "conversions": lambda rows: list(map(_conversion, rows)),
    "notes": lambda lines: list(map(str, lines)),
    "timing": _timing,
    "spent": lambda row: {name: float(seconds) for name, seconds in row.items()},
}
