"""One loopback server that speaks the hosted providers' APIs, and refuses what they refuse."""

from tests.support.providers.exchange import Fail, Message, Request, Say, ToolCall
from tests.support.providers.server import KEY, ProviderServer

__all__ = ["KEY", "Fail", "Message", "ProviderServer", "Request", "Say", "ToolCall"]
