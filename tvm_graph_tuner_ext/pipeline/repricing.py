"""A plan with the same choices, at prices that were measured since it was solved."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..backends.backend import load_backend
from ..codegen.objects import linker_name
from ..kernels.spec import Candidate, Kernel
from ..planning.network import Network
from ..planning.parts import Conversion, Layer
from ..planning.problem import chosen_groups
from ..search.pricing import Pricer
from .plan import Plan


def as_searched(
    plan: Plan, found: Plan, candidates: Mapping[int, Sequence[Candidate]], pricer: Pricer
) -> Plan:
    """At the prices from which a search has `found` another plan."""
    layers = []
    pace = found.default_seconds / plan.default_seconds if plan.default_seconds else 1.0
    for i, (layer, other) in enumerate(zip(plan.layers, found.layers)):
        kernel = layer.kernel
        if kernel:
            kernel = next((c for c in candidates.get(i, ()) if c.config == kernel.config), kernel)
        seconds = other.seconds if other.layout == layer.layout else pace * layer.seconds
        layers.append(replace(layer, kernel=kernel, fastest=kernel, seconds=seconds))
    prices = pricer.prices(plan.transforms)
    conversions = [replace(c, **prices[c.transform]._asdict()) for c in plan.conversions]
    return _with_prices(plan, layers, conversions)


def as_traced(plan: Plan, net: Network, calls: Mapping[str, float]) -> Plan:
    """At the times of a run of its library, which `calls` has as a ModelRun does.

    Layers that call one function share its time equally. The rest of the run is divided among the
    other ops and the transforms, in proportion to their old prices.
    """
    info = plan.target_here()
    symbols = {}
    for i, group in chosen_groups(net, plan.choice).items():
        kernel = plan.layers[i].kernel
        assert kernel is not None
        if (
            name := linker_name(load_backend(), [Kernel(group.task, kernel.config)], info)
        ) in calls:
            symbols[i] = name
    counts = Counter(symbols.values())
    others = [x.kernel for i, x in enumerate(plan.layers) if x.kernel and i not in symbols]
    old = plan.default_seconds + sum(kernel.seconds for kernel in others)
    old += sum(c.seconds for c in plan.conversions if c.source != "given")
    scale = (calls[""] - sum(calls[name] for name in counts)) / old if old else 1.0

    layers = []
    for i, layer in enumerate(plan.layers):
        layer = replace(layer, seconds=scale * layer.seconds)
        if i in symbols:
            layer = _with_kernel_price(layer, calls[symbols[i]] / counts[symbols[i]], "measured")
        elif layer.kernel:
            layer = _with_kernel_price(layer, scale * layer.kernel.seconds, "predicted")
        layers.append(layer)
    conversions = [
        c if c.source == "given" else replace(c, seconds=scale * c.seconds, source="predicted")
        for c in plan.conversions
    ]
    return _with_prices(plan, layers, conversions)


def _with_kernel_price(layer: Layer, seconds: float, source: str) -> Layer:
    """Its fastest kernel keeps its lead."""
    assert layer.kernel is not None
    kernel = Candidate(layer.kernel.config, seconds, source)
    fastest = kernel
    if layer.fastest and layer.fastest.seconds < layer.kernel.seconds:
        lead = layer.fastest.seconds / layer.kernel.seconds
        fastest = replace(layer.fastest, seconds=lead * seconds)
    return replace(layer, kernel=kernel, fastest=fastest)


def _with_prices(plan: Plan, layers: Sequence[Layer], conversions: Sequence[Conversion]) -> Plan:
    """The solver's bound keeps its share of the cost."""
    share = plan.lower_bound / plan.cost if plan.cost else 1.0
    plan = replace(plan, layers=tuple(layers), conversions=tuple(conversions))
    cost = plan.kernel_seconds + plan.transform_seconds + plan.default_seconds
    return replace(plan, cost=cost, lower_bound=share * cost)
