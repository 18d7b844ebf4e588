"""Running a library or a reference in a forked process, which may crash."""

import io
import signal
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import msgpack

from ..backends import libraries
from ..core.errors import TunerError, one_line
from ..core.isolation import compile_apart
from ..measure import models
from ..measure.device import Device
from ..measure.worker import TrialFailed

T = TypeVar("T")


def apart(work: Callable[[], T], seconds: int = 3600) -> T:
    """The result of `work`, in plain data and arrays. However it fails, that is a TrialFailed."""
    with tempfile.TemporaryFile() as channel:

        def answer() -> None:
            signal.alarm(seconds)
            try:
                reply = msgpack.encode((work(), ""), enc_hook=_packed)
            except Exception as error:  # each runtime has its own types
                reply = msgpack.encode((None, one_line(error)))
            channel.write(reply)
            channel.flush()

        try:
            compile_apart(answer)
        except TunerError as error:
            raise TrialFailed("its process crashed or hung") from error
        channel.seek(0)
        result, failure = msgpack.decode(channel.read(), ext_hook=_unpacked)
    if failure:
        raise TrialFailed(failure)
    return result


def _packed(array: Any) -> msgpack.Ext:
    np.save(buffer := io.BytesIO(), array, allow_pickle=False)
    return msgpack.Ext(0, buffer.getvalue())


def _unpacked(_: int, data: memoryview) -> np.ndarray:
    return np.load(io.BytesIO(data), allow_pickle=False)


def outputs_of(
    library: Path, inputs: Mapping[str, np.ndarray], device: Device | None = None
) -> list[np.ndarray]:
    """Run a library on the device's boards if it has any, else here. Raises TrialFailed."""
    if device and device.board:
        return list(models.run_models(device, [library], inputs, 0)[0].outputs)
    return apart(lambda: libraries.start(library, inputs)[1])
