"""Anthropic's Message Batches."""

from collections.abc import Mapping
from typing import Any

import orjson

from evaltune.models.calls import CallError, Fault
from evaltune.models.clients.batches import BatchingConnection, Entry, Result
from evaltune.models.clients.client import SAMPLING_VERSION
from evaltune.models.http_faults import status_error

# An entry's error has a type, but not the status that it would have come with.
_STATUSES = {"invalid_request_error": 400, "request_too_large": 413}
_CLOCK_SKEW_SECONDS = 300
_BATCHES_SEARCHED = 1000


class AnthropicBatches(BatchingConnection):
    async def _submit(self, entries: list[Entry], name: str) -> str:
        requests = [{"custom_id": entry.key, "params": orjson.loads(entry.body)} for entry in entries]
        samples = any("temperature" in entry.request or "top_p" in entry.request for entry in entries)
        options = {"headers": SAMPLING_VERSION} if samples else {}
        body = await self._sdk.post("/v1/messages/batches", body={"requests": requests}, cast_to=bytes, options=options)
        return str(orjson.loads(body)["id"])

    async def _find(self, name: str, calls: int, after: float, but: list[str]) -> str | None:
        """These batches take no name, so it is the one of that size that was made nearest in time."""
        page = await self._sdk.messages.batches.list(limit=_BATCHES_SEARCHED)
        delays: dict[str, float] = {
            batch.id: batch.created_at.timestamp() - after
            for batch in page.data
            if batch.id not in but and sum(batch.request_counts.to_dict().values()) == calls
        }
        alike = [found for found, delay in delays.items() if delay > -_CLOCK_SKEW_SECONDS]
        return min(alike, key=lambda found: abs(delays[found]), default=None)

    async def _results(self, batch_id: str) -> list[Result] | None:
        batch = await self._sdk.messages.batches.retrieve(batch_id)
        if batch.processing_status != "ended":
            return None
        if batch.archived_at:
            return []
        lines = await self._sdk.get(f"/v1/messages/batches/{batch_id}/results", cast_to=bytes)
        entries = map(orjson.loads, filter(None, lines.splitlines()))
        return [Result(entry["custom_id"], "anthropic", _outcome(entry["result"])) for entry in entries]


def _outcome(result: Mapping[str, Any]) -> bytes | CallError:
    if result["type"] == "succeeded":
        return orjson.dumps(result["message"])
    if result["type"] != "errored":
        return CallError(Fault.UNAVAILABLE, f"its batch entry was {result['type']}")
    status = _STATUSES.get(result["error"]["error"]["type"], 503)
    return status_error(status, orjson.dumps(result["error"]).decode(), {})
