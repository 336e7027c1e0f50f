"""A real MCP server. It speaks over stdio, or with `http PORT` or `sse PORT` over HTTP."""

import os
import sys
import time

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop")


@server.tool()
def price(item: str) -> str:
    """Gives an item's price."""
    if item == "poison":
        os._exit(1)
    if item == "unicorn":
        raise ToolError("not in stock")
    return f"{item} costs {len(item)}"


@server.tool()
async def freeze() -> str:
    """Blocks the whole server."""
    time.sleep(600)
    return ""


@server.tool()
def setting(name: str) -> str:
    """Gives one of the server's variables, backwards."""
    return os.environ.get(name, "tesnu")[::-1]


if __name__ == "__main__":
    with open("starts.log", "a") as log:
        print(os.getpid(), file=log)
    if sys.argv[1:]:
        server.run({"http": "streamable-http", "sse": "sse"}[sys.argv[1]], host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
