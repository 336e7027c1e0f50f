"""Watches a target's replies on the driver: whether each is an answer, and whether it shows a price."""

from collections.abc import Mapping
from typing import Any

from evaltune.agents.targets.non_answers import AnswerCheck, own_fields
from evaltune.errors import InputError
from evaltune.models.catalog import Catalog
from evaltune.spec.cases import Case, Turn


class Monitor:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._check = catalog, AnswerCheck(catalog.file)
        self._answered_without_price = False

    def check(self, payload: Mapping[str, Any], value: Mapping[str, Any], case: Case | None) -> None:
        turn = case.turns[len(payload["history"]) // 2] if case else Turn(payload["input"])
        settings = {key: value for key, value in payload.items() if key not in ("input", "history", "turns")}
        self._check(turn, settings, own_fields(self._catalog.file.spec, payload["response_format"]), value)

    def answered(self, name: str, value: Mapping[str, Any], *, priced: bool) -> None:
        catalog = self._catalog
        if "unreadable" not in value:
            self._check.answered(value["reply"])
        if not priced and catalog.needs_prices:
            raise InputError(
                f"{catalog.file.source}: target: costs are to be compared, and its reply has no price. Return "
                "`usage: {usd: ...}`, or token counts together with a `model` block that has a price."
            )
        self._answered_without_price |= not priced
        (catalog.unpriced.add if self._answered_without_price else catalog.unpriced.discard)(name)
