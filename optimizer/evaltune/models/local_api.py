"""`provider: local`: a model that evaltune serves itself, one server for all the workers of a machine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from evaltune.models import local
from evaltune.models.api import SdkConnection
from evaltune.models.calls import WorkerContext
from evaltune.models.openai_api import OpenAiApi
from evaltune.spec.identity import digest

# More would only queue in the server, where waiting counts against the time-out.
_CALLS_AT_ONCE = 2


@dataclass(frozen=True)
class LocalApi(OpenAiApi):
    @property
    def max_in_flight(self) -> int:
        return _CALLS_AT_ONCE

    def serve(self, notify: Callable[[str], None]) -> AbstractContextManager[local.LocalServer]:
        return local.serve(self.name, notify=notify)

    @contextmanager
    def host(self, notify: Callable[[str], None]) -> Iterator[Mapping[str, str]]:
        with self.serve(notify) as server:
            yield {self._variable("URL"): server.base_url, self._variable("KEY"): server.api_key}

    async def open(self, context: WorkerContext) -> SdkConnection:
        url, key = (context.environment[self._variable(part)] for part in ("URL", "KEY"))
        return await super(LocalApi, replace(self, base_url=url, api_key=key)).open(context)

    def _variable(self, part: str) -> str:
        return f"EVALTUNE_LOCAL_{digest(type(self).__name__, self.name)[:8].upper()}_{part}"
