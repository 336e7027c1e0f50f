"""Embeddings from an OpenAI-compatible server or from the small local model."""

import base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any

import orjson

from evaltune.models import local
from evaltune.models.api import InvalidReplies, unmetered
from evaltune.models.calls import Call, CallError, Connection, Fault, WorkerContext
from evaltune.models.catalog import Catalog
from evaltune.models.chat_api import ChatApi
from evaltune.models.http_faults import sdk_faults
from evaltune.models.local_api import LocalApi
from evaltune.models.usage import metering
from evaltune.spec.schema.model import ModelSpec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Half precision moves the cosine of two unit vectors by less than 0.001, at a tenth of the size of JSON.
_STORED_AS = "<f2"


@dataclass(frozen=True)
class EmbeddingApi(ChatApi):
    deterministic = True
    takes_batches = False

    async def open(self, context: WorkerContext) -> Connection:
        import openai

        from evaltune.models.clients.openai_sdk import sdk_client

        return _Connection(self, openai, sdk_client(self, context))


@dataclass(frozen=True)
class LocalEmbeddingApi(LocalApi, EmbeddingApi):
    def serve(self, notify: Callable[[str], None]) -> AbstractContextManager[local.LocalServer]:
        return local.serve_embeddings(self.name, notify=notify)


@dataclass
class _Connection:
    """Straight on the SDK, which leaves the vectors as bytes until they are packed."""

    api: EmbeddingApi
    module: ModuleType
    sdk: Any
    invalid: InvalidReplies = field(default_factory=InvalidReplies)

    async def aclose(self) -> None:
        await self.sdk.close()

    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        body = {key: payload[key] for key in payload if key != "extra_body"} | dict(self.api.extra_body(payload) or {})
        with sdk_faults(self.module, sent=orjson.dumps(payload).decode()):
            text = await self.sdk.post("/embeddings", body=body, cast_to=bytes, options={"follow_redirects": False})
        try:
            reply = orjson.loads(text)
            value = _condense(reply) | (metering(reply, "embeddings") or unmetered(payload))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self.invalid.error(text) from None
        self.invalid.answered = True
        # Stored, it would pair every later text with the wrong vector.
        if value["count"] != len(payload["input"]):
            raise CallError(Fault.FATAL, f"it gave {value['count']} vectors for {len(payload['input'])} texts")
        return value


@dataclass(frozen=True)
class Embedder:
    api: EmbeddingApi
    dimensions: int | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, spec: ModelSpec, catalog: Catalog, dimensions: int | None = None) -> "Embedder":
        kind = EmbeddingApi
        if spec.provider == "local":
            spec, kind = catalog.located(spec), LocalEmbeddingApi
        # Other models have one size, and refuse to be told it.
        dimensions = dimensions if "embedding-3" in spec.name else None
        return cls(catalog.api(kind, spec), dimensions, catalog.file.without_secrets(spec.extra_body))

    def call(self, texts: Sequence[str], *, shared: bool = False) -> Call:
        payload: dict[str, Any] = {"model": self.api.name, "input": list(texts)}
        if self.dimensions:
            payload["dimensions"] = self.dimensions
        if self.extra_body:
            payload["extra_body"] = self.extra_body
        return Call(self.api, payload, "embedding", shared=shared)


def vectors_of(value: Mapping[str, Any]) -> "NDArray[np.float32]":
    """A reply's vectors, one of unit length in each row."""
    import numpy as np

    flat = np.frombuffer(base64.b64decode(value["vectors"]), _STORED_AS)
    return flat.reshape(value["count"], -1).astype(np.float32)


def _condense(reply: Mapping[str, Any]) -> dict[str, Any]:
    import numpy as np

    entries = sorted(reply["data"], key=lambda entry: entry.get("index", 0))
    rows = np.array([entry["embedding"] for entry in entries], dtype=np.float64)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    packed = (rows / np.where(lengths, lengths, 1)).astype(_STORED_AS).tobytes()
    return {"count": len(rows), "vectors": base64.b64encode(packed).decode()}
