"""The built-in agent's tools: functions, MCP servers and retrieval over local files."""

from evaltune.agents.tools.tool import ToolFailedError
from evaltune.agents.tools.toolbox import Toolbox

__all__ = ["ToolFailedError", "Toolbox"]
