"""The page of a profile."""

from ..cost.gpu_figures import gpu_lines
from ..cost.model import CostModel
from ..cost.summary import summarise
from . import plots
from .html import render


def profile_page(model: CostModel, whole_page: bool = True) -> str:
    timings = model.samples.timings()
    setup = model.setup
    accuracy = None
    if held_out := model.held_out:
        ours, stock = zip(*held_out.values())
        predictions = {"this model": ours, "the stock tuner's formula": stock}
        accuracy = plots.predicted_against_measured([timings[t] for t in held_out], predictions)
    return render(
        "profile.html",
        whole_page,
        setup=setup,
        error=model.error,
        result=(result := summarise(model)[0]),
        gpu_lines=gpu_lines(result),
        accuracy=accuracy,
        by_size=plots.bandwidth_by_size(timings, setup.device.caches if setup else ()),
        by_pair=plots.bandwidth_by_pair(timings),
    )
