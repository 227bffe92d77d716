"""The entry point of each process that `baton up` or `baton router` starts.

The process reads its settings as one line of JSON on standard input, so that no secret shows in `ps`.
"""

import json
import os
import signal
import socket
import sys
import threading
import time

from baton.launcher.processes import one_line_errors, run_decode, run_prefill, run_router
from common_engine.config import NodeSettings
from router.config import ProcessSlot, RouterSettings

_ORPHAN_GRACE_SECONDS = 3


def _exit_with_launcher() -> None:
    # The pipe closes even if the launcher is killed outright.
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)


def main() -> None:
    role = sys.argv[1]
    launch_spec = json.loads(sys.stdin.readline())
    if launch_spec.get("cpus"):
        # Threads inherit the affinity, so it is set before any starts.
        os.sched_setaffinity(0, launch_spec["cpus"])
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    with one_line_errors():
        if role == "router":
            listener = socket.socket(fileno=launch_spec["listener"])
            # Only the first start waits for every node. After a restart, one of them may be down too.
            is_restart = launch_spec.get("restarted", False)
            expected_nodes = 0 if is_restart else launch_spec["expected_nodes"]
            slot = None
            if "slot" in launch_spec:
                number, socket_folder = launch_spec["slot"]
                slot = ProcessSlot(number, socket_folder, is_restart)
            run_router(RouterSettings(**launch_spec["settings"]), listener, expected_nodes, slot)
        elif role == "prefill":
            run_prefill(NodeSettings(**launch_spec["settings"]))
        else:
            run_decode(NodeSettings(**launch_spec["settings"]))


if __name__ == "__main__":
    main()
