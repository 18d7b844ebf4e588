"""A plan as plain text: baseline against tuned, then a row per step."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ..core.errors import counted
from ..graph.workloads.base import dimensions
from ..planning.plan import PlanRecord
from ..runtime.model import TimedCall

_SOURCES = {"record": "from the log", "default": "untimed"}


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def price_of(
    plan: PlanRecord, as_time: Callable[[float], str] = milliseconds
) -> Callable[[float], str]:
    """How to show a part of the plan's cost. Estimates are no times, so they become shares."""
    return (lambda seconds: f"{seconds / (plan.cost or 1):.1%}") if plan.is_estimate else as_time


def untuned_time(plan: PlanRecord) -> str:
    """What follows "the untuned model", if that was timed."""
    timing = plan.timing
    if not (timing and timing.untuned):
        return ""
    if not timing.reference:
        return f" ({milliseconds(timing.untuned)})"
    ratio = timing.untuned / timing.reference
    return f" ({milliseconds(timing.untuned)}, {ratio:.3g} times ONNX Runtime's)"


def summary_rows(plan: PlanRecord) -> list[tuple[str, str]]:
    rows = []
    if plan.untuned:
        reason = f", as {plan.fallback}" if plan.fallback else ""
        rows.append(("delivered", f"the UNTUNED model{untuned_time(plan)}{reason}"))
    rows += _size_rows(plan)
    rows += _timing_rows(plan)
    rows += _search_rows(plan)
    rows += [] if plan.untuned else _cost_rows(plan)
    rows += check_rows(plan)
    if plan.spent:
        spent = ", ".join(f"{seconds:.1f} s {what}" for what, seconds in plan.spent.items())
        rows.append(("time spent", spent))
    return rows


def _size_rows(plan: PlanRecord) -> list[tuple[str, str]]:
    if not plan.usual:
        return []
    values = (f"{name}={','.join(map(str, row))}" for name, row in plan.usual.items())
    return [("open sizes", f"tuned for {' '.join(values)}  (--usual sets these)")]


def _timing_rows(plan: PlanRecord) -> list[tuple[str, str]]:
    if not (timing := plan.timing):
        return [("untuned", "not measured"), ("tuned", "not measured")]
    threads = counted(plan.cpu.threads, "thread")
    name, seconds = timing.baseline
    failure = "not run" if timing.reference_name else "not built"
    sizes = "".join(f"; {name}={value}" for name, value in timing.sizes.items())
    rows = [
        ("measured on", f"{timing.machine}; {threads}{sizes}"),
        (name, milliseconds(seconds) if seconds else failure),
    ]
    if timing.tuned is not None and plan.untuned:
        rows.append(("tuned, and rejected", milliseconds(timing.tuned)))
    elif timing.tuned is not None:
        gain = f"  (speed-up {seconds / timing.tuned:.2f}x)" if seconds else ""
        rows.append(("tuned", milliseconds(timing.tuned) + gain))
    return rows


def _search_rows(plan: PlanRecord) -> list[tuple[str, str]]:
    if not (search := plan.search):
        return []
    if search.gain is None:
        gain = "not compared with the predicted plan"
    elif search.gain:
        gain = f"{search.gain:.1%} less time than the predicted plan"
    else:
        gain = "found nothing faster than the predicted plan"
    end = "more were unlikely to gain 1%" if search.is_done else "the budget ended it"
    return [
        ("search", f"{gain}  ({counted(search.trials, 'trial')} in {search.seconds:.1f} s; {end})")
    ]


def _cost_rows(plan: PlanRecord) -> list[tuple[str, str]]:
    price = price_of(plan)
    kernels = [layer.kernel.source for layer in plan.layers if layer.kernel]
    transforms = [conversion.source for conversion in plan.conversions]
    total = f"{price(plan.cost)}  (the sum of those three)"
    rows = [
        ("kernel time", f"{price(plan.kernel_seconds)}  ({_tally(kernels)})"),
        ("transform time", f"{price(plan.transform_seconds)}  ({_tally(transforms)})"),
        ("other ops", default_schedules(plan)),
        (
            "plan cost",
            "not timed; those three are shares of an estimate" if plan.is_estimate else total,
        ),
        ("solver", _verdict(plan)),
    ]
    counts = Counter(x.precision for x in plan.layers if x.kernel and x.is_product)
    if counts.keys() - {"float32"}:
        tally = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        rows.append(("precision", f"{tally}  (convs, products and attention)"))
    return rows


def _verdict(plan: PlanRecord) -> str:
    if not plan.optimal:
        return f"not proved; no plan costs under {price_of(plan)(plan.lower_bound)}"
    prices = "at estimated prices, which promise no speed" if plan.is_estimate else "at its prices"
    return f"proved ({plan.method}) the cheapest of the candidates, {prices}"


