"""Anthropic's Message Batches on the loopback server."""

import json
from datetime import UTC, datetime

from aiohttp import web

from tests.support.server import Fail, ModelServer, Request, Say, render

EXPIRED = object()
_ERROR_TYPES = {400: "invalid_request_error", 500: "api_error", 529: "overloaded_error"}


class BatchServer(ModelServer):
    """A batch ends at its first poll unless `held`. `on_submit` may return a response to send instead."""

    def __init__(self, handler):
        base = "/v1/messages/batches"
        routes = [
            web.post(base, self._submit),
            web.get(base, self._list),
            web.get(base + "/{id}", self._retrieve),
            web.get(base + "/{id}/results", self._results),
        ]
        super().__init__(handler, routes=routes)
        self.batches, self.entries, self.polls = {}, [], 0
        self.held, self.on_submit = False, None

    async def _submit(self, http):
        lines = []
        for entry in (await http.json())["requests"]:
            request = Request(entry["params"], dict(http.headers), "batch/messages")
            self.entries.append(request)
            lines.append({"custom_id": entry["custom_id"], "result": _result(request, self.handler(request))})
        name = f"msgbatch_{len(self.batches)}"
        self.batches[name] = (datetime.now(UTC).isoformat(), lines[::-1])
        if self.on_submit and (response := await self.on_submit(http)) is not None:
            return response
        return web.json_response(self._describe(name, ended=False))

    async def _list(self, _):
        data = [self._describe(name, ended=False) for name in reversed(self.batches)]
        return web.json_response({"data": data, "has_more": False, "first_id": None, "last_id": None})

    async def _retrieve(self, http):
        self.polls += 1
        if http.match_info["id"] not in self.batches:
            raise web.HTTPNotFound
        return web.json_response(self._describe(http.match_info["id"], ended=not self.held))

    async def _results(self, http):
        lines = self.batches[http.match_info["id"]][1]
        return web.Response(text="".join(json.dumps(line) + "\n" for line in lines))

    def _describe(self, name, *, ended):
        created, lines = self.batches[name]
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        return {
            "id": name,
            "type": "message_batch",
            "created_at": created,
            "expires_at": created,
            "processing_status": "ended" if ended else "in_progress",
            "request_counts": counts | {"succeeded" if ended else "processing": len(lines)},
            "results_url": f"{self.url}/v1/messages/batches/{name}/results" if ended else None,
        }


def _result(request, reply):
    if reply is EXPIRED:
        return {"type": "expired"}
    if isinstance(reply, Fail):
        error = {"type": _ERROR_TYPES[reply.status], "message": reply.message}
        return {"type": "errored", "error": {"type": "error", "error": error}}
    return {"type": "succeeded", "message": render(request, Say(reply) if isinstance(reply, str) else reply)}
