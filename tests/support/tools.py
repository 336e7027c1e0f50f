"""Embeddings for the loopback server, and a model that calls tools as a test scripts it."""

import json
import re
import zlib

import yaml
from aiohttp import web

from tests.support.server import Say

DIMENSIONS = 512


class Embeddings:
    """Bags of words, so that texts with the same words are near. Give `route` to `ModelServer`."""

    def __init__(self):
        self.requests = []
        self.status = 200
        self.route = web.post("/{path:.*embeddings}", self._handle)

    @property
    def texts(self):
        return [text for request in self.requests for text in request["input"]]

    async def _handle(self, http):
        body = await http.json()
        self.requests.append(body)
        if self.status != 200:
            return web.json_response({"error": {"message": "no such size"}}, status=self.status)
        data = [{"index": index, "embedding": vector(text)} for index, text in enumerate(body["input"])]
        tokens = sum(len(text) // 4 + 1 for text in body["input"])
        # Only `index` says which text a vector is for.
        return web.json_response({"data": data[::-1], "usage": {"prompt_tokens": tokens}})


def vector(text):
    counts = [0] * DIMENSIONS
    for word in re.findall(r"\w+", text.lower()):
        counts[zlib.crc32(word.encode()) % DIMENSIONS] += 1
    return counts


def offered(request):
    """The tools of a request by name, in the same words for both APIs."""
    tools = [tool.get("function", tool) for tool in request.body.get("tools", [])]
    return {tool["name"]: {"parameters": tool.get("input_schema")} | tool for tool in tools}


def results(request):
    """The text of every tool result in a request."""
    found = []
    for message in request.body["messages"]:
        if message["role"] == "tool":
            found.append(message["content"])
        elif isinstance(message.get("content"), list):
            results = [block["content"] for block in message["content"] if block["type"] == "tool_result"]
            found += ["".join(piece["text"] for piece in result) for result in results]
    return found


def calling(*steps):
    """A model that makes each step's call in turn, and then answers with all the results."""

    def handler(request):
        seen = results(request)
        return Say(tools=(steps[len(seen)],)) if len(seen) < len(steps) else "|".join(seen)

    return handler


def write_agent(folder, url, tools, cases, *, provider="openai", metrics=None, search=None, **top):
    names = {"openai": "gpt-4o-mini", "anthropic": "claude-haiku-4-5"}
    agent = {
        "name": "helper",
        "model": {"provider": provider, "name": names[provider], "endpoint": url, "api_key": "test"},
        "instructions": {"inline": "Help."},
        "tools": tools,
        "test_cases": cases,
        "evaluations": {"metrics": metrics or [{"type": "standard", "metric": "equality"}], "optimizer": search or {}},
    } | top
    (folder / "agent.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(agent)), sort_keys=False))
    return folder / "agent.yaml"
