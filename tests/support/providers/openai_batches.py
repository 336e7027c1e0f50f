"""OpenAI's files and batches."""

import json
import time

from aiohttp import web

from tests.support.providers.server import ProviderServer


class OpenAiBatchServer(ProviderServer):
    """A batch ends at its first poll unless `held`. `on_submit` may return a response to send instead.

    With a `failure`, a batch is refused as a whole. An entry that the behaviour answers with a 408 has expired.
    """

    def __init__(self, **options):
        routes = [
            web.post("/v1/files", self._upload),
            web.get("/v1/files/{id}/content", self._download),
            web.post("/v1/batches", self._submit),
            web.get("/v1/batches", self._list),
            web.get("/v1/batches/{id}", self._retrieve),
        ]
        super().__init__(routes=routes, **options)
        self.files, self.batches = {}, {}
        self.held, self.on_submit, self.failure = False, None, None

    @property
    def singles(self):
        return [request for request in self.requests if request.path != "/v1/batches"]

    @property
    def usd(self):
        return (super().usd + sum(request.usd for request in self.singles)) / 2

    @property
    def sizes(self):
        return [len(self.files[batch["input_file_id"]]) for batch in self.batches.values()]

    async def _upload(self, http):
        form = await http.post()
        if form["purpose"] != "batch" or not form["file"].filename.endswith(".jsonl"):
            return web.json_response({"error": {"message": "Invalid file format for Batch API."}}, status=400)
        with form["file"].file as lines:
            return web.json_response({"id": self._store([*map(json.loads, lines)]), "object": "file"})

    async def _download(self, http):
        return web.Response(text="".join(json.dumps(line) + "\n" for line in self.files[http.match_info["id"]]))

    async def _submit(self, http):
        asked = await http.json()
        entries, name = self.files[asked["input_file_id"]], f"batch_{len(self.batches)}"
        batch = asked | {"id": name, "object": "batch", "created_at": int(time.time()), "status": "completed"}
        if {entry["url"] for entry in entries} != {asked["endpoint"]} or self.failure:
            cause = self.failure or "The URL provided for this request does not match the batch endpoint."
            batch |= {"status": "failed", "errors": {"data": [{"message": cause}]}}
        else:
            lines = [await self._line(http, entry) for entry in reversed(entries)]
            good = [line for line in lines if (line["response"] or {}).get("status_code") == 200]
            batch["output_file_id"] = self._store(good)
            batch["error_file_id"] = self._store([line for line in lines if line not in good])
        self.batches[name] = batch
        if self.on_submit and (response := await self.on_submit(http)) is not None:
            return response
        return web.json_response(batch | {"status": "validating"})

    async def _line(self, http, entry):
        reply = await self.serve(http, entry["url"], entry["body"])
        if reply.status == 408:
            return {"custom_id": entry["custom_id"], "response": None, "error": {"code": "batch_expired"}}
        response = {"status_code": reply.status, "body": json.loads(reply.text)}
        return {"custom_id": entry["custom_id"], "response": response, "error": None}

    async def _list(self, _):
        return web.json_response({"object": "list", "data": [*reversed(self.batches.values())], "has_more": False})

    async def _retrieve(self, http):
        batch = self.batches[http.match_info["id"]]
        return web.json_response(batch | {"status": "in_progress"} if self.held else batch)

    def _store(self, lines):
        if not lines:
            return None
        self.files[name := f"file-{len(self.files)}"] = lines
        return name
