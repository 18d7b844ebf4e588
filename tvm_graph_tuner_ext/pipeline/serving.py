"""Running a tuned model: `gt.load(folder)(name=array, ...)`."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core import arguments
from ..core.errors import TunerError, warn
from ..core.files import PathLike
from ..runtime import model as loader

if TYPE_CHECKING:  # a server seldom needs them, and they take a while to import
    from .executor import ExecutorModel
    from .plan import Plan


class Model(loader.Model):
    """The loader's model, with its plan and this package's errors."""

    error = TunerError

    def __init__(
        self,
        library: loader.Library,
        threads: int | None,
        seed: int | None,
        folder: Path,
        document: Any,
    ) -> None:
        super().__init__(library, threads, seed)
        self._folder = folder
        self._document = document

    @cached_property
    def plan(self) -> "Plan":
        return _plan_of(self._folder, self._document)


def load(
    folder: PathLike, *, threads: int | None = None, seed: int | None = None
) -> "Model | ExecutorModel":
    """The model in a folder that `tune` wrote.

    Args:
        folder: It holds model.so and plan.json. Tuning into it again does not reach the model.
        threads: Those that one call runs on. None is as many as it was tuned for.
        seed: With one, the model's random ops draw the same numbers after each load.
    """
    folder = arguments.path("folder", folder)
    threads = None if threads is None else arguments.count("threads", threads)
    try:
        loader.check_seed(seed)
        model = _open(folder, threads, seed)
    except loader.ModelError as error:
        _refuse_gpu_plan(folder)
        raise TunerError(str(error)) from None
    except OSError as error:
        _refuse_gpu_plan(folder)
        raise TunerError(
            f"cannot load {error.filename or folder}: {error.strerror}; "
            "give a folder that tune wrote"
        ) from error
    if threads is None and model.threads < model.tuned_threads:
        warn(loader.lack_of_cores(model.tuned_threads, model.threads))
    return model


def _refuse_gpu_plan(folder: Path) -> None:
    from ..planning.plan import FOR_GPU
    from .plan import Plan

    try:
        is_for_gpu = Plan.load(folder / "plan.json").is_for_gpu
    except TunerError:  # the caller's own error says more
        return
    if is_for_gpu:
        raise TunerError(f"{folder} holds {FOR_GPU}") from None


def _open(folder: Path, threads: int | None, seed: int | None) -> "Model | ExecutorModel":
    with loader.reading(folder) as files:
        library, document = loader.open_folder(folder, files)
        if not library.needs_tvm:
            return Model(library, threads, seed, folder, document)
        from .executor import ExecutorModel

        return ExecutorModel(library, threads, _plan_of(folder, document))


def _plan_of(folder: Path, document: Any) -> "Plan":
    from ..planning import plan_file
    from .plan import Plan

    if document is None:
        raise TunerError(f"{folder} has no plan.json; give a whole folder that tune wrote")
    return plan_file.parse(document, folder / "plan.json", Plan)
