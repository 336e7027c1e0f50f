"""A provider's batches, on a worker: submit one, find one again, collect one.

The library writes each entry and reads each result, as it does for single calls. The batches themselves go through
the SDK, because the library can neither find one whose submission went unanswered nor batch Chat Completions.
"""

import asyncio
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeGuard

from evaltune.models.calls import BATCHED, CallError, Fault
from evaltune.models.clients.client import Client, Request
from evaltune.models.clients.connection import ChatConnection
from evaltune.models.clients.refusals import adapted, lesson_from, may_teach
from evaltune.models.http_faults import sdk_faults
from evaltune.models.usage import Flavor

# A result is read without its request, which a resumed run no longer has.
_ANY_PAYLOAD = {"messages": [{"role": "user", "content": "-"}], "max_tokens": 1}


class Entry(NamedTuple):
    key: str
    request: Request
    body: bytes


class Result(NamedTuple):
    key: str
    flavor: Flavor
    # The reply, or why there is none. Only an entry that succeeded is billed.
    outcome: bytes | CallError


class BatchingConnection(ChatConnection):
    def __init__(self, client: Client, sdk: Any, module: ModuleType) -> None:
        super().__init__(client)
        self._sdk, self._module = sdk, module

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        if "model" in payload:
            return await super().send(payload, attempt)
        with sdk_faults(self._module):
            if "submit" in payload:
                entries = await self._entries(payload["submit"], payload["refusals"])
                return {"id": await self._submit(entries, payload["name"])}
            if "find" in payload:
                return {"id": await self._find(**payload["find"])}
            try:
                results = await self._results(payload["collect"])
            except self._module.NotFoundError:
                results = []
        if results is None:
            return {}
        refusals = [result.outcome.message for result in results if _may_pass(result.outcome)]
        return {
            "results": {result.key: await self._read(result) for result in results},
            # What all entries are refused for is no case's fault. Later submissions bring it along.
            "refusal": refusals[0] if refusals and len(refusals) == len(results) else None,
        }

    async def _entries(self, payloads: Mapping[str, Request], refusals: list[str]) -> list[Entry]:
        # A batch has one API. If some of its calls need Responses, all use it.
        mixed = len({self.client.options(payload)["flavor"] for payload in payloads.values()}) > 1
        lessons = ({"flavor": "responses"} if mixed else {}) | dict(self.lessons)
        return [await self._entry(key, payload, dict(lessons), refusals) for key, payload in payloads.items()]

    async def _entry(self, key: str, payload: Request, lessons: dict[str, Any], refusals: list[str]) -> Entry:
        await asyncio.sleep(0)
        for message in refusals:
            request = adapted(payload, self.client, lessons)
            lessons |= lesson_from(CallError(Fault.REJECTED, message), request, self.client)
        sent, exchange, _ = await self.exchange(payload, lessons, dry=True)
        assert exchange.request
        return Entry(key, sent, exchange.request)

    async def _read(self, result: Result) -> list[Any]:
        """The entry's value, fault and message."""
        await asyncio.sleep(0)
        if isinstance(error := result.outcome, bytes):
            request = _ANY_PAYLOAD | self.client.options(_ANY_PAYLOAD) | {"flavor": result.flavor}
            try:
                value = await self.read(request, error, None)
            except CallError as unread:
                return [{}, Fault.CUT.value, unread.message]
            return [value | {BATCHED: True}, Fault.ERROR_REPLY.value if value["stop"] == "error" else None, ""]
        # Sent again, it will show whether that is the request's fault, a default's or the account's.
        final = error.fault == Fault.REJECTED and not _may_pass(error)
        return [{}, (Fault.REJECTED if final else Fault.UNAVAILABLE).value, error.message]

    async def _submit(self, entries: list[Entry], name: str) -> str:
        """The provider's id for the batch. `name` is evaltune's own."""
        raise NotImplementedError

    async def _find(self, name: str, calls: int, after: float, but: list[str]) -> str | None:
        raise NotImplementedError

    async def _results(self, batch_id: str) -> list[Result] | None:
        """None until the batch has ended."""
        raise NotImplementedError


def _may_pass(outcome: bytes | CallError) -> TypeGuard[CallError]:
    return isinstance(outcome, CallError) and outcome.fault == Fault.REJECTED and may_teach(outcome.message)