def default_schedules(plan: PlanRecord) -> str:
    """The ops that have no kernel: their time, its share, and the largest."""
    if plan.drop_in or plan.is_for_gpu:
        return "not priced"
    left = [layer for layer in plan.layers if layer.seconds]
    if not left or not plan.cost:
        return "none"
    largest = max(left, key=lambda layer: layer.seconds)
    what = f"{largest.op} {dimensions(largest.shape or ())}".rstrip()
    price = price_of(plan)
    share = "" if plan.is_estimate else f"{plan.default_seconds / plan.cost:.1%} of the cost; "
    return (
        f"{price(plan.default_seconds)}  ({len(left)} predicted; {share}"
        f"the largest is {what}, {price(largest.seconds)})"
    )


def check_rows(plan: PlanRecord) -> list[tuple[str, str]]:
    check = plan.check
    if check is None or check.error is None:
        return [("not checked", check.remark if check else "the plan records no check")]
    usual = plan.tolerances.get(check.number_type, 0)
    allowed = f"{check.number_type} allows {usual:g}"
    if check.allowed is not None and check.allowed == plan.tolerance:
        allowed = f"{check.allowed:.2g} is allowed, as asked"
    elif check.allowed is not None:
        bound = f"to {check.allowed:.2g}" if check.allowed > usual else "for its lesser errors"
        allowed += f", WIDENED {bound} by what the reference's own roundings do"
    near_ties = f"; integers that differ at near-ties: {check.tipped}" if check.tipped else ""
    remark = f"; {check.remark}" if check.remark else ""
    inputs = f"{check.inputs} inputs"
    if sets := check.made_up_sets:
        made_up = f"{counted(sets, 'set')} of made-up"
        inputs = f"{inputs} and {made_up} ones" if check.inputs == "given" else f"{made_up} inputs"
    if check.sizes:
        inputs += f", of {check.sizes} sizes"
    rows = [
        ("checked against", f"{check.reference}, on {inputs}{remark}"),
        ("largest error", f"{check.error:.2g} of an output's scale  ({allowed}){near_ties}"),
    ]
    rows += [("never exercised", gap) for gap in check.unexercised]
    if check.apart:
        rows.append(
            ("layer by layer", f"{check.apart} tensors, each from the reference's operands")
        )
    if check.layers:
        steps = counted(check.steps, "step")
        rows.append(("quantized layers", f"{check.layers}, each within {steps} of the reference's"))
    return rows


def check_table(plan: PlanRecord) -> str:
    return "\n".join(_columns(check_rows(plan)))


def summary(plan: PlanRecord) -> str:
    return "\n".join([*_columns(summary_rows(plan)), *(f"note: {note}" for note in plan.notes)])


def describe(plan: PlanRecord) -> str:
    if plan.untuned:  # it has no steps of ours
        return summary(plan)
    price = price_of(plan)
    steps: list[tuple[float, tuple[str, ...]]] = []
    for i, layer in enumerate(plan.layers):
        if kernel := layer.kernel:
            layouts = f"{kernel.config.in_layout} -> {kernel.config.out_layout}"
            row = str(layer.workload), layouts, price(kernel.seconds), kernel.source
            steps.append((i, (*row, layer.precision, str(kernel.config))))
        if layer.seconds:
            what = f"{'after ' if kernel else ''}{layer.op} {dimensions(layer.shape or ())}"
            row = what, layer.layout or "", price(layer.seconds), "predicted"
            steps.append((i, (*row, "", "plain loops" if plan.is_dynamic else "TVM's default")))
    for c in plan.conversions:
        t = c.transform
        place = min(c.readers, default=len(plan.layers)) - 0.5
        what = f"transform {'x'.join(map(str, t.shape))}"
        steps.append((place, (what, f"{t.src} -> {t.dst}", price(c.seconds), c.source, "", "")))
    header = (
        "step",
        "layouts",
        "share" if plan.is_estimate else "time",
        "source",
        "precision",
        "kernel",
    )
    table = _columns([header, *(row for _, row in sorted(steps))]) if steps else []
    return "\n".join([summary(plan), "", *table]).rstrip()


def ops_table(calls: Sequence[TimedCall], plan: PlanRecord) -> str:
    """The kernels of a running model, and their sum against the plan's cost."""
    total = sum(call.seconds for call in calls)
    rows = [("kernel", "input", "output", "time", "share")]
    for name, shapes, seconds in calls:
        ends = [
            "x".join(f"[{n}]" if isinstance(n, str) else str(n) for n in shape) for shape in shapes
        ] or [""]
        rows.append((name, ends[0], ends[-1], milliseconds(seconds), f"{seconds / total:.1%}"))
    rows.append(("sum", "", "", milliseconds(total), ""))
    if not plan.is_estimate:
        rows.append(("planned", "", "", milliseconds(plan.cost), ""))
    return "\n".join(_columns(rows))


def _tally(sources: Iterable[str]) -> str:
    counts = Counter(_SOURCES.get(source, source) for source in sources)
    return ", ".join(f"{count} {source}" for source, count in counts.most_common()) or "none"


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
