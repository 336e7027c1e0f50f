"""The providers' APIs, through pydantic-ai and the official SDKs. Only a worker that sends calls imports them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from evaltune.models.api import ModelApi
from evaltune.models.calls import Connection, WorkerContext
from evaltune.models.providers import PROVIDERS, check_extra


async def connect(api: ModelApi, context: WorkerContext) -> Connection:
    check_extra(api.provider)
    with _collector_paused():
        module: Any = import_module(f"{__name__}.{PROVIDERS[api.provider].client}")
        connection: Connection = await module.connect(api, context)
    return connection


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The SDKs define thousands of classes, none of them garbage. Looking for it would delay the first call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
