"""Keeps this driver within its share of each stated rate limit, on a cluster where others may use the same key."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable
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
_FAILURES_TO_GIVE_UP = 3


@asynccontextmanager
async def sharing_limits(
    pool: Pool, limiter: Limiter, notify: Callable[..., None]
) -> AsyncIterator[Callable[[Service], None]]:
    """Gives a function that adds a service. Shares are renewed in the background, so no call waits for the cluster."""
    hashes: dict[Service, str | None] = {}
    failures = 0

    def add(service: Service) -> None:
        if failures < _FAILURES_TO_GIVE_UP and all(other.name != service.name for other in hashes):
            limiter.set_share(service.name, _LEAST_SHARE)
        hashes[service] = None

    async def report(*, ended: bool = False) -> None:
        for service in [service for service, key in hashes.items() if not key]:
            # Only workers are sure to have the keys. A function of the user's has none, and may not pickle.
            is_model = isinstance(service, ModelApi)
            hashes[service] = await pool.run(partial(key_hash, service)) if is_model else key_hash(service)
        if not (lanes := {key: service.name for service, key in hashes.items() if key}):
            return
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

    async def keep_reporting() -> None:
        nonlocal failures
        while True:
            try:
                await asyncio.wait_for(report(), _TIMEOUT_SECONDS)
                failures = 0
            except Exception as error:
                if (failures := failures + 1) == _FAILURES_TO_GIVE_UP:
                    cause = str(error) or "no answer"
                    notify(f"Cannot share rate limits with other runs ({cause}). Using them in full.", warning=True)
                    for service in hashes:
                        limiter.set_share(service.name, 1)
            await asyncio.sleep(_REPORT_SECONDS)

    reporting = asyncio.create_task(keep_reporting())
    try:
        yield add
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
