"""A candidate: the agent file plus a patch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from evaltune.spec.identity import digest

DEMOS = "demos"


@dataclass(frozen=True)
class Candidate:
    # {axis path: value}, holding only what differs from the original.
    patch: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        return digest(dict(self.patch))

    def __hash__(self) -> int:
        return hash(self.id)

    def changed(self, changes: Mapping[str, Any], original: Mapping[str, Any]) -> "Candidate":
        patch = {**self.patch, **changes}
        return Candidate({path: v for path, v in patch.items() if path not in original or v != original[path]})


ORIGINAL = Candidate()
