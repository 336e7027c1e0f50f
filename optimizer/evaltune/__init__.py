"""evaltune: tunes an LLM agent against its eval suite, and proves the gain.

Names are imported on first use, so that the command starts fast and production code that only calls
`load` pays for nothing else. A type checker reads the imports below instead.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from evaltune.version import __version__

__all__ = [  # noqa: RUF022
    "optimize", "evaluate", "compare", "calibrate", "plan", "sweep", "apply", "canary", "panel", "init", "build_report",
    "runs", "watch", "stop", "RunInfo", "StopRequestedError",
    "RunResult", "Evaluation", "Comparison", "Calibration", "Plan", "SweepResult", "Change", "CanaryResult",
    "PanelVerdict", "NewProject", "load", "Config", "RunOptions", "AgentOptions",
    "Proposer", "ProposerModel", "Lead", "Trial", "Patches", "Candidate", "Scored", "Case", "Answer",
    "Metric", "GraderContext", "GraderResult", "ToolInvocation", "events", "Event", "Listener",
    "EvaltuneError", "InputError", "RunStoppedError", "JudgeRejectedError", "ModelCallError", "__version__",
]  # fmt: skip

if TYPE_CHECKING:
    from evaltune import events
    from evaltune.agents.answer import Answer
    from evaltune.errors import EvaltuneError, InputError, JudgeRejectedError, RunStoppedError, StopRequestedError
    from evaltune.events import Event, Listener
    from evaltune.metrics.scored import Scored
    from evaltune.run.api import AgentOptions, compare, evaluate, optimize
    from evaltune.run.compare import Comparison
    from evaltune.run.evaluate import Evaluation
    from evaltune.run.load import load
    from evaltune.run.options import RunOptions
    from evaltune.run.result import RunResult
    from evaltune.search.proposal import Lead, Trial
    from evaltune.search.proposers.custom import ModelCallError, Patches, Proposer, ProposerModel
    from evaltune.spec.candidate import Candidate
    from evaltune.spec.cases import Case
    from evaltune.user_code.standalone.config import Config
    from evaltune.user_code.standalone.grading import GraderContext, GraderResult, Metric, ToolInvocation
    from evaltune.workflows.apply import Change, apply
    from evaltune.workflows.calibrate import Calibration, calibrate
    from evaltune.workflows.canary import CanaryResult, canary
    from evaltune.workflows.init import NewProject, init
    from evaltune.workflows.panel import PanelVerdict, panel
    from evaltune.workflows.plan import Plan, plan
    from evaltune.workflows.reports import build_report
    from evaltune.workflows.runs import RunInfo, runs
    from evaltune.workflows.stop import stop
    from evaltune.workflows.sweep import SweepResult, sweep
    from evaltune.workflows.watch import watch
else:
    _MODULES = {
        "agents.answer": ["Answer"],
        "errors": ["EvaltuneError", "InputError", "JudgeRejectedError", "RunStoppedError", "StopRequestedError"],
        "events": ["events", "Event", "Listener"],
        "metrics.scored": ["Scored"],
        "run.api": ["AgentOptions", "compare", "evaluate", "optimize"],
        "run.compare": ["Comparison"],
        "run.evaluate": ["Evaluation"],
        "run.load": ["load"],
        "run.options": ["RunOptions"],
        "run.result": ["RunResult"],
        "search.proposal": ["Lead", "Trial"],
        "search.proposers.custom": ["ModelCallError", "Patches", "Proposer", "ProposerModel"],
        "spec.candidate": ["Candidate"],
        "spec.cases": ["Case"],
        "user_code.standalone.config": ["Config"],
        "user_code.standalone.grading": ["GraderContext", "GraderResult", "Metric", "ToolInvocation"],
        "workflows.apply": ["Change", "apply"],
        "workflows.calibrate": ["Calibration", "calibrate"],
        "workflows.canary": ["CanaryResult", "canary"],
        "workflows.init": ["NewProject", "init"],
        "workflows.panel": ["PanelVerdict", "panel"],
        "workflows.plan": ["Plan", "plan"],
        "workflows.reports": ["build_report"],
        "workflows.runs": ["RunInfo", "runs"],
        "workflows.stop": ["stop"],
        "workflows.sweep": ["SweepResult", "sweep"],
        "workflows.watch": ["watch"],
    }

    def __getattr__(name: str) -> object:
        for path, names in _MODULES.items():
            if name in names:
                module = import_module(f"evaltune.{path}")
                return module if name == path else getattr(module, name)
        raise AttributeError(f"module 'evaltune' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
