"""A tuner's progress messages, which go where the stock arguments say."""

import logging
from contextlib import closing

from ..core.errors import TunerError
from ..core.files import PathLike


class TunerLog:
    """Each tuner has its own handlers, and holds no file open between messages."""

    def __init__(self, name: str, path: PathLike | None, level: int | str, verbose: bool) -> None:
        self._logger = logging.Logger(f"{name}_logger", level)
        self._logger.parent = logging.getLogger(self._logger.name)
        self._logger.propagate = not verbose
        handlers: list[logging.Handler] = [logging.StreamHandler()] if verbose else []
        if path is not None:
            try:
                with closing(logging.FileHandler(path, encoding="utf-8")) as handler:
                    handlers.append(handler)
            except OSError as error:
                cure = "pass another log_file, or None"
                raise TunerError(f"cannot write {path}: {error.strerror}; {cure}") from error
        for handler_ in handlers:
            handler_.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            self._logger.addHandler(handler_)

    def log(self, level: int, message: str) -> None:
        self._logger.log(level, "%s", message)
        for handler in self._logger.handlers:
            handler.close()
