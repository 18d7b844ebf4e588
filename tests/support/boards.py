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
PROXY = """
from tvm.rpc.proxy import PopenProxyServerState as Proxy
proxy = Proxy("127.0.0.1", 30190, 30990, tracker_addr=("127.0.0.1", int(input())))
print(proxy.port, flush=True)
input()
"""
BEHIND_PROXY = """
import os
from tvm.rpc.server import PopenRPCServerState as Server
server = Server("127.0.0.1", int(input()), is_proxy=True, key="board")
os.read(0, 1)
"""


def tell(process, port):
    process.stdin.write(b"%d\n" % port)
    process.stdin.flush()


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def two_boards(tmp_path, proxied=False):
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

        first = start(TRACKER)
        proxy = start(PROXY) if proxied else None
        servers = [start(BEHIND_PROXY if proxied else SERVER) for _ in range(2)]
        port = int(first.stdout.readline())
        tracker = Tracker("127.0.0.1", port)
        if proxy:
            tell(proxy, port)
            port = int(proxy.stdout.readline())
        for server in servers:
            tell(server, port)
        wait_until(lambda: tracker.boards().get("board") == 2)
        yield f"{tracker}/board", servers
