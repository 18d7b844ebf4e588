"""The device that a caller names."""

from typing import Any

from ..backends.toolchain import load_toolchain
from ..core import arguments
from ..core.errors import TunerError
from ..core.hardware import this_machine
from .boards import Boards
from .device import Device, ThisMachine
from .tracker import Tracker


def open_device(name: str | None, target: Any, threads: int | None) -> Device:
    """This machine for None, or the boards at "HOST:PORT/KEY". Use it in a `with`."""
    if name is None:
        return ThisMachine(load_toolchain().target(target), threads)
    wanted = '"HOST:PORT/KEY", an RPC tracker and its boards\' key, or None for this machine'
    address, _, key = arguments.text("device", name, wanted).partition("/")
    if not key:
        raise arguments.wrong("device", name, wanted)
    tracker = Tracker.parse(address)
    tracker.require(key)  # before the slow import of TVM
    boards = Boards(load_toolchain().target(target), threads, tracker, key)
    if target is None and not boards.machine.same_design(this_machine()):
        with boards:  # code for this CPU could crash their servers
            raise TunerError(f"the boards are [{boards.machine}], unlike this CPU; give a target")
    return boards
