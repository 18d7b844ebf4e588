"""The device that a caller names."""

from typing import Any

from ..backends.toolchain import load_toolchain
from ..core import arguments
from ..core.errors import warn
from ..core.hardware import EMULATOR
from .boards import Boards
from .device import Device, ThisMachine
from .tracker import Tracker


def open_device(name: str | None, target: Any, threads: int | None) -> Device:
    """This machine for None, or the boards at "HOST:PORT/KEY". Use it in a `with`.

    A `target` or `threads` of None is the device's own.
    """
    if name is None:
        device: Device = ThisMachine(load_toolchain().target(target), threads)
    else:
        device = _open_boards(name, target, threads)
    if device.machine.name == EMULATOR:
        warn("the device is an emulator: its checks hold, but its timings mean nothing")
    return device


def _open_boards(name: str, target: Any, threads: int | None) -> Boards:
    wanted = '"HOST:PORT/KEY", an RPC tracker and its boards\' key, or None for this machine'
    address, _, key = arguments.text("device", name, wanted).partition("/")
    if not key:
        raise arguments.wrong("device", name, wanted)
    tracker = Tracker.parse(address)
    tracker.require(key)  # before the slow import of TVM
    return Boards(target, threads, tracker, key)
