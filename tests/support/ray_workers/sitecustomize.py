"""On the tests' PYTHONPATH, this has the fork server run the workers that a local Ray starts."""

import os
import sys

if "EVALTUNE_TEST_FORK_SERVER" in os.environ and sys.argv[0].endswith("/ray/_private/workers/default_worker.py"):
    client = os.path.join(os.path.dirname(__file__), os.pardir, "fork_client.py")
    os.execv(
        sys.executable, [sys.executable, "-I", "-S", client, os.environ["EVALTUNE_TEST_FORK_SERVER"], "-", *sys.argv]
    )
