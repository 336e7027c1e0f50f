"""`stop`: ends a run or a sweep as Ctrl-C would, from any machine that can write to its folder."""

import socket
import time

from evaltune.errors import EvaltuneError
from evaltune.storage.locate import Place, locate
from evaltune.storage.status import stored_status, this_user
from evaltune.storage.stop_requests import StopRequests
from evaltune.workflows.runs import RunInfo, run_info

_LOCAL_PAUSE, _REMOTE_PAUSE = 0.2, 1.0


def stop(run: Place, *, output_dir: Place | None = None, wait: bool = True) -> RunInfo:
    """Gives how it stands afterwards. With `wait`, that is once the answers in flight have been kept.

    A sweep's other runs go on. A run that waits for its turn in a sweep stops when that comes.
    """
    found = locate(run, output_dir)
    info, status = run_info(found)
    # As it last reported: a job that seems to have been killed may only be cut off, and come back.
    holder = stored_status(store := found.output.store, found.top)
    if not (holder and holder.process and holder.state == "running" and info.state != "finished"):
        if info.state == "running" and not holder:
            raise EvaltuneError(f"An older evaltune is working in {found.address}. Stop it with Ctrl-C or SIGTERM.")
        return run_info(found, status)[0]
    StopRequests(store, found.top, holder.process).send(info.id, f"{this_user()} on {socket.gethostname()}")
    while wait and info.state == "running":
        time.sleep(_REMOTE_PAUSE if store.is_remote else _LOCAL_PAUSE)
        info, status = run_info(found, status)
        if status.process != holder.process:
            # It has stopped, and was started again at once.
            break
    return info
