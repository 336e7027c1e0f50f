"""Anthropic's Message Batches, on a worker: submit one, find one again, collect one."""

from collections.abc import Mapping
from typing import Any

import orjson

from evaltune.models.api import SdkConnection
from evaltune.models.calls import BATCHED, Fault
from evaltune.models.http_faults import status_error

# An entry's error has a type, but not the status that it would have come with.
_STATUSES = {"invalid_request_error": 400, "request_too_large": 413}
_CLOCK_SKEW_SECONDS = 300
_BATCHES_SEARCHED = 1000


class BatchingConnection(SdkConnection):
    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        if "model" in payload:
            return await super().send(payload, attempt)
        with self.faults({}):
            if "submit" in payload:
                return await self._submit(payload["submit"])
            if "find" in payload:
                return await self._find(**payload["find"])
            return await self._collect(payload["collect"])

    async def _submit(self, payloads: Mapping[str, Any]) -> dict[str, Any]:
        requests = [{"custom_id": key, "params": params} for key, params in payloads.items()]
        body = await self.client.post(f"{self.path}/batches", body={"requests": requests}, cast_to=bytes)
        return {"id": orjson.loads(body)["id"]}

    async def _find(self, calls: int, after: float, but: list[str]) -> dict[str, Any]:
        page = await self.client.messages.batches.list(limit=_BATCHES_SEARCHED)
        delays = {
            batch.id: batch.created_at.timestamp() - after
            for batch in page.data
            if batch.id not in but and sum(batch.request_counts.to_dict().values()) == calls
        }
        alike = [name for name, delay in delays.items() if delay > -_CLOCK_SKEW_SECONDS]
        return {"id": min(alike, key=lambda name: abs(delays[name]), default=None)}

    async def _collect(self, name: str) -> dict[str, Any]:
        """`results` holds each entry's value, fault and message, once the batch has ended."""
        batches = self.client.messages.batches
        try:
            batch = await batches.retrieve(name)
            if batch.processing_status != "ended":
                return {}
            if batch.archived_at:
                return {"results": {}}
            entries = [entry.to_dict(warnings=False) async for entry in await batches.results(name)]
        except self.sdk.NotFoundError:
            return {"results": {}}
        return {"results": {entry["custom_id"]: self._read(entry["result"]) for entry in entries}}

    def _read(self, result: Mapping[str, Any]) -> list[Any]:
        if result["type"] == "succeeded":
            return [self.condense(result["message"]) | {BATCHED: True}, None, ""]
        # Only an entry that succeeded is billed.
        if result["type"] != "errored":
            return [{}, Fault.UNAVAILABLE.value, f"its batch entry was {result['type']}"]
        status = _STATUSES.get(result["error"]["error"]["type"], 503)
        error = status_error(status, orjson.dumps(result["error"]).decode(), {})
        # Sent again on its own, it will show whether that is the request's fault or the account's.
        fault = Fault.REJECTED if error.fault == Fault.REJECTED else Fault.UNAVAILABLE
        return [{}, fault.value, error.message]
