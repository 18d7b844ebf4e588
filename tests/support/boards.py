"""TVM's own tracker and two servers, on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

from tests.support.profiles import wait_until
from tvm_graph_tuner_ext.measure.tracker import Tracker

TRACKER = """
from tvm.rpc.tracker import PopenTrackerServerState as Tracker
tracker = Tracker("127.0.0.1", 19190, 19990, silent=True)
print(tracker.port, flush=True)
input()
"""
SERVER = """
import os
from tvm.rpc.server import PopenRPCServerState as Server
first = 20000 + os.getpid() % 9000  # two that start together may both bind one port
server = Server("127.0.0.1", first, 30000, tracker_addr=("127.0.0.1", int(input())), key="board")
os.read(0, 1)  # input() would hold a lock that the forked sessions need
"""


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def two_boards(tmp_path):
    """Yields the device's name, and the servers' processes."""
    with ExitStack() as stack:

        def start(script):
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            env = {**os.environ, "TMPDIR": str(tmp_path)}
            command = [sys.executable, "-c", script]
            process = subprocess.Popen(command, **pipes, env=env, start_new_session=True)
            stack.enter_context(process)
            stack.callback(kill, process)
            return process

        first, *servers = map(start, (TRACKER, SERVER, SERVER))
        tracker = Tracker("127.0.0.1", int(first.stdout.readline()))
        for server in servers:
            server.stdin.write(b"%d\n" % tracker.port)
            server.stdin.flush()
        wait_until(lambda: tracker.boards().get("board") == (2, 2))
        yield f"{tracker}/board", servers
