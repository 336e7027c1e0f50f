"""Runs first in each Python process that a test starts, because it is on the tests' PYTHONPATH."""

import gc
import os
import sys

# Most of these processes do little but import, and the default would spend much of that looking for garbage.
gc.set_threshold(50_000)

# The fork server runs the workers of a local Ray.
if "EVALTUNE_TEST_FORK_SERVER" in os.environ and sys.argv[0].endswith("/ray/_private/workers/default_worker.py"):
    client = os.path.join(os.path.dirname(__file__), os.pardir, "fork_client.py")
    os.execv(
        sys.executable, [sys.executable, "-I", "-S", client, os.environ["EVALTUNE_TEST_FORK_SERVER"], "-", *sys.argv]
    )
