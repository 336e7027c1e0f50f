"""Turns a `target` block into a service."""

from collections.abc import Iterator
from typing import Any

import orjson

from evaltune.agents.targets.command import Command
from evaltune.agents.targets.cost_check import CostCheck
from evaltune.agents.targets.endpoint import Endpoint
from evaltune.agents.targets.non_answers import ReplyCheck
from evaltune.agents.targets.pricing import Pricing
from evaltune.agents.targets.service import Checks, Target
from evaltune.agents.targets.settings import settings_of
from evaltune.agents.targets.step_check import StepCheck
from evaltune.errors import InputError
from evaltune.models.calls import Service
from evaltune.models.catalog import Catalog
from evaltune.models.prices import Tariff
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.paths import Location
from evaltune.spec.schema.agent import AgentSpec
from evaltune.spec.schema.target import Entry
from evaltune.spec.stored import read_manifest
from evaltune.user_code.service import Kind, find_function


def build_target(spec: AgentSpec, catalog: Catalog) -> Target:
    assert spec.target
    target, file = spec.target, catalog.file
    if spec.tools:
        raise InputError(
            f"{file.source}: tools: a `target` runs its own tools, so these would never be used. "
            "Remove them, and put what you want tuned under `params`."
        )
    transport = _transport(target, "target", catalog, None if target.thread_safe else target.processes)
    hook = _transport(target.deploy, "deploy", catalog) if target.deploy else None
    original = catalog.once("original", lambda: orjson.dumps(settings_of(_in_production(file).spec))) if hook else b""
    settings = {name: settings_of(file.spec)[name] for name in ("params", "model")}
    keys = tuple(_masked_texts(settings, file.without_secrets(settings)))
    checks = catalog.once("checks", lambda: Checks(ReplyCheck(catalog), CostCheck(catalog), StepCheck(file)))
    pricing, record = _pricing(spec, catalog), not target.http and target.record
    if not record:
        checks.costs.require_ceilings(pricing)
    service = Target(transport.timeout, transport, pricing, target.version, hook, record, original, keys, checks)
    if service not in catalog.services and service.pricing.usd_max is None:
        # Until its replies show a price.
        catalog.unpriced.add(service.name)
    catalog.services.update(filter(None, [service, hook]))
    return service


def _transport(entry: Entry, kind: Kind, catalog: Catalog, processes: int | None = None) -> Service:
    timeout = entry.timeout or catalog.timeout
    where = f"{catalog.file.source}: {'target.deploy' if kind == 'deploy' else 'target'}"
    if entry.http:
        return Endpoint.of(entry.http, timeout, f"{where}.http", catalog.file)
    if entry.command:
        return Command.of(entry.command, timeout, catalog.file, f"{where}.command", getattr(entry, "stdin", "json"))
    return find_function(entry.python, catalog, kind, timeout, processes)


def _pricing(spec: AgentSpec, catalog: Catalog) -> Pricing:
    assert spec.target
    target, budget = spec.target, catalog.file.spec.evaluations.optimizer.budget
    usd_max = budget.cost_max if target.cost_max is None else target.cost_max
    model = spec.model and Tariff(spec.model.provider, spec.model.name, budget.prices.get(spec.model.name))
    listed = tuple(Tariff("", name, price) for name, price in budget.prices.items())
    return Pricing(
        usd_max, target.tokens_max, model if model and model.known else None, listed, target.timeout or catalog.timeout
    )


def _masked_texts(plain: Any, masked: Any, location: Location = ()) -> Iterator[tuple[Location, str, str]]:
    if isinstance(masked, dict | list):
        for step, part in masked.items() if isinstance(masked, dict) else enumerate(masked):
            yield from _masked_texts(plain[step], part, (*location, step))
    elif isinstance(masked, str) and masked != plain:
        yield location, plain, masked


def _in_production(file: AgentFile) -> AgentFile:
    """The user's own file: not a run's tuned copy of it, and without the values that a sweep laid over it."""
    if file.path is None:
        return file
    if file.path.resolve().parent == file.root:
        return AgentFile.read(file.path)
    name = (read_manifest(file.path.resolve().parent) or {}).get("file")
    return AgentFile.read(file.root / name) if name else file
