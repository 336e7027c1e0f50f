"""`provider: local`: a model that evaltune serves itself, one server for all the workers of a machine."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from evaltune.models import local
from evaltune.models.calls import Connection, WorkerContext
from evaltune.models.chat import Prompt
from evaltune.models.schemas import labels_of
from evaltune.models.slow_api import SlowApi
from evaltune.spec.identity import digest
from evaltune.spec.schema.model import ModelSpec


@dataclass(frozen=True)
class LocalApi(SlowApi):
    def encode(self, model: ModelSpec, prompt: Prompt, tuned: Collection[str] = ()) -> dict[str, Any]:
        if not (labels := labels_of(prompt.schema)):
            return super().encode(model, prompt, tuned)
        # Small models lose much accuracy when the label has to stand inside JSON.
        payload = super().encode(model, replace(prompt, schema=None), tuned)
        return payload | {"extra_body": model.extra_body | {"grammar": local.label_grammar(labels)}}

    def serve(self, notify: Callable[[str], None]) -> AbstractContextManager[local.LocalServer]:
        return local.serve(self.name, notify=notify)

    @contextmanager
    def host(self, notify: Callable[[str], None]) -> Iterator[Mapping[str, str]]:
        with self.serve(notify) as server:
            yield {self._variable("URL"): server.base_url, self._variable("KEY"): server.api_key}

    async def open(self, context: WorkerContext) -> Connection:
        url, key = (context.environment[self._variable(part)] for part in ("URL", "KEY"))
        return await super(LocalApi, replace(self, base_url=url, api_key=key)).open(context)

    def _variable(self, part: str) -> str:
        return f"EVALTUNE_LOCAL_{digest(type(self).__name__, self.name)[:8].upper()}_{part}"
