"""DPTuner and PBQPTuner, with the arguments and methods of the stock classes."""

import logging
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tvm import autotvm

from ..backends.relay.logs import Record, Records, stream
from ..backends.relay.read import check_op_names
from ..backends.relay.records import write_records
from ..backends.relay.stock.errors import as_stock_errors
from ..backends.relay.stock.view import compiler_view, with_inputs
from ..backends.toolchain import TargetInfo, load_toolchain
from ..core import arguments
from ..core.errors import TunerError, warn
from ..core.files import PathLike
from ..core.hardware import resolve_threads
from ..graph.ops import CONV, DENSE
from ..graph.roles import OPT_OUT_OP
from ..kernels.spec import Cpu
from ..pipeline.plan import Plan
from ..search.pricing import TransformCost, checked_cost
from ..solvers import SolverError
from . import checks
from .answers import Answers, MeasurePair, as_pair
from .free_layouts import FreeLayouts
from .propagation import PropagatedProblem
from .runners import RunnerTimer
from .transform_costs import TransformCosts
from .tuner_log import TunerLog


class _Solution(NamedTuple):
    plan: Plan
    records: list[Record]
    pairs: list[MeasurePair]


class BaseGraphTuner:
    """Picks a record for each conv, so that kernels and layout transforms together cost least.

    Call `benchmark_layout_transform`, `run`, then `write_opt_sch2record_file`, and build under
    `autotvm.apply_graph_best`. Parameters that `input_shapes` does not name count as weights.
    `max_sch_num` bounds the layout pairs per conv. The tuner looks through `opt_out_ops`.
    On CUDA such a build keeps the layouts as written, so `run` also says what `tune` would gain.
    """

    _info: TargetInfo
    _target: Any
    _log: TunerLog
    _answers: Answers
    _problem: PropagatedProblem

    @as_stock_errors()
    def __init__(
        self,
        graph: Any,
        input_shapes: Mapping[str, Any],
        records: Records,
        target_ops: Collection[Any],
        target: Any,
        max_sch_num: int = 20,
        dtype: str = "float32",
        verbose: bool = True,
        log_file: PathLike | None = "graph_tuner.log",
        log_level: int | str = logging.DEBUG,
        name: str = "graph_tuner",
        opt_out_ops: Collection[Any] = OPT_OUT_OP,
    ) -> None:
        checks.inputs(input_shapes, dtype)
        arguments.records("records", records)
        targets = check_op_names(arguments.op_names("target_ops", target_ops))
        listed = check_op_names(arguments.op_names("opt_out_ops", opt_out_ops))
        checks.at_least("max_sch_num", max_sch_num, 1)
        verbose = verbose is not None and arguments.flag("verbose", verbose)
        checks.log(log_file, log_level, name)
        self._info = load_toolchain().target(target)
        self._target = checks.template_target(target)
        self._log = TunerLog(name, log_file, log_level, verbose)

        mod = with_inputs(graph, input_shapes, dtype)
        weights = {p.name_hint: None for p in mod["main"].params if p.name_hint not in input_shapes}
        view = compiler_view(mod, weights, self._target, listed)
        present = {node.op for node in view.net.graph.nodes} | {s.call.op.name for s in view.sites}
        if present.isdisjoint(targets):
            raise TunerError(f"the graph has none of the target_ops {list(targets)}; name its ops")
        is_gpu = self._info.kind == "cuda"
        # On CUDA a dense asks for its record only once the log has been used up.
        for op in sorted(present.intersection(targets) - ({CONV} if is_gpu else {CONV, DENSE})):
            self._log.log(logging.WARNING, f"{op} keeps TVM's default schedule and its layout.")
        self._free: FreeLayouts | None = None
        if is_gpu:
            records = list(stream(records))  # an iterator could be read only once
            self._free = FreeLayouts(mod, weights, records, self._info, listed)
        self._answers = Answers(view, records, self._target, targets, int(max_sch_num))
        self._problem = PropagatedProblem(view.net, self._answers.candidates, self._answers.twins)
        self._costs: TransformCosts | None = None
        self._result: _Solution | None = None

    @as_stock_errors()
    def benchmark_layout_transform(
        self,
        min_exec_num: int = 100,
        timeout: float = 10,
        use_rpc: bool = False,
        device_key: str | None = None,
        host: str = "127.0.0.1",
        port: int = 9190,
        n_parallel: int = 1,
        build_func: Any = "default",
        layout_records: Records = None,
        target_host: Any = None,
        infer_layout: bool = False,
        runner: Any = None,
        cost_model: TransformCost = None,
        budget: float | None = None,
    ) -> None:
        """Price every transform that the build could run.

        `layout_records` are taken as they are. The rest are inferred from them by size, or
        predicted by `cost_model`, or measured: over RPC, by `runner`, or in a local worker.
        `budget` is the seconds of measuring, spent first on transforms in or near the best plan.
        By default it is unlimited with RPC or a runner, and 20 locally. It is 0 with a model, and
        for a GPU that is not here.
        """
        arguments.flag("use_rpc", use_rpc)
        arguments.flag("infer_layout", infer_layout)
        checks.at_least("min_exec_num", min_exec_num, 1)
        arguments.seconds("timeout", timeout)
        arguments.instance("device_key", device_key, str | None, "the boards' key")
        arguments.instance("host", host, str | None, "the tracker's address")
        checks.measuring(port, n_parallel, build_func, runner)
        arguments.records("layout_records", layout_records)
        checked_cost("cost_model", cost_model)
        if budget is not None:
            arguments.seconds("budget", budget, endless=True)
        target = checks.with_host(self._target, target_host)
        if infer_layout and cost_model is not None:
            raise TunerError("infer_layout and cost_model both price transforms; pass only one")
        if use_rpc and device_key is None:
            raise TunerError("use_rpc needs a device_key; pass the key that the device registered")
        self._log.log(logging.INFO, "Pricing layout transforms.")
        costs = TransformCosts(self._problem, str(self._target), self._info, layout_records)
        if infer_layout:
            costs.infer()
        else:
            boards = None
            if use_rpc and build_func == "default" and target_host is None and host:
                boards = f"{host}:{port}/{device_key}"
                runner = None
            elif use_rpc:  # only autotvm can build in the caller's own way
                settings = dict(n_parallel=n_parallel, number=min_exec_num, repeat=1)
                runner = autotvm.RPCRunner(device_key, host, port, timeout=timeout, **settings)
            timer = RunnerTimer(runner, target, n_parallel, build_func) if runner else None
            costs.measure(cost_model, budget, timer, boards)
        self._costs = costs
        sources = [price.source for price in costs.prices.values()]
        counts = ", ".join(f"{sources.count(source)} {source}" for source in sorted(set(sources)))
        self._log.log(logging.INFO, f"Priced {len(sources)} transforms: {counts or 'none'}.")

    @property
    def layout_transform_perf_records(self) -> dict[tuple, MeasurePair]:
        """(MeasureInput, MeasureResult) by autotvm workload: those given, measured or inferred."""
        return self._costs.records if self._costs else {}

    _layout_transform_perf_records = layout_transform_perf_records  # scripts read this one too

    def run(self, **kwargs: Any) -> None:
        """Choose the records."""
        self._solve("auto")

    @property
    def plan(self) -> Plan:
        """What `run` chose, with its cost and its transforms."""
        return self._solved().plan

    def get_optimal_records(self) -> list[MeasurePair]:
        """A record for each query that the compiler will make, in its order."""
        return list(self._result.pairs) if self._result else []

    @as_stock_errors()
    def write_opt_sch2record_file(self, record_file: PathLike = "graph_opt_schedule.log") -> None:
        """Replace `record_file` with the log for `autotvm.apply_graph_best`."""
        arguments.path("record_file", record_file)
        write_records(record_file, self._solved().records)
        self._log.log(logging.INFO, f"Wrote the chosen records to {record_file}.")

    @as_stock_errors()
    def _solved(self) -> _Solution:
        if self._result is None:
            raise TunerError("the tuner has chosen nothing yet; call run() first")
        return self._result

    @as_stock_errors()
    def _solve(self, method: str, **limits: int) -> None:
        if self._costs is None:
            warn("benchmark_layout_transform() was not called, so transform costs are predicted")
            self.benchmark_layout_transform(budget=0)
        assert self._costs is not None
        prices = self._costs.prices
        info = self._info
        try:
            solved = self._problem.solve(
                {t: p.seconds for t, p in prices.items()}, method, **limits
            )
        except SolverError as error:
            raise TunerError(str(error)) from error
        cpu = Cpu(info.lanes, info.registers, resolve_threads(None))
        plan = Plan.of(self._problem.net, solved, self._answers.candidates, prices, str(info), cpu)
        plan = replace(plan, drop_in=True)
        if self._free:
            plan = plan.noting(self._free.gain_over(plan, self._costs.seconds), *self._costs.notes)
        records = self._answers.records(solved.choice)
        self._result = _Solution(plan, records, list(map(as_pair, records)))
        proof = "optimal" if plan.optimal else f"no plan is below {plan.lower_bound * 1e3:.3f} ms"
        self._log.log(logging.INFO, f"Chose a plan of {plan.cost * 1e3:.3f} ms ({proof}).")
        for note in plan.notes:
            self._log.log(logging.INFO, f"Note: {note}.")


class DPTuner(BaseGraphTuner):
    """The exact tuner: dynamic programming where its tables fit in memory, else integer search."""

    @as_stock_errors()
    def run(self, max_num_states: int | None = None, **kwargs: Any) -> None:
        """With `max_num_states`, use only dynamic programming, and no larger table than that."""
        if max_num_states is None:
            return self._solve("auto")
        checks.at_least("max_num_states", max_num_states, 0)
        if (least := sum(map(len, self._answers.candidates.values()))) > max_num_states:
            raise TunerError(
                f"Too many states: there are {least} candidates, and max_num_states is "
                f"{max_num_states}; raise it or leave it out"
            )
        self._solve("dp", max_states=int(min(max_num_states, sys.maxsize)))


class PBQPTuner(BaseGraphTuner):
    """The heuristic tuner. `plan.optimal` is true only when its answer is proved."""

    def run(self, **kwargs: Any) -> None:
        """Choose the records."""
        self._solve("pbqp")
