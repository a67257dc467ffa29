"""Times `millpond ps` with many processes, some of them stopped. The target is under 1 second.

Run it as: millpond run --emulate 16GiB -- python3 bench/time_process_list.py PATH_OF_MILLPOND
"""

import json
import os
import signal
import subprocess
import sys
import time

import millpond

PROCESS_COUNT = 64
STOPPED_COUNT = 8
RUN_COUNT = 5


def start_process() -> int:
    ready_reader, ready_writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            millpond.default_pool(0).allocate(1 << 20)
            os.close(ready_writer)
            signal.pause()
        finally:
            os._exit(1)
    os.close(ready_writer)
    os.read(ready_reader, 1)
    os.close(ready_reader)
    return pid


def main() -> None:
    pids = [start_process() for _ in range(PROCESS_COUNT)]
    try:
        for pid in pids[:STOPPED_COUNT]:
            os.kill(pid, signal.SIGSTOP)
        for _ in range(RUN_COUNT):
            start = time.monotonic()
            listing = subprocess.check_output([sys.argv[1], "ps", "--json", *map(str, pids)])
            seconds = time.monotonic() - start
            states = [process["state"] for process in json.loads(listing)["processes"]]
            print(
                f"{states.count('running')} running and {states.count('stopped')} stopped "
                f"processes listed in {seconds:.3f} s"
            )
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
