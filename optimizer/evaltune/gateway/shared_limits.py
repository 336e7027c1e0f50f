"""Keeps this driver within its share of each stated rate limit, on a cluster where others may use the same key."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from evaltune.gateway.limiter.limiter import Limiter
from evaltune.models.api import ModelApi
from evaltune.models.calls import Service, WorkerContext
from evaltune.models.providers import PROVIDERS
from evaltune.spec.identity import digest
from evaltune_cluster.pool import Pool

_REPORT_SECONDS, _IDLE_SECONDS, _TIMEOUT_SECONDS = 0.5, 2.0, 30.0
# The limiter takes no share of zero. This one lets a first call through, and the next report raises it.
_LEAST_SHARE = 1e-4


@asynccontextmanager
async def sharing_limits(
    pool: Pool, limiter: Limiter, services: Sequence[Service], notify: Callable[..., None]
) -> AsyncIterator[None]:
    """Shares are renewed in the background, so no call waits for the cluster."""
    lanes: dict[str, str] = {}  # by key hash

    async def report(*, ended: bool = False) -> None:
        if not lanes:
            # Only workers are sure to have the keys. A function of the user's has none, and may not pickle.
            hashes = [
                await pool.run(partial(key_hash, service)) if isinstance(service, ModelApi) else key_hash(service)
                for service in services
            ]
            lanes.update(zip(hashes, (service.name for service in services), strict=True))
        shares = await pool.rate_shares(
            {
                key: (
                    "ended" if ended else "busy" if limiter.is_active(lane, _IDLE_SECONDS) else "idle",
                    limiter.token_use(lane),
                )
                for key, lane in lanes.items()
            }
        )
        for lane in set(lanes.values()):
            limiter.set_share(lane, max(_LEAST_SHARE, min(shares[key] for key in lanes if lanes[key] == lane)))

    def set_all(share: float) -> None:
        for service in services:
            limiter.set_share(service.name, share)

    async def keep_reporting() -> None:
        failures = 0
        while True:
            try:
                await asyncio.wait_for(report(), _TIMEOUT_SECONDS)
                failures = 0
            except Exception as error:
                if (failures := failures + 1) == 3:
                    cause = str(error) or "no answer"
                    notify(f"Cannot share rate limits with other runs ({cause}). Using them in full.", warning=True)
                    set_all(1)
            await asyncio.sleep(_REPORT_SECONDS)

    set_all(_LEAST_SHARE)
    reporting = asyncio.create_task(keep_reporting())
    try:
        yield
    finally:
        reporting.cancel()
        with suppress(Exception):  # The share also lapses by itself.
            await asyncio.wait_for(report(ended=True), _IDLE_SECONDS)


def key_hash(service: Service) -> str:
    """The same for all who call one model at one address with one key. The key cannot be read from it."""
    key = None
    if isinstance(service, ModelApi):
        # Cloud accounts have no key. Their limits are those of a project or an identity, in a region.
        account = PROVIDERS[service.provider].account_variables
        key = "".join([service.key(WorkerContext(os.environ, {})) or "", *(os.environ.get(v, "") for v in account)])
    # Without its headers and its choice of API, which change no limit.
    salt = digest(service.identity[:2] if isinstance(service, ModelApi) else service.identity, service.name)
    return hashlib.pbkdf2_hmac("sha256", (key or "").encode(), salt.encode(), 50_000).hex()
