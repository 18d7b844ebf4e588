"""What is known of one task's kernels, and which to time next."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..backends.backend import load_backend
from ..graph.epilogues import Task
from ..graph.sizes import usual
from ..graph.workloads import Weighted
from ..kernels import space
from ..kernels.families import in_float32, is_template, rounds_more, runs_on
from ..kernels.spec import Candidate, Config, Cpu
from ..measure.store import KernelTiming
from ..planning.layout_pairs import LayoutPair

_PROPOSALS = 20
_FINALISTS = 3
_CLOSE = 1.05  # a config this near the best may be ahead of it but for noise
_NOISE = 0.01  # a trial that gains less has found nothing
_DOUBT = 1.03  # a prediction must beat a measurement by this much


class Standing(NamedTuple):
    """What the timings of one config come to."""

    seconds: float  # inf if it failed
    timings: int

    def after(self, timing: KernelTiming) -> "Standing":
        """Noise only adds to a time that is taken alone, so the best of those counts."""
        seconds = timing.seconds
        if self.timings and math.inf in (self.seconds, seconds):
            seconds = math.inf
        elif self.timings and not timing.in_turns:
            seconds = min(self.seconds, seconds)
        return Standing(seconds, self.timings + 1)


Standings = dict[Config, Standing]  # in the order of their first trials


def _pair(config: Config) -> LayoutPair:
    return config.in_layout, config.out_layout


@dataclass
class Study:
    task: Task
    cpu: Cpu
    winograd: bool  # whether kernels that round more may be used
    results: Standings  # the search's, so it grows as trials end
    records: Sequence[Candidate]  # from the user's log, fastest first
    pairs: list[LayoutPair] = field(default_factory=list)
    # The results of tasks that differ only in their epilogue.
    siblings: list[Standings] = field(default_factory=list)
    ops: list[int] = field(default_factory=list)
    chosen: list[Config] = field(default_factory=list)  # by the latest plan
    running: Config | None = None  # the one in the running Program, which rivals take turns with
    traced: float | None = None  # the task's seconds in one run of that Program

    def measured(self) -> list[Candidate]:
        """The timed configs, fastest first."""
        return self._timed(self.results, "measured")

    def logged(self) -> list[Candidate]:
        """The log's configs that may be used, fastest first."""
        return [record for record in self.records if self._allowed(record.config)]

    def borrowed(self) -> list[Candidate]:
        """The siblings' timings of configs that have had no trial here, fastest first."""
        rows = (self._timed(results, "predicted") for results in self.siblings)
        found = (c for row in rows for c in row if c.config not in self.results)
        return sorted(found, key=lambda candidate: candidate.seconds)

    def _timed(self, results: Standings, source: str) -> list[Candidate]:
        timed = [
            Candidate(config, seconds, source)
            for config, (seconds, _) in results.items()
            if self._allowed(config) and seconds < math.inf
        ]
        return sorted(timed, key=lambda candidate: candidate.seconds)

    def candidates(self) -> list[Candidate]:
        """What was measured, the log's other configs, and the best schedule in other layouts."""
        measured = self.measured()
        records = self.logged()
        if not (measured or records):
            measured = self.borrowed()
        seconds = {candidate.config: candidate.seconds for candidate in measured}
        # The log's times came by another method, perhaps from another machine.
        ratios = [seconds[r.config] / r.seconds for r in records if r.config in seconds]
        scale = statistics.median(ratios) if ratios else 1.0
        logged = [
            Candidate(r.config, r.seconds * scale, "record")
            for r in records
            if r.config not in self.results
        ]
        predicted = []
        for best in self._own(measured)[:1]:
            pace = _DOUBT * best.seconds / self._estimate(best.config)
            for config in self._untried(self._moved(best.config, self.pairs)):
                predicted.append(Candidate(config, pace * self._estimate(config), "predicted"))
        return measured + logged + predicted

    def defaults(self) -> list[Candidate]:
        """Our first choice in each pair of layouts, at its predicted time."""
        failed = {config.kernel for config, x in self.results.items() if x.seconds == math.inf}
        rows = [self._allowed_proposals(pair)[:_PROPOSALS] for pair in self.pairs]
        rows = [[config for config in row if config.kernel not in failed] or row for row in rows]
        seconds = self._estimates(config for row in rows for config in row)
        firsts = (min(self._untried(row), key=seconds.__getitem__, default=None) for row in rows)
        return [Candidate(config, seconds[config], "default") for config in firsts if config]

    def pace(self) -> float | None:
        """How much longer than its estimate the best kernel of ours was measured to take."""
        return next(
            (c.seconds / self._estimate(c.config) for c in self._own(self.measured())), None
        )

    def seconds(self) -> float:
        """The time that the model spends on this task, as far as is known."""
        if self.traced is not None:
            return self.traced
        known = self.measured() or self.logged() or self.defaults()
        each = min((c.seconds for c in known), default=usual(self.task.workload.flops) / 5e10)
        return each * len(self.ops)

    def gains(self) -> list[float]:
        """The share of its time that each trial after the first saved. Noise counts as none."""
        found = []
        best = math.inf
        for config, (seconds, _) in self.results.items():
            if self._allowed(config) and (seconds < best or not is_template(config)):
                gain = 1 - seconds / best if best < math.inf else None
                found += [] if gain is None else [gain if gain > _NOISE else 0.0]
                best = min(best, seconds)
        return found

    def due(self, is_major: bool) -> list[Config]:
        """The trials that a plan should not go without, however little they may gain."""
        wanted = [*self.chosen, *(record.config for record in self.logged()[:2])]
        if self.cpu != in_float32(self.cpu):  # bfloat16 may be the slower, or be taken back
            wanted += replace(self, cpu=in_float32(self.cpu))._proposals(self._focus)[:1]
        if is_major and not self.gains():
            wanted += itertools.islice(self.rivals(), 1)
        if is_major and not any(map(is_template, self.results)):
            wanted += self._templates(self._focus)[:1]
        return list(dict.fromkeys([*self._untried(wanted), *self._finalists()]))

    def _finalists(self) -> list[Config]:
        """Those to time a second time, since the first may have been luck."""
        measured = self.measured()
        if self.running:
            bar = self.results[self.running].seconds * (1 - _NOISE)
        else:
            bar = measured[0].seconds * _CLOSE if measured[1:] else 0.0
        close = (
            c for c in measured[:_FINALISTS] if c.seconds < min(bar, measured[0].seconds * _CLOSE)
        )
        return [c.config for c in close if self.results[c.config].timings < 2]

    def rivals(self) -> Iterator[Config]:
        """The untried configs that may be faster, the likeliest first."""
        focus = self._focus
        measured = self.measured()
        own = self._own(measured)
        seen = {_pair(candidate.config) for candidate in own}
        unseen = [pair for pair in self.pairs if pair not in seen]
        here = (candidate for candidate in own if _pair(candidate.config) == focus)
        near = (
            config
            for best in itertools.islice(here, 1)
            for config in space.neighbours(self.task.workload, best.config, self.cpu)
        )
        proposals = self._proposals(focus)
        sources: list[Iterable[Config]] = [
            [best.config for best in self._own(self.borrowed())[:1]] + proposals,
            near,
            proposals,
            self._moved(own[0].config, [focus, *unseen]) if own else (),
        ]
        if not proposals or any(is_template(candidate.config) for candidate in measured[:1]):
            sources.insert(0, self._templates(focus))
        # The sources take turns, so that a few trials try some of each.
        first = len(self.results) - bool(self.results)
        rest = deque(map(self._untried, sources))
        rest.rotate(-first)
        given = set()
        while rest:
            source = rest.popleft()
            if config := next((config for config in source if config not in given), None):
                given.add(config)
                rest.append(source)
                yield config

    @property
    def _focus(self) -> LayoutPair:
        return _pair(self.chosen[0]) if self.chosen else self.pairs[0]

    def _templates(self, focus: LayoutPair) -> list[Config]:
        """The log's best, then TVM's templates pair by pair, each pair's likeliest first."""
        backend = load_backend()
        workload = self.task.workload
        if not isinstance(workload, Weighted) or workload.symbols or workload.is_narrow:
            return []
        # Templates only know blocked layouts, so a plain one becomes a single block.
        whole = [f"NCHW{channels}c" for channels in (workload.shape[1], workload.channels)]
        pairs = [
            (a if a.endswith("c") else whole[0], b if b.endswith("c") else whole[1])
            if workload.op == "conv2d"
            else (a, b)
            for a, b in [focus, *reversed(self.pairs)]
        ]
        rows = [
            backend.template_proposals(workload, *p, self.cpu)[:6] for p in dict.fromkeys(pairs)
        ]
        proposed = [config for rank in itertools.zip_longest(*rows) for config in rank if config]
        return [record.config for record in self.logged()[:2]] + proposed

    def _proposals(self, pair: LayoutPair) -> list[Config]:
        return space.varied(self._estimates(self._allowed_proposals(pair)[:_PROPOSALS]))

    def _allowed_proposals(self, pair: LayoutPair) -> list[Config]:
        return list(filter(self._allowed, space.proposals(self.task.workload, *pair, self.cpu)))

    def _moved(self, config: Config, pairs: Iterable[LayoutPair]) -> list[Config]:
        moved = (space.relayout(self.task.workload, config, *pair, self.cpu) for pair in pairs)
        seconds = self._estimates(filter(None, moved))
        return sorted(seconds, key=seconds.__getitem__)

    def _untried(self, configs: Iterable[Config]) -> Iterator[Config]:
        return filter(self._allowed, (config for config in configs if config not in self.results))

    def _allowed(self, config: Config) -> bool:
        return (self.winograd or not rounds_more(config)) and runs_on(config, self.cpu)

    def _estimate(self, config: Config) -> float:
        return space.estimate(self.task.workload, config, self.cpu)

    def _estimates(self, configs: Iterable[Config]) -> dict[Config, float]:
        return {config: self._estimate(config) for config in configs}

    @staticmethod
    def _own(candidates: list[Candidate]) -> list[Candidate]:
        return [candidate for candidate in candidates if not is_template(candidate.config)]
