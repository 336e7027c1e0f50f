"""evaltune: tunes an LLM agent against its eval suite, and proves the gain.

Names are imported on first use, so that the command starts fast and production code that only calls
`load` pays for nothing else.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evaltune.version import __version__ as __version__

if TYPE_CHECKING:
    from evaltune.errors import EvaltuneError as EvaltuneError
    from evaltune.errors import InputError as InputError
    from evaltune.run.api import compare as compare
    from evaltune.run.api import evaluate as evaluate
    from evaltune.run.api import optimize as optimize
    from evaltune.run.load import load as load
    from evaltune.user_code.standalone.config import Config as Config
    from evaltune.user_code.standalone.grading import GraderContext as GraderContext
    from evaltune.user_code.standalone.grading import GraderResult as GraderResult
    from evaltune.workflows.apply import apply as apply
    from evaltune.workflows.calibrate import calibrate as calibrate
    from evaltune.workflows.canary import canary as canary
    from evaltune.workflows.init import init as init
    from evaltune.workflows.panel import panel as panel
    from evaltune.workflows.plan import plan as plan
    from evaltune.workflows.sweep import sweep as sweep

_HOMES = {
    "optimize": "run.api",
    "evaluate": "run.api",
    "compare": "run.api",
    "init": "workflows.init",
    "load": "run.load",
    "plan": "workflows.plan",
    "sweep": "workflows.sweep",
    "apply": "workflows.apply",
    "canary": "workflows.canary",
    "calibrate": "workflows.calibrate",
    "panel": "workflows.panel",
    "build_report": "workflows.reports",
    "Config": "user_code.standalone.config",
    "GraderContext": "user_code.standalone.grading",
    "GraderResult": "user_code.standalone.grading",
    "EvaltuneError": "errors",
    "InputError": "errors",
    "RunStoppedError": "errors",
    "JudgeRejectedError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evaltune' has no attribute {name!r}")
    return getattr(import_module(f"evaltune.{_HOMES[name]}"), name)
