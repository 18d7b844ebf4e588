"""Asking TVM's RPC tracker what it holds.

TVM's own client retries a dead address for a minute and waits for ever on a silent one.
"""

import json
import re
import socket
import struct
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from ..core.errors import TunerError, one_line, suggest

_MAGIC = 0x2F271
_SUMMARY = 6
_SECONDS = 3
_INTEGER = struct.Struct("<i")


class Tracker(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(address: str) -> "Tracker":
        try:
            parts = urlsplit(f"//{address}")
            if parts.hostname and parts.port:
                return Tracker(parts.hostname, parts.port)
        except ValueError:
            pass
        raise TunerError(f"{address!r} is not a tracker's address; write HOST:PORT")

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def boards(self) -> dict[str, int]:
        """The keys that the tracker lists boards under, and how many of each are free."""
        try:
            with socket.create_connection(self, _SECONDS) as link, link.makefile("rb") as replies:
                link.sendall(_INTEGER.pack(_MAGIC))
                if replies.read(4) != _INTEGER.pack(_MAGIC):
                    raise ValueError("something else answers there")
                request = json.dumps([_SUMMARY]).encode()
                link.sendall(_INTEGER.pack(len(request)) + request)
                _, summary = json.loads(replies.read(*_INTEGER.unpack(replies.read(4))))
        except (OSError, ValueError, struct.error) as error:
            raise TunerError(
                f"cannot reach an RPC tracker at {self} ({one_line(error)}); check the address, "
                "or start one with python -m tvm.exec.rpc_tracker"
            ) from error
        keys = [key for server in summary["server_info"] for key in _keys_of(server["key"])]
        return {key: summary["queue_info"].get(key, {}).get("free", 0) for key in keys}

    def require(self, key: str) -> None:
        give_up = time.monotonic() + _SECONDS
        while not (known := self.boards()) and time.monotonic() < give_up:
            time.sleep(0.1)  # a script may have started its servers a moment ago
        if key not in known:
            listing = f"its keys are {', '.join(sorted(known))}" if known else "it has no boards"
            cure = suggest(key, known) or "; start tvm.exec.rpc_server on a board with that --key"
            raise TunerError(f"the tracker at {self} has no board {key!r} ({listing}){cure}")


def _keys_of(name: str) -> list[str]:
    """A board calls itself "server:KEY", and a proxy for boards "server:proxy[KEY,KEY]"."""
    proxy = re.fullmatch(r"server:proxy\[(.*)\]", name)
    return proxy[1].split(",") if proxy else [name.partition(":")[2]]
