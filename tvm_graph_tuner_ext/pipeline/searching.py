"""The stage that builds the predicted plan, searches inside it, and keeps the faster of the two."""

import statistics
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..core.errors import TunerError
from ..core.scratch import blame_scratch
from ..measure import models
from ..measure.device import ThisMachine
from ..measure.rivals import RunningProgram
from ..measure.worker import TrialFailed
from ..planning.parts import SearchResult
from ..search.search import WORTHWHILE
from .choosing import Chooser
from .countdown import compiling_seconds
from .job import BuildJob
from .plan import Plan
from .repricing import as_searched

_RACE_SECONDS = 2.0
_CLEAR = 0.7  # of the rounds; if neither plan wins so many, the race is run once more


def searched(job: BuildJob, chooser: Chooser, predicted: Plan, seconds: float) -> Plan:
    """The plan of the job's library, after at most so many seconds of measuring."""
    is_built = _compiled(job, predicted)
    for_race = min(0.15 * seconds, _RACE_SECONDS)
    with job.spending("measuring"):
        started = time.monotonic()
        program = None
        if is_built and isinstance(job.device, ThisMachine):
            program = RunningProgram(job.device, job.library, job.usual_inputs)
        found, is_done = chooser.improved(predicted, program, seconds - for_race, job.progress)
        result = SearchResult(chooser.search.trials.count, time.monotonic() - started, is_done)
    if not is_built:
        job.compile(found, job.library)
        return replace(found, search=replace(result, gain=None))
    if _choices(found) == _choices(predicted):
        return replace(found, search=result)

    kept = as_searched(predicted, found, chooser.search.candidates(), chooser.pricer)
    if found.cost > (1 - WORTHWHILE / 2) * kept.cost:
        return replace(kept, search=result)
    job.progress("Compiling the plan that the search found", compiling_seconds(job.net) + for_race)
    library = job.scratch / "found.so"
    job.compile(found, library)
    job.progress("Timing it beside the predicted plan", for_race)
    with job.spending("measuring"):
        started = time.monotonic()
        ratios = _race(job, [job.library, library], for_race)
        is_close = ratios and 1 - _CLEAR < np.mean(np.less(ratios, 1)) < _CLEAR
        if is_close and job.spent["measuring"] + 2 * for_race < seconds:
            ratios += _race(job, [job.library, library], for_race)
        ratio = statistics.median(ratios) if ratios else None
        result = replace(result, seconds=result.seconds + time.monotonic() - started)
    # With no race, the new plan serves only if the predicted one is the one that fails.
    is_better = not _runs(job, job.library) if ratio is None else ratio < 1
    if is_better:
        library.replace(job.library)
        return replace(found, search=replace(result, gain=ratio and 1 - ratio))
    library.unlink()
    return replace(kept, search=result)


def _compiled(job: BuildJob, plan: Plan) -> bool:
    """If one of its kernels is at fault, the search will find that out and choose another."""
    try:
        job.compile(plan, job.library)
    except TunerError as error:
        blame_scratch(error)
        return False
    return True


def _runs(job: BuildJob, library: Path) -> bool:
    return bool(_rounds(job, [library], 0.0))


def _choices(plan: Plan) -> list[object]:
    return [(layer.layout, layer.kernel and layer.kernel.config) for layer in plan.layers]


def _rounds(job: BuildJob, libraries: list[Path], seconds: float) -> list[list[list[float]]]:
    """For each set of usual inputs on which all run, each library's seconds in each round."""
    sets = job.usual_inputs
    rows = []
    for inputs in sets:
        try:
            runs = models.run_models(job.device, libraries, inputs, seconds / len(sets))
        except TrialFailed as error:
            blame_scratch(error)
        else:
            rows.append([run.rounds for run in runs])
    return rows


def _race(job: BuildJob, libraries: list[Path], seconds: float) -> list[float]:
    """The second library's time over the first's, in each round. There is none if either fails."""
    rows = _rounds(job, libraries, seconds)
    if not rows:
        return []
    count = min(len(rounds) for row in rows for rounds in row)
    first, second = np.sum([[rounds[:count] for rounds in row] for row in rows], axis=0)
    return list(map(float, second / first))
