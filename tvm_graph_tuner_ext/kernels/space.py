"""The configs worth trying for a workload, and their order."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

from ..graph.workloads import Workload
from .emit.tensors import as_image
from .families import FAMILIES, checked_provider, config_fault, family_of, is_template, rounds_more
from .provider import Provider
from .spec import Candidate, Config, Cpu
from .templates import TEMPLATES

_HOPELESS = 1.6  # times the best estimate
_REPEAT = 1.08  # the handicap of a config for each one of its kind that is ahead of it


def proposals(workload: Workload, in_layout: str, out_layout: str, cpu: Cpu) -> list[Config]:
    """Valid configs, the most promising first, but led by one that rounds no more than it must."""
    return list(_proposals(tuple(FAMILIES.values()), workload, in_layout, out_layout, cpu))


@lru_cache(maxsize=1 << 14)
def _proposals(
    families: tuple[Provider, ...], workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
) -> list[Config]:
    seconds = _estimates(families, workload, in_layout, out_layout, cpu)
    if any(FAMILIES[config.kernel].keeps_narrow for config in seconds):
        # A narrow weight stays so, unless Winograd's transform of it is the faster.
        kept = (c for c in seconds if FAMILIES[c.kernel].keeps_narrow or rounds_more(c))
        seconds = {config: seconds[config] for config in kept}
    return _ranked(seconds)


def template_proposals(
    workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
) -> list[Config]:
    """Valid configs of TVM's templates, the most promising first."""
    if workload.symbols:
        return []
    seconds = _estimates(TEMPLATES.values(), workload, in_layout, out_layout, cpu)
    return sorted(seconds, key=seconds.__getitem__)


def _estimates(
    providers: Iterable[Provider], workload: Workload, in_layout: str, out_layout: str, cpu: Cpu
) -> dict[Config, float]:
    if workload.fault():
        return {}
    return {
        config: estimate(workload, config, cpu)
        for provider in providers
        for config in provider.proposals(workload, in_layout, out_layout, cpu)
    }


def defaults(workload: Workload, pairs: Iterable[tuple[str, str]], cpu: Cpu) -> list[Candidate]:
    """The first proposal in each pair of layouts, at an estimate of its time."""
    firsts = (config for pair in pairs for config in proposals(workload, *pair, cpu)[:1])
    return [Candidate(config, estimate(workload, config, cpu), "default") for config in firsts]


def _ranked(seconds: dict[Config, float]) -> list[Config]:
    if not seconds:
        return []
    first = min(seconds, key=lambda config: (rounds_more(config), seconds[config]))
    limit = _HOPELESS * min(seconds.values())
    kept = (c for c in varied(seconds) if c.kernel == first.kernel or seconds[c] < limit)
    return [first, *(config for config in kept if config != first)]


def varied(seconds: Mapping[Config, float]) -> list[Config]:
    """The fastest first, but varied near the top, where the prediction may be wrong."""
    ahead: Counter[Hashable] = Counter()
    scores = {}
    for config in sorted(seconds, key=seconds.__getitem__):
        kind = config.kernel, FAMILIES[config.kernel].variety(config)
        scores[config] = seconds[config] * _REPEAT ** math.sqrt(ahead[kind])
        ahead[kind] += 1
    return sorted(scores, key=scores.__getitem__)


@lru_cache(maxsize=1 << 16)
def estimate(workload: Workload, config: Config, cpu: Cpu) -> float:
    """Predicted seconds."""
    return checked_provider(workload, config).estimate(workload, config, cpu)


def neighbours(workload: Workload, config: Config, cpu: Cpu) -> list[Config]:
    """Valid configs that differ in one knob, and in their code, the most promising first."""
    family = family_of(workload, config)
    knobs = dict(config.knobs)
    tunable = family.knobs_of(workload)
    w = as_image(workload)
    found = (
        family.for_cpu(replace(config, knobs=tuple({**knobs, name: near}.items())), cpu)
        for name, value in config.knobs
        if name in tunable
        for near in tunable[name].near(value, cpu)
    )
    distinct = {
        family.effect(w, other): other
        for other in found
        if not family.knob_fault(workload, other) and family.suits(other, cpu)
    }
    distinct.pop(family.effect(w, config), None)
    return sorted(distinct.values(), key=lambda other: estimate(workload, other, cpu))


def relayout(
    workload: Workload, config: Config, in_layout: str, out_layout: str, cpu: Cpu
) -> Config | None:
    """The same schedule of ours between other layouts, if it can run there."""
    moved = replace(config, in_layout=in_layout, out_layout=out_layout)
    return None if config_fault(workload, moved) or is_template(config) else moved
