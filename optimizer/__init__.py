"""evaltune: tunes an LLM agent against its eval suite, and proves the gain.

Names are imported on first use, so that the command starts fast and production code that only calls
`load` pays for nothing else.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optimizer.agents.user_code.standalone.config import Config as Config
    from optimizer.agents.user_code.standalone.grading import GraderContext as GraderContext
    from optimizer.agents.user_code.standalone.grading import GraderResult as GraderResult
    from optimizer.commands.api import compare as compare
    from optimizer.commands.api import evaluate as evaluate
    from optimizer.commands.api import optimize as optimize
    from optimizer.commands.apply import apply as apply
    from optimizer.commands.calibrate import calibrate as calibrate
    from optimizer.commands.canary import canary as canary
    from optimizer.commands.examples import init as init
    from optimizer.commands.load import load as load
    from optimizer.commands.panel import panel as panel
    from optimizer.commands.plan import plan as plan
    from optimizer.commands.sweep import sweep as sweep
    from optimizer.errors import EvaltuneError as EvaltuneError
    from optimizer.errors import InputError as InputError

__version__ = "0.2.0"

_HOMES = {
    "optimize": "commands.api",
    "evaluate": "commands.api",
    "compare": "commands.api",
    "init": "commands.examples",
    "load": "commands.load",
    "plan": "commands.plan",
    "sweep": "commands.sweep",
    "apply": "commands.apply",
    "canary": "commands.canary",
    "calibrate": "commands.calibrate",
    "panel": "commands.panel",
    "build_report": "commands.reports",
    "Config": "agents.user_code.standalone.config",
    "GraderContext": "agents.user_code.standalone.grading",
    "GraderResult": "agents.user_code.standalone.grading",
    "EvaltuneError": "errors",
    "InputError": "errors",
    "RunStoppedError": "errors",
    "JudgeRejectedError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'optimizer' has no attribute {name!r}")
    return getattr(import_module(f"optimizer.{_HOMES[name]}"), name)
