"""What the gateway needs of the record of the files and values that the user's code has used."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from evaltune.models.calls import Service


class CodeLog(Protocol):
    """Sources are earlier ledgers whose answers still hold. None stands for all of them."""

    path: Path

    @property
    def unchanged(self) -> Sequence[Path] | None:
        """The sources for all of the user's code at once."""

    def sources(self, service: Service) -> Sequence[Path] | None: ...

    def files_of(self, service: Service) -> list[Path]: ...

    def note(self, service: Service, seen: Iterable[tuple[str, str]], started: float) -> None: ...

    def ending(self) -> AbstractContextManager[None]: ...
