"""OpenAI's Batch API: a file of requests goes up, and files of replies and errors come down."""

from collections.abc import Mapping
from typing import Any

import orjson

from evaltune.models.calls import EVERY_ENTRY, CallError, Fault
from evaltune.models.clients.batches import BatchingConnection, Entry, Result
from evaltune.models.http_faults import status_error
from evaltune.models.usage import Flavor

_PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses"}
_ENDED = ("completed", "failed", "expired", "cancelled")
_CLOCK_SKEW_SECONDS = 300
# The file holds the cases, and is not needed once the batch has had its day.
_FILE_SECONDS = 3 * 24 * 3600


class OpenAiBatches(BatchingConnection):
    async def _submit(self, entries: list[Entry], name: str) -> str:
        path = _PATHS[entries[0].request["flavor"]]
        lines = (
            orjson.dumps({"custom_id": entry.key, "method": "POST", "url": path, "body": orjson.Fragment(entry.body)})
            for entry in entries
        )
        file = await self._sdk.files.create(
            file=(f"evaltune-{name}.jsonl", b"\n".join(lines) + b"\n"),
            purpose="batch",
            expires_after={"anchor": "created_at", "seconds": _FILE_SECONDS},
        )
        batch = await self._sdk.batches.create(
            input_file_id=file.id, endpoint=path, completion_window="24h", metadata={"evaltune": name}
        )
        return str(batch.id)

    async def _find(self, name: str, calls: int, after: float, but: list[str]) -> str | None:
        # The newest come first.
        async for batch in self._sdk.batches.list(limit=100):
            if (batch.metadata or {}).get("evaltune") == name:
                return str(batch.id)
            if batch.created_at < after - _CLOCK_SKEW_SECONDS:
                break
        return None

    async def _results(self, batch_id: str) -> list[Result] | None:
        batch = await self._sdk.batches.retrieve(batch_id)
        if batch.status not in _ENDED:
            return None
        if batch.status == "failed" and not batch.output_file_id:
            # It was refused as a whole, such as for the account's limit on queued tokens.
            causes = "; ".join(str(error.message) for error in (batch.errors and batch.errors.data) or ())
            return [Result(EVERY_ENTRY, "chat", CallError(Fault.UNAVAILABLE, f"its batch failed: {causes}"))]
        flavor: Flavor = "responses" if batch.endpoint == _PATHS["responses"] else "chat"
        files = [await self._sdk.files.content(file) for file in (batch.output_file_id, batch.error_file_id) if file]
        entries = (orjson.loads(line) for file in files for line in file.content.splitlines() if line)
        return [Result(entry["custom_id"], flavor, _outcome(entry)) for entry in entries]


def _outcome(entry: Mapping[str, Any]) -> bytes | CallError:
    if not (response := entry.get("response")):
        return CallError(Fault.UNAVAILABLE, f"its batch entry was not run: {entry.get('error')}")
    body = orjson.dumps(response.get("body"))
    return body if response["status_code"] == 200 else status_error(response["status_code"], body.decode(), {})
