"""A process that `baton up` starts. Its orders come as one line on standard input, so no secret is in `ps`."""

import json
import os
import signal
import socket
import sys
import threading
import time

from baton.launcher.processes import one_line_errors, run_decode, run_prefill, run_router
from common_engine.config import NodeSettings
from router.config import RouterSettings

_ORPHAN_SECONDS = 3


def _die_with_launcher() -> None:
    # The pipe closes even if the launcher is killed outright.
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def main() -> None:
    role, orders = sys.argv[1], json.loads(sys.stdin.readline())
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    with one_line_errors():
        if role == "router":
            listener = socket.socket(fileno=orders["listener"])
            expected_nodes = 0 if orders.get("restarted") else orders["expected_nodes"]
            run_router(RouterSettings(**orders["settings"]), listener, expected_nodes)
        elif role == "prefill":
            run_prefill(NodeSettings(**orders["settings"]))
        else:
            run_decode(NodeSettings(**orders["settings"]))


if __name__ == "__main__":
    main()
