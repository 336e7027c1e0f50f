"""Embeddings from an OpenAI-compatible server or from the small local model."""

import base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from evaltune.models import local
from evaltune.models.api import SdkConnection
from evaltune.models.calls import Call, CallError, Fault, WorkerContext
from evaltune.models.catalog import Catalog
from evaltune.models.local_api import LocalApi
from evaltune.models.openai_api import OpenAiApi
from evaltune.spec.schema.model import ModelSpec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Half precision moves the cosine of two unit vectors by less than 0.001, at a tenth of the size of JSON.
_STORED_AS = "<f2"


@dataclass(frozen=True)
class EmbeddingApi(OpenAiApi):
    deterministic = True

    async def open(self, context: WorkerContext) -> SdkConnection:
        chat = await super().open(context)
        return _Connection(chat.sdk, chat.client, "/embeddings", _condense)


@dataclass(frozen=True)
class LocalEmbeddingApi(LocalApi, EmbeddingApi):
    def serve(self, notify: Callable[[str], None]) -> AbstractContextManager[local.LocalServer]:
        return local.serve_embeddings(self.name, notify=notify)


class _Connection(SdkConnection):
    async def send(self, payload: Mapping[str, Any], attempt: int) -> dict[str, Any]:
        value = await super().send(payload, attempt)
        # Stored, it would pair every later text with the wrong vector.
        if value["count"] != len(payload["input"]):
            raise CallError(Fault.FATAL, f"it gave {value['count']} vectors for {len(payload['input'])} texts")
        return value


@dataclass(frozen=True)
class Embedder:
    api: EmbeddingApi
    dimensions: int | None = None

    @classmethod
    def of(cls, spec: ModelSpec, catalog: Catalog, dimensions: int | None = None) -> "Embedder":
        kind = EmbeddingApi
        if spec.provider == "local":
            spec, kind = catalog.located(spec), LocalEmbeddingApi
        # Other models have one size, and refuse to be told it.
        return cls(catalog.api(kind, spec), dimensions if "embedding-3" in spec.name else None)

    def call(self, texts: Sequence[str], *, shared: bool = False) -> Call:
        payload: dict[str, Any] = {"model": self.api.name, "input": list(texts)}
        if self.dimensions:
            payload["dimensions"] = self.dimensions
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
    usage = reply.get("usage") or {}
    return {
        "count": len(rows),
        "vectors": base64.b64encode(packed).decode(),
        "usage": [usage.get("prompt_tokens") or usage.get("total_tokens") or 0, 0, 0, 0],
    }
