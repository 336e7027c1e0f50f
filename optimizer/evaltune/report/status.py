"""Where a command stands at this moment, as one line or as a live panel."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from evaltune import events
from evaltune.errors import counted
from evaltune.gateway.events import CallAttempted, RolloutCompleted
from evaltune.models.calls import Fault
from evaltune.report.wording import dollars

if TYPE_CHECKING:
    from rich.text import Text

_STAGES = {events.BaselineStarted: "baseline", events.GateStarted: "gate, on validation", events.TestStarted: "test"}
_JOBS = {"eval": "scoring", "compare": "comparing"}
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_BAR_WIDTH = 20
_RATE_SECONDS = 10
_NEARLY_SPENT = 0.9


class Status:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._stage = "starting"
        self._losses: list[float] = []
        self._caps: Mapping[str, float] = {}
        self._used = dict.fromkeys(("max_usd", "max_calls", "max_tokens", "max_minutes"), 0.0)
        # (done, of) for the latest batch of each trial under way.
        self._batches: dict[int | None, tuple[int, int]] = {}
        self._workers = self._throttled = self._failed = 0
        self._readings: deque[tuple[float, float]] = deque()

    def update(self, event: events.Event) -> None:
        match event:
            case CallAttempted(bill=bill, outcome=outcome):
                self._workers = event.workers
                self._used["max_calls"] += bill.calls
                self._used["max_usd"] += bill.usd
                self._used["max_tokens"] += bill.tokens
                self._throttled += outcome.fault == Fault.THROTTLED
                self._failed += outcome.fault not in (None, Fault.THROTTLED)
                if self._stage == "starting":
                    self._stage = event.scope.phase
            case RolloutCompleted():
                self._batches[event.scope.trial_id if self._stage != "sweep" else None] = (event.done, event.of)
            case events.RunStarted() | events.JobStarted() | events.SweepStarted():
                self._open(event)
            case events.BaselineCompleted():
                self._losses = [event.loss]
            case events.TrialCompleted() if event.accepted or self._losses[1:]:
                self._losses = [*self._losses[:1], event.best_loss]
            case events.TrialCompleted():
                # The original's loss moves as it answers more cases. An arrow would blame that on the search.
                self._losses = [event.baseline_loss]
            case events.TrialStarted():
                first = self._stage.partition(", trial")[2].strip("s ").partition(" ")[0]
                trials = f"trials {first} to {event.trial_id}" if first else f"trial {event.trial_id}"
                self._enter(f"{event.phase}, {trials}", event)
            case events.ProposeStarted():
                self._enter(f"{event.phase}, proposing", event)
            case events.PhaseStarted():
                self._enter(event.phase, event)
            case _ if stage := _STAGES.get(type(event)):
                self._enter(stage, event)

    @property
    def stage(self) -> str:
        done, of = self._progress()
        return " · ".join([self._stage + f" ({done:,}/{of:,})" * bool(of), *self._lead()])

    def __str__(self) -> str:
        return " · ".join([self._clock(), self.stage, *self._spending(), *self._trouble()])

    def panel(self) -> Iterator["Text"]:
        from rich.text import Text

        spinner = _SPINNER[int(time.monotonic() * 10) % len(_SPINNER)]
        (done, of), spent = self._progress(), self._share_spent()
        head = Text.assemble((f"{spinner} ", "cyan"), (self._stage, "bold"))
        fleet = [f"{self._workers} workers"] * (self._workers > 1)
        pace = " · ".join([f"{done:,}/{of:,}"] * bool(of) + [f"{self._rate():,.0f} calls/s", *fleet])
        budget = _bar(spent, "yellow" if spent >= _NEARLY_SPENT else "green") if self._caps else Text()
        trouble = " · ".join(["", *self._trouble()])
        lines = [
            Text(),
            head + Text(" · ".join(["", self._clock(), *self._lead()]), "dim"),
            Text.assemble("  cases  ", _bar(done / (of or 1), "cyan"), pace, (trouble, "yellow")),
            Text.assemble("  spent  ", budget, " · ".join(self._spending())),
        ]
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
            yield line

    def _open(self, event: events.RunStarted | events.JobStarted | events.SweepStarted) -> None:
        self._caps, spent = event.caps, event.spent or {}
        paid = () if isinstance(event, events.SweepStarted) else event.paid
        self._stage = "starting" if isinstance(event, events.RunStarted) else _JOBS.get(event.job, event.job)
        self._used = {
            "max_usd": spent.get("usd", 0),
            "max_calls": spent.get("calls", 0),
            "max_tokens": sum(sum(row["tokens"].values()) for row in paid),
            "max_minutes": event.minutes,
        }
        self._readings = deque()

    def _enter(self, stage: str, event: events.Event) -> None:
        self._stage, self._batches = stage + " (replaying)" * event.replayed, {}

    def _progress(self) -> tuple[int, int]:
        batches = list(self._batches.copy().values())
        return sum(done for done, _ in batches), sum(of for _, of in batches)

    def _clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"

    def _lead(self) -> list[str]:
        return ["loss " + " → ".join(f"{loss:.3f}" for loss in self._losses)] * bool(self._losses)

    def _spent(self, cap: str) -> float:
        return self._used[cap] + (time.monotonic() - self._started) / 60 * (cap == "max_minutes")

    def _share_spent(self) -> float:
        return max((self._spent(cap) / limit for cap, limit in self._caps.items() if limit), default=0.0)

    def _spending(self) -> list[str]:
        parts = []
        for cap in self._used:
            show, unit = (dollars, "") if cap == "max_usd" else ("{:,.0f}".format, f" {cap[4:]}")
            if cap in self._caps:
                parts.append(f"{show(self._spent(cap))} of {show(self._caps[cap])}{unit}")
            elif cap == "max_calls":
                parts.append(counted(int(self._used[cap]), "call"))
            elif cap == "max_usd" and self._used[cap]:
                parts.append(dollars(self._used[cap]))
        return parts

    def _trouble(self) -> list[str]:
        failed = counted(self._failed, "failed try", "failed tries")
        return [f"{self._throttled:,} throttled"] * bool(self._throttled) + [failed] * bool(self._failed)

    def _rate(self) -> float:
        now, calls, readings = time.monotonic(), self._used["max_calls"], self._readings
        readings.append((now, calls))
        while now - readings[0][0] > _RATE_SECONDS:
            readings.popleft()
        return (calls - readings[0][1]) / max(1.0, now - readings[0][0])


def _bar(share: float, style: str) -> "Text":
    from rich.text import Text

    full = round(_BAR_WIDTH * min(1.0, share))
    return Text.assemble(("━" * full, style), ("─" * (_BAR_WIDTH - full), "dim"), "  ")
