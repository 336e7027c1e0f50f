"""What a driver can know of the Ray job that it runs in."""

import os

STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
_DEFAULT_STOP_WAIT = "3"
# Ray's job supervisor sets it for the command that it starts, which also inherits the supervisor's `STOP_WAIT`.
_IN_A_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def stop_wait_seconds() -> int | None:
    """How long `ray job stop` waits between SIGTERM and SIGKILL. None outside a job."""
    seconds = os.environ.get(STOP_WAIT, _DEFAULT_STOP_WAIT)
    return int(seconds) if _IN_A_JOB in os.environ and seconds.isdecimal() else None
