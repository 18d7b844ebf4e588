"""Timing transforms through an autotvm runner: the user's own, or RPC with a custom build."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import autotvm, relay, topi
from tvm.autotvm.measure import MeasureInput, create_measure_batch

from ..backends.relay.logs import Record
from ..core.errors import one_line
from ..graph.layouts import Transform
from ..measure.tracker import Tracker
from .answers import MeasurePair


def task_of(transform: Transform) -> tuple:
    """The key under which the stock tuner files a transform."""
    tensor = ("TENSOR", transform.src_shape, transform.dtype)
    return ("layout_transform", tensor, transform.src, transform.dst)


class RunnerTimer:
    """Times transforms as a Device does. `pairs` has what the runner said, failures included."""

    def __init__(self, runner: Any, target: Any, n_parallel: int, build_func: Any) -> None:
        self.transform_seconds: dict[Transform, float] = {}
        self.pairs: dict[Transform, MeasurePair] = {}
        self._runner = runner
        self._target = target
        self._batch = None
        self._builder = autotvm.LocalBuilder(
            n_parallel=n_parallel, build_func=build_func, do_fork=n_parallel not in (None, 1)
        )
        if type(runner) is autotvm.RPCRunner and runner.host:  # it would wait for ever
            Tracker(runner.host, runner.port).require(runner.key)

    @property
    def runs_at_once(self) -> int:
        return self._builder.n_parallel if isinstance(self._runner, autotvm.RPCRunner) else 1

    def time_transforms(self, transforms: Sequence[Transform]) -> dict[Transform, str]:
        self._measure_batch(transforms)
        return {
            t: f"the runner could not time {t}: {one_line(Exception(*self.pairs[t][1].costs[-1:]))}"
            for t in transforms
            if t not in self.transform_seconds
        }

    def _measure_batch(self, transforms: Sequence[Transform]) -> None:
        inputs = [self._input(transform) for transform in transforms]
        # TVM's runners start servers or wait for a device in set_task, so once is enough.
        if self._batch and isinstance(self._runner, autotvm.RPCRunner):
            self._runner.task = inputs[0].task
        else:
            option = {"builder": self._builder, "runner": self._runner}
            self._batch = create_measure_batch(inputs[0].task, option)
        assert self._batch is not None
        for transform, given, result in zip(transforms, inputs, self._batch(inputs)):
            self.pairs[transform] = given, result
            if (seconds := Record("", (), None, tuple(result)).seconds) < math.inf:
                self.transform_seconds[transform] = seconds

    def _input(self, transform: Transform) -> MeasureInput:
        # Local, so that it is pickled by value and the builder's process need not import us.
        def as_built(tensor: tuple, src: str, dst: str) -> tuple[Any, list[Any]]:
            source = tvm.te.placeholder(*tensor[1:])
            result = topi.layout_transform(source, src, dst)
            target = tvm.target.Target.current()
            return relay.op.strategy.schedule_injective(None, [result], target), [source, result]

        name, *args = task_of(transform)
        task = autotvm.task.Task(name, tuple(args))
        task.func = as_built
        task.flop = -1
        task.target = self._target
        task.config_space = autotvm.task.ConfigSpace()
        return MeasureInput(self._target, task, autotvm.task.ConfigEntity(0, None, {}, []))
