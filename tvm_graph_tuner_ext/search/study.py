"""What is known of one task's kernels, and which to time next."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..backends.backend import load_backend
from ..graph.epilogues import Task
from ..graph.sizes import usual
from ..graph.workloads import Weighted
from ..kernels import space
from ..kernels.families import in_float32, is_template, rounds_more, runs_on
from ..kernels.spec import Candidate, Config, Cpu
from ..planning.layout_pairs import LayoutPair

_OPENING = 4  # proposals timed before any other layouts are
_PROPOSALS = 20
_FINALISTS = 3
_RUNNERS_UP = 8
_FINAL_TIMINGS = 3
_CLOSE = 1.15  # a config this near the best may be ahead of it but for noise
_UNLUCKY = 1.6  # a shared host can slow every run of one trial by this much
_DOUBT = 1.03  # a prediction must beat a measurement by this much


def _pair(config: Config) -> LayoutPair:
    return config.in_layout, config.out_layout


@dataclass
class Study:
    task: Task
    cpu: Cpu
    winograd: bool  # whether kernels that round more may be used
    results: dict[Config, list[float]]  # the timer's, so it grows as trials end
    records: Sequence[Candidate]  # from the user's log, fastest first
    pairs: list[LayoutPair] = field(default_factory=list)
    # The results of tasks that differ only in their epilogue.
    siblings: list[dict[Config, list[float]]] = field(default_factory=list)
    ops: list[int] = field(default_factory=list)
    chosen: list[Config] = field(default_factory=list)  # by the latest plan
    # The last timings of a chosen config, over its best.
    fresh: list[float] = field(default_factory=list)
    queued: list[Config] = field(default_factory=list)  # waiting for their first trial

    def measured(self) -> list[Candidate]:
        """The timed configs, fastest first. Noise only adds time, so the best timing counts."""
        return self._best_times(self.results, "measured")

    def logged(self) -> list[Candidate]:
        """The log's configs that may be used, fastest first."""
        return [record for record in self.records if self._allowed(record.config)]

    def borrowed(self) -> list[Candidate]:
        """The siblings' timings of configs that have had no trial here, fastest first."""
        rows = (self._best_times(results, "predicted") for results in self.siblings)
        found = (c for row in rows for c in row if c.config not in self.results)
        return sorted(found, key=lambda candidate: candidate.seconds)

    def _best_times(self, results: dict[Config, list[float]], source: str) -> list[Candidate]:
        timed = [
            Candidate(config, min(times), source)
            for config, times in results.items()
            if self._allowed(config) and max(times) < math.inf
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
        # The best of several timings ranks a config well, but is less than it mostly takes.
        factor = statistics.mean(self.fresh or [1])
        return [replace(c, seconds=c.seconds * factor) for c in measured + logged + predicted]

    def defaults(self) -> list[Candidate]:
        """Our first choice in each pair of layouts, at its predicted time."""
        failed = {config.kernel for config, times in self.results.items() if math.inf in times}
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
        known = self.measured() or self.logged() or self.defaults()
        each = min((c.seconds for c in known), default=usual(self.task.workload.flops) / 5e10)
        return each * len(self.ops)

    def unconfirmed(self) -> list[Config]:
        """The configs that the plan rests on with no measurement."""
        return list(self._untried(self.chosen))

    def next_trial(self) -> Config | None:
        """The config to time next, or None when nothing is left that is likely to help."""
        measured = self.measured()
        focus = _pair(self.chosen[0]) if self.chosen else self.pairs[0]
        own = self._own(measured)
        turn = sum(map(len, self.results.values())) + len(self.queued)
        opening = self._proposals(self.pairs[0])[:_OPENING]
        templates = self._templates(focus)
        # One template early, so that even a short run leaves a log for TVM's own tools.
        first_template = [] if any(is_template(c) for c in self.results) else templates[:1]
        # bfloat16 may be the slower, or be taken back for its error.
        exact = replace(self, cpu=in_float32(self.cpu))._proposals(self.pairs[0])[:1]
        urgent = [*opening, *exact, *self.chosen, *first_template]
        for best in self._own(self.borrowed())[:1]:
            if not own or best.seconds < own[0].seconds / _DOUBT:
                urgent.insert(0, best.config)
        if own:
            urgent += self._moved(own[0].config, [focus])
        if config := self._first(self._untried(urgent)):
            return config

        here = [c for c in measured if _pair(c.config) == focus]
        seen = {_pair(candidate.config) for candidate in own}
        unseen = [pair for pair in self.pairs if pair not in seen]
        near = (
            config
            for candidate in self._own(here)[:2]
            for config in space.neighbours(self.task.workload, candidate.config, self.cpu)
        )
        best_template = next((c.seconds for c in measured if is_template(c.config)), math.inf)
        worthwhile = not own or best_template < _CLOSE * own[0].seconds
        sources: list[Iterator[Config]] = [
            self._untried(self._proposals(focus)),
            self._finalists(measured),
            self._untried(self._moved(own[0].config, unseen) if own else ()),
            self._untried(near),
            self._finalists(measured),
            self._untried(templates[: None if worthwhile else 2]),
        ]
        # The sources take turns, so that a short budget tries some of each.
        start = turn % len(sources)
        return self._first(itertools.chain(*sources[start:], *sources[:start]))

    def _first(self, configs: Iterable[Config]) -> Config | None:
        return next((config for config in configs if config not in self.queued), None)

    def _finalists(self, measured: list[Candidate]) -> Iterator[Config]:
        """Configs to time again, which needs no compiling."""
        wanted = {config: _FINAL_TIMINGS for config in self.chosen if config in self.results}
        for rank, candidate in enumerate(measured[:_RUNNERS_UP]):
            behind = candidate.seconds / measured[0].seconds
            if rank < _FINALISTS and behind < _CLOSE:
                wanted[candidate.config] = _FINAL_TIMINGS
            elif behind < _UNLUCKY:
                wanted.setdefault(candidate.config, 2)
        due = (config for config, count in wanted.items() if len(self.results[config]) < count)
        return iter(sorted(due, key=lambda config: len(self.results[config])))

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
