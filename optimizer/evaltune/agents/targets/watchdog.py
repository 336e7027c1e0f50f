"""A script that outlives a killed worker just long enough to end the commands that it left running.

Each line on stdin is a process group that has started, or one that has ended with a minus in front.
"""

import os
import signal
import sys
from contextlib import suppress

if __name__ == "__main__":
    running: set[int] = set()
    for group in map(int, sys.stdin):
        (running.add if group > 0 else running.discard)(abs(group))
    for group in running:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
