"""Checks of the drop-in tuners' arguments."""

import logging
from collections.abc import Mapping
from numbers import Real
from typing import Any

import tvm

from ..backends.relay.stock.errors import parsed_target
from ..core import arguments
from ..core.errors import TunerError


def at_least(name: str, value: Any, least: int) -> None:
    """Stock scripts write counts such as 1e6."""
    if not isinstance(value, Real) or not float(value) >= least:
        raise arguments.wrong(name, value, f"a count of {least} or more")


def inputs(input_shapes: Any, dtype: Any) -> None:
    wanted = "a dict like {'data': (1, 3, 224, 224)}"
    arguments.instance("input_shapes", input_shapes, Mapping, wanted)
    arguments.by_name("input_shapes", input_shapes, wanted)
    try:
        tvm.DataType(arguments.text("dtype", dtype))
    except (ValueError, tvm.TVMError) as error:
        raise arguments.wrong("dtype", dtype, 'a name like "float32"') from error


def log(path: Any, level: Any, name: Any) -> None:
    if path is not None:
        arguments.path("log_file", path)
    known = isinstance(level, str) and isinstance(logging.getLevelName(level), int)
    if not known and not isinstance(level, int):
        raise arguments.wrong("log_level", level, 'a level of logging, such as "INFO"')
    arguments.text("name", name)


def measuring(port: Any, n_parallel: Any, build_func: Any, runner: Any) -> None:
    if port is not None and arguments.count("port", port) > 65535:
        raise arguments.wrong("port", port, "the tracker's port, up to 65535")
    if n_parallel is not None:
        arguments.count("n_parallel", n_parallel)
    if not callable(build_func):
        arguments.one_of("build_func", build_func, ["default", "ndk", "stackvm"])
    if runner is not None and not all(hasattr(runner, name) for name in ("run", "set_task")):
        raise arguments.wrong("runner", runner, "an autotvm Runner")


def with_host(target: Any, target_host: Any) -> Any:
    try:
        return tvm.target.Target.canon_target_and_host(target, target_host)[0]
    except (ValueError, TypeError, AssertionError, tvm.TVMError) as error:
        raise arguments.wrong("target_host", target_host, 'a target like "llvm"') from error


def template_target(target: Any) -> Any:
    parsed = parsed_target("target", target)
    if {"cpu", "cuda"}.isdisjoint(parsed.keys):
        raise TunerError(
            f"apply_graph_best chooses only among TVM's templates for x86, ARM and CUDA, which "
            f"{parsed} does not use; call tune() instead"
        )
    return parsed
