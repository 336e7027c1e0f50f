"""What a driver can know of the Ray job that it runs in."""

import os

from evaltune_cluster.private_api import JOB_VARIABLE

STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
_DEFAULT_STOP_WAIT = "3"


def stop_wait_seconds() -> int | None:
    """How long `ray job stop` waits between SIGTERM and SIGKILL. None outside a job."""
    seconds = os.environ.get(STOP_WAIT, _DEFAULT_STOP_WAIT)
    return int(seconds) if JOB_VARIABLE in os.environ and seconds.isdecimal() else None
