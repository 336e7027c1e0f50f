"""Divides a rate limit among the drivers of a cluster that use one key.

Each driver reports to one named actor, and is told its share. The actor belongs to no driver, and ends itself
once it has nothing to remember.
"""

import threading
import time
from collections.abc import Mapping
from typing import Any, Literal

# By a hash of the key: what the driver is doing, and the share of the token limit that it used in the last minute.
RateUsage = Mapping[str, tuple[Literal["busy", "idle", "ended"], float]]

# Drivers find each other by these. Change the name if `report` changes.
NAMESPACE, NAME = "evaltune", "rate-shares-1"
# A driver that is silent for this long has been killed, and loses its share.
SILENT_SECONDS = 5.0


def find_registry() -> Any:
    """Starts the actor if there is none. It blocks."""
    import ray

    # Being local, the class travels by value, so the node that runs it needs no evaltune.
    class EvaltuneRateShares:
        def __init__(self) -> None:
            # By key hash and driver: the time of its report, whether it is busy, its share, and its token use.
            self.reports: dict[tuple[str, str], tuple[float, bool, float, float]] = {}
            self.needed_until = time.monotonic() + SILENT_SECONDS
            threading.Thread(target=self._end, args=[ray.get_runtime_context().current_actor], daemon=True).start()

        def report(self, driver: str, usage: Any) -> dict[str, float]:
            now, shares = time.monotonic(), {}
            self.reports = {who: report for who, report in self.reports.items() if now - report[0] < 60}
            for key, (state, used) in usage.items():
                others = [
                    (busy, share, tokens) if now - when < SILENT_SECONDS else (False, 0.0, tokens)
                    for (other_key, other), (when, busy, share, tokens) in self.reports.items()
                    if other_key == key and other != driver
                ]
                rivals = sum(busy for busy, _, _ in others)
                fair = 1 / (1 + rivals) if state == "busy" or (state == "idle" and not rivals) else 0.0
                # A share is handed on only after its holder has been told to give it up, so they never add up to more.
                shares[key] = max(0.0, min(fair, 1 - sum(max(share, tokens) for _, share, tokens in others)))
                self.reports[key, driver] = now, state == "busy", shares[key], used
                self.needed_until = max(self.needed_until, now + (60 if used else SILENT_SECONDS))
            return shares

        def _end(self, actor: Any) -> None:
            while (left := self.needed_until - time.monotonic()) > 0:
                time.sleep(left)
            ray.kill(actor)

    options = {"name": NAME, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True, "num_cpus": 0}
    return ray.remote(enable_task_events=False)(EvaltuneRateShares).options(**options).remote()
