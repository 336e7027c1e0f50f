"""Brings the bytes of images and PDFs from the driver to a worker, which needs no shared disk for them."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evaltune.spec.agent_file import AgentFile
from evaltune.spec.media import ENDINGS, Media

# Who on the driver serves a request for a content.
MEDIA = 1


class MediaSource:
    """On the driver."""

    def __init__(self, files: Sequence[AgentFile]) -> None:
        self._files = files
        self._known: dict[str, Media] = {}

    async def __call__(self, sha: str, worker: Hashable) -> bytes:
        if sha not in self._known:
            self._known = {each.sha: each for file in self._files for each in file.media_read()}
        return await asyncio.to_thread(self._known[sha].read)


class MediaStore:
    """On a worker. It fetches each content once, and keeps it in a folder that ends with the worker."""

    def __init__(self, ask_driver: Callable[[Any], Awaitable[Any]], resources: AsyncExitStack) -> None:
        self._ask, self._resources = ask_driver, resources
        self._folder: Path | None = None
        self._fetches: dict[str, asyncio.Task[Path]] = {}

    async def path(self, sha: str, kind: str) -> Path:
        if not (fetch := self._fetches.get(sha)):
            fetch = self._fetches[sha] = asyncio.create_task(self._fetch(sha, kind))
            fetch.add_done_callback(partial(self._forget_if_failed, sha))
        return await asyncio.shield(fetch)

    async def _fetch(self, sha: str, kind: str) -> Path:
        data = await self._ask((MEDIA, sha))
        self._folder = self._folder or Path(self._resources.enter_context(TemporaryDirectory(prefix="evaltune-media-")))
        path = self._folder / (sha + ENDINGS[kind])
        path.write_bytes(data)
        # All candidates read this one copy.
        path.chmod(0o400)
        return path

    def _forget_if_failed(self, sha: str, fetch: "asyncio.Task[Path]") -> None:
        if fetch.cancelled() or fetch.exception():
            del self._fetches[sha]
