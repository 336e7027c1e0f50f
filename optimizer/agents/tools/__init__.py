"""The built-in agent's tools: functions, MCP servers and retrieval over local files."""

from optimizer.agents.tools.tool import ToolFailedError
from optimizer.agents.tools.toolbox import Toolbox

__all__ = ["ToolFailedError", "Toolbox"]
